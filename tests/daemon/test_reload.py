"""SIGHUP, and secrets that change in their files."""

import itertools
import json
import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from batchproc.signals import Signal
from tests.cli.running import run
from tests.support.app import eventually
from tests.support.backend import Backend, Reply
from tests.support.daemon import COMMAND, Daemon, request_of

MASK = '[[rules]]\naction = "mask"\npattern = "secret"\n'
STORES = pytest.mark.parametrize("store", [None, "memory"], ids=["folder", "memory"])


@pytest.fixture
def other():
    with Backend() as server:
        yield server


def to(backend, **more):
    return "[[to]]\n" + "".join(
        f"{k} = {json.dumps(v)}\n" for k, v in {"endpoint": backend.url, **more}.items()
    )


class Reloadable(Daemon):
    def __init__(self, folder, text, *flags, **options):
        self.config = folder / "config.toml"
        self.config.write_text(text)
        super().__init__(folder, "--config", self.config, *flags, **options)

    def reload(self, text):
        """Returns the log's line about it."""
        self.config.write_text(text)
        before = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        return self._wait_for(
            lambda: next((line for line in self.log[before:] if "reloaded" in line), None), 30
        )

    def destinations(self):
        return {one["destination"].rpartition("/v1/")[0] for one in self.status()["pipelines"]}


@STORES
def test_reloads_under_load_refuse_nothing_lose_nothing_and_mix_no_settings(tmp_path, backend, other, store):
    done = Event()

    def produce(send):
        names = []
        for number in itertools.count():
            if done.is_set():
                return names
            names.append(f"{send.__name__} {number} secret")
            # The padded requests are decoded off the event loop.
            answer = send(request_of(names[-1:], padding=600_000 * (number % 8 == 0)))
            assert answer.status == 200 if send == daemon.post else answer.code().name == "OK"

    with Reloadable(tmp_path, to(backend), store=store) as daemon, ThreadPoolExecutor() as pool:
        producers = [pool.submit(produce, send) for send in (daemon.post, daemon.export)]
        try:
            for text in [to(other) + MASK, "rules = []\n" + to(backend)] * 5:
                assert "INFO batchproc: reloaded: sending to" in daemon.reload(text)
                count = daemon.status()["requests"]["received"]
                eventually(lambda count=count: daemon.status()["requests"]["received"] > count + 4)
        finally:
            done.set()
        sent = [name for producer in producers for name in producer.result()]
        eventually(lambda: daemon.destinations() == {backend.url})
        assert daemon.stop() == 0
    assert other.names and all(name.endswith("***") for name in other.names)
    assert sorted(backend.names + [name.replace("***", "secret") for name in other.names]) == sorted(sent)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'rules = []\nto = "https://127.0.0.1:1"\ncertificate_file = "{__file__}"', "cannot load the TLS"),
        ("[[to", "is not valid TOML"),
        ("", "no longer has a destination"),
        ('to = "-"', "no longer has rules"),
        ('to = "-"\n[[rules]]\naction = "mask"\npattern = "("', "is not valid for RE2"),
        ('to = "http://127.0.0.1:1"\nrules = []\nheader = "a=${file:/no/such}"', "cannot read /no/such"),
    ],
)
def test_a_bad_file_leaves_the_old_settings_and_says_why(tmp_path, backend, text, cause):
    with Reloadable(tmp_path, to(backend) + MASK) as daemon:
        line = daemon.reload(text)
        assert "ERROR batchproc: not reloaded" in line and cause in line
        assert daemon.post(request_of(["secret"])).status == 200
        assert daemon.stop() == 0
    assert backend.names == ["***"]


@STORES
def test_a_named_backlog_follows_its_destination_in_order(tmp_path, backend, other, store):
    backend.reply = lambda _: Reply(404, retry_after=600)
    with Reloadable(tmp_path, to(backend, backlog_name="main"), store=store) as daemon:
        daemon.post(request_of(["old"], Signal.METRICS), Signal.METRICS)
        daemon.wait_for_log("is failing")
        daemon.reload(to(other, backlog_name="main", best_effort=True))
        daemon.post(request_of(["new"], Signal.METRICS), Signal.METRICS)
        assert other.url in daemon.wait_for_log("recovered at")
        assert daemon.stop() == 0
    assert other.names == ["old", "new"]


def test_a_removed_destinations_backlog_is_named_and_sent_when_it_returns(tmp_path, backend, other):
    backend.stop()
    with Reloadable(tmp_path, to(backend), "--drain-millis=0.2s") as daemon:
        daemon.post(request_of(["kept"]))
        daemon.reload(to(other))
        assert "1 stored spans" in daemon.wait_for_log("will not be sent")
        eventually(lambda: daemon.status()["stranded"])
        backend.start()
        daemon.reload(to(backend))
        backend.wait_for(1)
        assert daemon.stop() == 0
    assert (backend.names, other.names) == (["kept"], [])


def test_in_memory_a_removed_destination_keeps_its_backlog_until_it_is_sent(tmp_path, backend, other):
    backend.stop()
    with Reloadable(tmp_path, to(backend), "--drain-millis=0", store="memory") as daemon:
        daemon.post(request_of(["kept"]))
        daemon.reload(to(other))
        daemon.wait_for_log("no longer sending logs")
        assert run("status", "--admin", daemon.address("admin"), "--interval-millis=50ms").code == 1
        backend.start()
        daemon.wait_for_log("no longer sending traces")
        assert daemon.stop() == 0
    assert (backend.names, other.names) == (["kept"], [])


def test_a_retired_queues_loss_stays_on_show(tmp_path, backend, other):
    backend.stop()
    with Reloadable(tmp_path, to(backend), "--max-age-millis=2s", store="memory") as daemon:
        daemon.post(request_of(["lost"]))
        daemon.reload(to(other))
        daemon.wait_for_log("no longer sending traces")
        eventually(lambda: len(daemon.status()["pipelines"]) == 4)
        assert daemon.stats(destination=1)["dropped"] == {"expired": 1}
        assert daemon.stop() == 1


def test_signals_and_the_token_are_reloaded_and_what_is_not_is_named(tmp_path, backend):
    with Reloadable(tmp_path, to(backend, signals="traces")) as daemon:
        daemon.reload('workers = 2\ntoken = "t"\n' + to(backend, signals="logs"))
        daemon.wait_for_log("only a restart changes workers")
        logs, token = request_of(["log"], Signal.LOGS), {"Authorization": "Bearer t"}
        assert daemon.post(logs, Signal.LOGS).status == 401
        assert daemon.post(logs, Signal.LOGS, token).status == 200
        assert daemon.post(request_of(["span"]), headers=token).status == 404
        assert "no longer has a token" in daemon.reload(to(backend))
        assert daemon.post(logs, Signal.LOGS).status == 401


def test_settings_from_a_pipe_are_read_once(tmp_path, backend):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        pool.submit(pipe.write_text, to(backend) + MASK)
        with Daemon(tmp_path, "--config", pipe) as daemon:
            daemon.process.send_signal(signal.SIGHUP)
            assert "1 rule" in daemon.wait_for_log("reloaded")


def test_a_retired_queues_metrics_go_with_it(tmp_path, backend, other):
    with Reloadable(tmp_path, to(backend)) as daemon:
        daemon.post(request_of("a"))
        eventually(lambda: b"duration_seconds_count" in daemon.get("/metrics").body)
        daemon.reload(to(other))
        eventually(lambda: f"{backend.url}/".encode() not in daemon.get("/metrics").body)


def test_closing_its_terminal_stops_it_in_good_order(tmp_path):
    ours, its = pty.openpty()
    flags = "--grpc=off", "--admin=off", "--http=127.0.0.1:0", "--store=memory"
    with subprocess.Popen([*COMMAND, "serve", *flags], stderr=its) as process:
        try:
            os.close(its)
            with open(ours, "rb") as terminal:
                assert b"ready" in terminal.readline()
            process.send_signal(signal.SIGHUP)
            assert process.wait(30) >= 0
        finally:
            process.kill()


def test_a_header_follows_its_file_and_the_backlog_follows_the_header(tmp_path, each_backend):
    (key := tmp_path / "key").write_bytes(b"\xef\xbb\xbf expired-key\r\n")
    each_backend.reply = lambda request: (
        None if request.headers["authorization"] == "Bearer new" else Reply.unauthorized("expired-key")
    )
    flags = "--to", each_backend.url, "--protocol", each_backend.protocol, "--drain-millis=0"
    with Daemon(tmp_path, *flags, "--header", f"Authorization=Bearer ${{file:{key}}}") as daemon:
        daemon.post(request_of(["a"]))
        assert "expired-key" not in daemon.wait_for_log("is failing")
        assert each_backend.requests[0].headers["authorization"] == "Bearer expired-key"
        daemon.stop()
        key.write_text("wrong")
        daemon.start()
        daemon.wait_for_log("is failing")
        key.write_text("")
        daemon.wait_for_log("keeping the previous secret")
        key.write_text("new")
        each_backend.wait_for(1)
    assert each_backend.names == ["a"]


@pytest.mark.parametrize("flag", ["--token-file={}", "--token=${{file:{}}}"])
def test_a_new_token_is_taken_at_once_and_a_removed_one_soon_is_not(tmp_path, flag):
    def status(token):
        return daemon.post(request_of("a"), headers={"Authorization": f"Bearer {token}"}).status

    (path := tmp_path / "token").write_text("one\n")
    with Daemon(tmp_path, flag.format(path)) as daemon:
        assert (status("one"), status("two")) == (200, 401)
        path.write_bytes(b"one\r\n\r\n# the next\r\ntwo\r\n")
        assert (status("two"), status("one"), status("")) == (200, 200, 401)
        path.write_text("two")
        eventually(lambda: status("one") == 401)
        path.unlink()
        assert (status("one"), status("two")) == (401, 200)
