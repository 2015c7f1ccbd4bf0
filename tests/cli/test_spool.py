import json
import os
import signal
import subprocess
import sys

import pytest

from batchproc.signals import Signal
from tests.cli.running import (
    HOSTILE,
    assert_plain,
    fill,
    finish,
    numbered,
    on_terminal,
    run,
    snapshot,
    start,
    stored,
    to,
)
from tests.support import spools
from tests.support.app import eventually
from tests.support.backend import Backend, Reply
from tests.support.daemon import Daemon, request_of
from tests.support.interrupted import outcomes

KILLED = """
import os, signal, sys
from batchproc import Destination
from tests.support.app import App
App(Destination(sys.argv[1])).burst(5)
os.kill(os.getpid(), signal.SIGKILL)
"""


def replay(backend, *arguments):
    return run("spool", "replay", *to(backend), *arguments)


def dead_letter(app, backend, reason="bad data"):
    """Leave an application's dead letter of two spans."""
    backend.reply = lambda _: Reply.bad_request(reason)
    one = app(backend.destination(), max_attempts=1)
    one.burst(2, "dead")
    one.shutdown()
    backend.reply = None
    backend.requests.clear()


def test_with_no_folder_yet_there_is_nothing_and_none_is_made(isolated):
    result = run("spool", "list")
    assert (result.code, list(isolated.iterdir())) == (0, [])
    assert "Nothing is stored" in result.out


def test_a_folder_that_is_no_spool_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    for folder, cause in [(tmp_path, "not a spool folder"), (tmp_path / "absent", "No such file")]:
        result = run("spool", "purge", folder, "--yes")
        assert result.code == 3
        assert cause in result.err


def test_both_default_folders_are_covered_unless_the_settings_name_one(backend, default_spool, tmp_path):
    fill(default_spool, backend.destination(), "a")
    fill(default_spool.with_name("store"), backend.destination(), "bc")
    fill(tmp_path / "named", backend.destination(), "defg")
    (tmp_path / "daemon.toml").write_text("workers = 2")
    assert stored() == {"waiting": 3}
    assert stored("--config", tmp_path / "daemon.toml") == {"waiting": 2}
    assert stored("--store", tmp_path / "named") == {"waiting": 4}


def test_reading_changes_nothing_and_shows_reasons_as_text(app, backend, default_spool):
    dead_letter(app, backend, HOSTILE)
    fill(default_spool, backend.destination(), [HOSTILE], service=HOSTILE, tenant=(("x-org", "secret"),))
    before = snapshot(default_spool)
    for command in ("list", "show"):
        result = run("spool", command)
        assert_plain(result)
        assert "HTTP 400: [bold red]" in result.out
        assert "secret" not in result.out
    batches = map(json.loads, run("spool", "show", "--json").out.splitlines())
    assert sorted((x["state"], x["records"], x["tenant_headers"]) for x in batches) == [
        ("dead", 2, []),
        ("waiting", 1, ["x-org"]),
    ]
    records = run("spool", "show", "--otlp", "--state", "dead").out
    assert run("send", *to(backend), stdin=records.encode()).code == 0
    assert backend.names == ["dead-0", "dead-1"]
    assert snapshot(default_spool) == before


def test_a_killed_applications_spans_are_replayed_once(backend, default_spool):
    backend.stop()
    assert subprocess.run([sys.executable, "-c", KILLED, backend.url]).returncode == -signal.SIGKILL
    backend.start()
    assert stored() == {"waiting": 5}
    assert [replay(backend).code for _ in range(2)] == [0, 0]
    assert backend.names == numbered("span", 5)
    assert {path.name for path in default_spool.rglob("*")} == {"v1", "salt", "usage"}


def test_a_killed_daemons_store_keeps_its_tenants_and_the_order_of_metrics(each_backend, tmp_path):
    each_backend.stop()
    names = numbered("m", 40)
    with Daemon(tmp_path, *to(each_backend), "--forward-header", "x-org") as daemon:
        for org in "ab":
            daemon.post(request_of([org]), headers={"x-org": org})
        for at, name in enumerate(names):
            assert daemon.post(request_of([name], Signal.METRICS), Signal.METRICS).status == 200
            if at == 20:  # so that some are in batches' files, and some still in the ring
                eventually(lambda: list(tmp_path.glob("store/v1/metrics-*/*/*.batch")))
    each_backend.start()
    assert replay(each_backend, daemon.store).code == 0
    spans = [request for request in each_backend.requests if request.signal is Signal.TRACES]
    assert sorted((x.headers["x-org"], *x.names) for x in spans) == [("a", "a"), ("b", "b")]
    # A kill while a batch moves from the ring to its file leaves it in both.
    assert list(dict.fromkeys(metric.name for metric in each_backend.metrics)) == names


def test_replay_retries_and_splits_and_metrics_keep_their_order(each_backend, default_spool):
    names = numbered("m", 300)
    for at in range(0, 300, 100):  # three processes, one after another
        batches = names[at : at + 50], names[at + 50 : at + 100]
        fill(default_spool, each_backend.destination(), *batches, signal=Signal.METRICS)
    each_backend.max_bytes = 500
    each_backend.reply = lambda _: Reply.unavailable() if len(each_backend.requests) % 9 == 0 else None
    assert replay(each_backend).code == 0
    assert (each_backend.names, stored()) == (names, {})


def test_a_living_process_is_listed_but_neither_replayed_nor_purged(app, backend, default_spool):
    backend.reply = lambda _: Reply.unavailable(retry_after=600)
    living = app(backend.destination())
    living.burst(3)
    living.flush(0)
    backend.wait_for_requests(1)
    eventually(lambda: list(default_spool.rglob("*.batch")))
    eventually(lambda: stored() == {"live": 3})
    assert '"span-0"' in run("spool", "show").out
    for result in (replay(backend), run("spool", "purge", "--yes")):
        assert result.code == 4
        assert "3 spans left alone: in use" in result.out
    assert (len(backend.requests), stored()) == (1, {"live": 3})


@pytest.mark.parametrize(
    ("reply", "code"), [(Reply.unavailable(), 3), (Reply.unauthorized(), 3), (Reply.bad_request(), 1)]
)
def test_what_is_not_delivered_stays_as_it_was(backend, default_spool, reply, code):
    fill(default_spool, backend.destination(), *"abcdefghijklmnopqrst")
    before = snapshot(default_spool)
    backend.reply = lambda _: reply
    result = replay(backend, "--patience-millis", 200, "--json")
    (queue,) = result.json["queues"]
    assert (result.code, queue["delivered"], queue["refused"] + queue["unsent"]) == (code, 0, 20)
    assert snapshot(default_spool) == before


def test_of_a_split_batch_only_the_undelivered_part_stays(backend, default_spool):
    fill(default_spool, backend.destination(), "abcd", tenant=(("x-org", "one"),))
    backend.reply = lambda request: Reply.bad_request() if "c" in request.names else None
    assert replay(backend, "--max-export-batch-size", 1).code == 1
    assert (sorted(backend.names), stored()) == (list("abd"), {"waiting": 1})
    backend.reply = None
    assert replay(backend).code == 0
    assert (backend.names[3:], backend.requests[-1].headers["x-org"]) == (["c"], "one")


def test_a_dead_letter_that_is_refused_again_stays_with_no_wait(app, backend):
    dead_letter(app, backend)
    backend.reply = lambda _: Reply.bad_request()
    assert (replay(backend).code, len(backend.requests), stored()) == (1, 3, {"dead": 2})
    backend.reply = None
    assert (replay(backend).code, backend.names, stored()) == (0, ["dead-0", "dead-1"], {})


def test_dead_letters_replayed_into_the_daemon_that_made_them_do_not_loop(backend, tmp_path):
    backend.reply = lambda _: Reply.bad_request()
    with Daemon(tmp_path, *to(backend), "--max-attempts=1") as daemon:
        daemon.post(request_of("a"))
        daemon.wait_for_stats(lambda stats: stats["dead_lettered"] == 1)
        (row,) = run("spool", "list", daemon.store, "--json").json["queues"]
        again = ("--to", daemon.url("http"), "--queue", row["queue"], "--redirect", "--state", "dead")
        assert run("spool", "replay", daemon.store, *again).code == 0
        assert daemon.wait_for_stats(lambda stats: stats["dead_lettered"] == 2)["received"] == 2
        assert stored(daemon.store) == {"dead": 1}


def test_a_second_replay_sends_nothing_that_the_first_has(app, backend, default_spool):
    dead_letter(app, backend)
    fill(default_spool, backend.destination(), *([x] for x in numbered("s", 30)), service="test")
    backend.hold()
    first = start("spool", "replay", *to(backend))
    backend.wait_for_requests(4)
    for second in (replay(backend), run("spool", "purge", "--yes")):
        assert second.code == 4
        assert "32 spans left alone" in second.out
    backend.release()
    assert finish(first).code == 0
    assert sorted(backend.names) == sorted(["dead-0", "dead-1", *numbered("s", 30)])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_replay_that_is_stopped_loses_nothing(backend, default_spool, how):
    names = numbered("s", 60)
    fill(default_spool, backend.destination(), *([name] for name in names))
    backend.reply = lambda request: backend.hold() if request.names == ["s-20"] else None
    process = start("spool", "replay", *to(backend), "--workers", 1)
    eventually(lambda: "s-20" in backend.names and not backend.requests[-1].accepted)
    process.send_signal(how)
    assert finish(process).code == (130 if how is signal.SIGINT else -how)
    backend.reply = None
    backend.stop()
    backend.release()
    backend.start()
    assert replay(backend).code == 0
    assert (set(backend.names), stored()) == (set(names), {})
    assert len(backend.names) < 75


def test_data_goes_elsewhere_or_under_another_key_only_when_redirected(backend, default_spool):
    with Backend() as other:
        fill(default_spool, backend.destination(headers={"key": "one"}), ["ours"])
        fill(default_spool, backend.destination(headers={"key": "two"}), ["other tenant"])
        fill(default_spool, other.destination(headers={"key": "one"}), ["other backend"], service="bank")
        result = replay(backend, "--header", "key=one")
        assert (result.code, backend.names) == (4, ["ours"])
        assert "stored with other headers" in result.out
        assert "stored for another destination" in result.out

        (row,) = run("spool", "list", "--json", "--service", "bank").json["queues"]
        assert replay(backend, "--redirect").code == 2
        assert replay(backend, "--redirect", "--queue", "traces").code == 2
        assert replay(backend, "--queue", row["queue"]).code == 4
        assert replay(backend, "--redirect", "--queue", row["queue"]).code == 0
        assert (backend.names, other.requests, stored()) == (["ours", "other backend"], [], {"waiting": 1})


def test_an_applications_variables_replay_its_spool(backend, default_spool):
    fill(default_spool, backend.destination(headers={"key": "one"}), "a")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": "key=one",
    }
    assert run("spool", "replay", env=env).code == 0
    assert backend.requests[0].headers["key"] == "one"


def test_damage_and_newer_versions_are_reported_and_left_alone(backend, default_spool):
    fill(default_spool, backend.destination(), numbered("hurt", 200), ["whole"], padding=1000)
    damaged = min(default_spool.rglob("*.batch"))
    damaged.write_bytes(data := damaged.read_bytes().replace(b"hurt-199", b"hurt-000"))
    (default_spool / "v2").mkdir()
    (default_spool / "v2" / "data").write_text("newer")
    for result in (replay(backend), run("spool", "purge", "--yes")):
        assert result.code == 4
        assert f"{damaged} is damaged" in result.out
        assert "v2 was written by a newer batchproc" in result.err
    assert (backend.names, damaged.read_bytes()) == (["whole"], data)
    assert "hurt-0" in run("spool", "show", "--otlp").out
    run("spool", "purge", "--yes", "--state", "damaged")
    assert not damaged.exists()
    assert (default_spool / "v2" / "data").read_text() == "newer"


def test_purge_asks_first_and_deletes_only_what_was_chosen(app, backend, default_spool):
    dead_letter(app, backend)
    fill(default_spool, backend.destination(), "abc")
    result = run("spool", "purge", stdin=b"y\n")
    assert result.code == 2
    assert "--yes" in result.err
    result = on_terminal("spool", "purge", typed=b"\n")
    assert (result.code, stored()) == (1, {"waiting": 3, "dead": 2})
    assert "3 spans, waiting" in result.err
    result = on_terminal("spool", "purge", "--state", "dead", "--json", typed=b"y\n")
    assert (result.code, [queue["deleted"] for queue in result.json["queues"]]) == (0, [2])
    assert stored() == {"waiting": 3}


def test_another_users_spool_is_not_changed(backend, default_spool, monkeypatch):
    fill(default_spool, backend.destination(), "a")
    monkeypatch.setattr(os, "geteuid", lambda: default_spool.stat().st_uid + 1)
    result = run("spool", "purge", "--yes")
    assert result.code == 3
    assert "belongs to another user" in result.err
    assert stored() == {"waiting": 1}


def test_a_dead_process_s_open_spans_are_listed_and_replayed_but_a_living_one_s_are_not(
    backend, default_spool
):
    program = "span = app.tracer.start_span('open'); app.end('ended'); print(flush=True); input()"
    with spools.start(backend, program) as child:
        child.stdout.readline()
        assert sum(stored().values()) == 1
        child.kill()
    before = snapshot(default_spool)
    assert stored() == {"waiting": 2} and snapshot(default_spool) == before
    assert replay(backend).code == 0
    assert outcomes(backend) == ["!open", "ended"] and spools.data_files(default_spool) == []
