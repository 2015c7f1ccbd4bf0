"""What is acknowledged is kept: through a full store, an outage, a stop, a crash and a full disk."""

import itertools
import shlex
import signal
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from batchproc.signals import Signal
from tests.daemon.raw import RawClient, head, hooked
from tests.support.backend import Reply
from tests.support.daemon import COMMAND, request_of

QUICK = ("--schedule-delay-millis", 0, "--drain-millis", 300)


def fill(daemon, padding=100_000, kind=Signal.TRACES):
    """Send until refused. Returns the names that were acknowledged, and the error response."""
    names = []
    for name in (f"old {number}" for number in range(1000)):
        if (response := daemon.post(request_of([name], kind, padding=padding), kind)).status != 200:
            return names, response
        names.append(name)
    pytest.fail("the store never filled")


def post_until_taken(daemon, body):
    daemon.wait_for_stats(lambda _: daemon.post(body).status == 200)


def stored_bytes(daemon):
    return b"".join(path.read_bytes() for path in Path(daemon.store).rglob("*") if path.is_file())


@pytest.mark.parametrize(("store", "limit"), [("memory", "--max-memory-bytes"), (None, "--max-spool-bytes")])
def test_a_full_store_refuses_with_a_delay_and_drops_nothing_it_accepted(serve, backend, store, limit):
    backend.hold()
    daemon = serve("--to", backend.url, limit, "4MiB", *QUICK, store=store)
    names, response = fill(daemon)
    assert len(names) >= 10
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    call = daemon.export(request_of(["refused"], padding=1_400_000))
    while call.code() is grpc.StatusCode.OK:  # writing the backlog out can free room
        names.append("refused")
        call = daemon.export(request_of(["refused"], padding=1_400_000))
    assert call.code() is grpc.StatusCode.UNAVAILABLE
    (detail,) = status_pb2.Status.FromString(
        dict(call.trailing_metadata())["grpc-status-details-bin"]
    ).details
    assert error_details_pb2.RetryInfo.FromString(detail.value).retry_delay.seconds == 1
    backend.release()
    post_until_taken(daemon, request_of(["new"], padding=100_000))
    backend.wait_for(len(names) + 1)
    assert sorted(backend.names) == sorted([*names, "new"])
    assert daemon.stats()["dropped"] == {}


@pytest.mark.parametrize("padding", [100_000, 900_000])
def test_a_request_that_a_full_store_refuses_is_not_queued(serve, backend, padding):
    backend.stop()
    daemon = serve("--to", backend.url, "--max-spool-bytes", "8MiB", *QUICK)
    acknowledged = dict.fromkeys(Signal, 0)
    for kind in [*Signal] * 3:
        acknowledged[kind] += len(fill(daemon, padding, kind)[0])
    assert {kind: daemon.stats(kind)["received"] for kind in Signal} == acknowledged
    assert 3 << 20 < sum(acknowledged.values()) * padding < 8 << 20


def test_rings_beyond_their_share_do_not_let_a_store_outgrow_its_limit(serve, backend):
    destinations = [f"--to={backend.url}/{number}" for number in range(8)]
    daemon = serve(*destinations, "--max-spool-bytes", "8MiB", *QUICK)
    for kind in Signal:
        post = daemon.post(request_of(["leaves a ring file for each destination"], kind), kind)
        assert post.status == 200
    backend.stop()
    assert fill(daemon, 20_000)[0]
    daemon.stop(signal.SIGKILL)
    assert sum(path.stat().st_size for path in Path(daemon.store).glob("v1/*/*/*")) < 9 << 20


GATED_SYNC = """
import os, time
from batchproc.wal.log import _SpoolLog
sync = _SpoolLog.sync_ring
def gated(self):
    os.write(2, b"syncing\\n")
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.01)
    return sync(self)
_SpoolLog.sync_ring = gated
"""


def test_the_answer_waits_for_the_sync(serve, backend, tmp_path):
    daemon = serve("--to", backend.url, command=hooked(GATED_SYNC), env={"GATE": str(tmp_path / "gate")})
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(daemon.post, request_of(["a"]))
        daemon.wait_for_log("syncing")
        assert daemon.status()["requests"]["received"] == 0
        (tmp_path / "gate").touch()
        assert answer.result().status == 200


def test_with_an_interval_the_sync_follows_the_answer(serve, backend, tmp_path):
    backend.hold()
    flags = ("--to", backend.url, "--sync", "interval")
    daemon = serve(*flags, command=hooked(GATED_SYNC), env={"GATE": str(tmp_path / "gate")})
    assert daemon.post(request_of(["a"])).status == 200
    assert daemon.wait_for_log("syncing")


def test_a_stop_during_an_outage_keeps_the_backlog_for_the_next_start(serve, each_backend):
    each_backend.stop()
    daemon = serve("--to", each_backend.url, "--protocol", each_backend.protocol, *QUICK)
    for kind in Signal:
        assert daemon.post(request_of([kind.label], kind), kind).status == 200
    assert daemon.stop() == 0
    each_backend.start()
    daemon.start()
    each_backend.wait_for(3)
    assert daemon.stop() == 0
    assert sorted(each_backend.names) == ["logs", "metrics", "traces"]
    assert [path for path in Path(daemon.store).rglob("*") if path.suffix in (".ring", ".batch")] == []


def test_reading_the_backlog_for_a_failing_backend_does_not_consume_it(serve, backend):
    backend.reply = lambda _: Reply.unavailable()
    daemon = serve("--to", backend.url, *QUICK)
    for name in ("a", "b"):
        assert daemon.post(request_of([name])).status == 200
    for how in (signal.SIGTERM, signal.SIGKILL):
        daemon.wait_for_stats(lambda stats: stats["retried"])
        daemon.stop(how)
        daemon.start()
    backend.reply = None
    backend.wait_for(2)
    assert sorted(set(backend.names)) == ["a", "b"]


NO_MAPPING = "from batchproc.wal.segments import Segments; Segments.add = lambda *_: False"


def stop_under_load(daemon, how, requests, acknowledged):
    """Send the signal after that many requests, each on a new connection. Returns the exit code."""
    progress = threading.Semaphore(0)

    def load(over_grpc):
        for _ in range(2000):
            names = [uuid.uuid4().hex for _ in range(20)]
            body = request_of(names, padding=200)
            try:
                if not (
                    daemon.export(body).exception() is None if over_grpc else daemon.post(body).status == 200
                ):
                    return
            except (OSError, HTTPException):
                return
            acknowledged.extend(names)
            progress.release()

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(load, n == 0) for n in range(4)]
        assert all(progress.acquire(timeout=60) for _ in range(requests))
        code = daemon.stop(how)
        assert [client.result() for client in clients] == [None] * 4
    return code


def test_sigterm_under_load_delivers_all_that_was_acknowledged(serve, backend):
    daemon, acknowledged = serve("--to", backend.url, "--drain-millis", 600_000, store="memory"), []
    assert stop_under_load(daemon, signal.SIGTERM, 50, acknowledged) == 0
    assert set(backend.names) >= set(acknowledged)


@pytest.mark.parametrize(
    ("sync", "hook"),
    [("always", ""), ("interval", ""), ("always", NO_MAPPING)],
    ids=["always", "interval", "unmapped"],
)
def test_kill_9_under_load_loses_nothing_that_was_acknowledged(serve, backend, sync, hook):
    attempts = itertools.count()
    backend.reply = lambda _: Reply.unavailable() if next(attempts) % 3 == 0 else None
    daemon = serve("--to", backend.url, "--sync", sync, "--schedule-delay-millis", 20, command=hooked(hook))
    acknowledged = []
    for requests in (30, 100, 170):
        stop_under_load(daemon, signal.SIGKILL, requests, acknowledged)
        daemon.start()
    backend.reply = None
    daemon.wait_for_stats(lambda _: set(backend.names) >= set(acknowledged))
    assert len(acknowledged) >= 6000


HELD_WRITES = """
import os, time
from batchproc.host import files
write = files.write_durably
def held(path, data):
    while path.endswith(".batch") and not os.path.exists(os.environ["SPLIT"]):
        time.sleep(0.01)
    write(path, data)
files.write_durably = held
"""


def test_a_batch_that_is_split_while_it_is_synced_survives_kill_9(serve, backend, tmp_path):
    names, split = [f"span {number}" for number in range(20)], tmp_path / "split"

    def reply(request):
        if request.names == names:
            return Reply.too_large()
        split.touch()
        return Reply.unavailable()

    backend.reply = reply
    command = hooked(NO_MAPPING + HELD_WRITES)
    daemon = serve("--to", backend.url, "--sync", "always", command=command, env={"SPLIT": str(split)})
    assert daemon.post(request_of(names, padding=10_000)).status == 200
    daemon.stop(signal.SIGKILL)
    backend.reply = None
    daemon.start()
    daemon.wait_for_stats(lambda _: set(backend.names) == set(names))


FULL_DISK = """
import errno, os
from batchproc.host import files
create = files.create
def failing(path):
    if os.path.exists(os.environ["FULL"]):
        raise OSError(errno.ENOSPC, "No space left on device")
    return create(path)
files.create = failing
"""


# As when msync fails: the ring trusts its files no longer.
FAILING_SYNC = """
from batchproc.wal.log import _SpoolLog
sync = _SpoolLog.sync_ring
def fails(self):
    if os.path.exists(os.environ["FULL"]):
        self._ring.disown_segments()
    return sync(self)
_SpoolLog.sync_ring = fails
"""


@pytest.mark.mapped
def test_a_failed_sync_erases_nothing_that_an_earlier_one_had_made_safe(serve, backend, tmp_path):
    backend.stop()
    full, flags = tmp_path / "full", ("--sync", "always", "--schedule-delay-millis", 60_000)
    daemon = serve(
        "--to", backend.url, *flags, command=hooked(FULL_DISK + FAILING_SYNC), env={"FULL": str(full)}
    )
    assert daemon.post(request_of(["safe"])).status == 200
    full.touch()
    assert daemon.post(request_of(["later"])).status == 503
    daemon.stop(signal.SIGKILL)
    full.unlink()
    backend.start()
    daemon.start()
    daemon.wait_for_stats(lambda _: "safe" in backend.names)


def test_a_full_disk_refuses_new_data_but_still_empties_and_recovers(serve, backend, tmp_path):
    backend.stop()
    full = tmp_path / "full"
    daemon = serve("--to", backend.url, *QUICK, command=hooked(FULL_DISK), env={"FULL": str(full)})
    assert daemon.post(request_of(["before"])).status == 200
    daemon.wait_for_stats(lambda _: list(Path(daemon.store).rglob("*.batch")))
    full.touch()
    names, response = fill(daemon)
    assert response.status == 503
    backend.start()
    daemon.wait_for_stats(lambda stats: stats["pending"] == 0)
    assert set(backend.names) >= {"before", *names}
    assert list(Path(daemon.store).rglob("*.batch")) == []
    full.unlink()
    post_until_taken(daemon, request_of(["after"], padding=2_000_000))
    daemon.wait_for_stats(lambda _: "after" in backend.names)


def test_data_past_its_attempts_is_kept_as_a_dead_letter_with_the_reason(serve, backend):
    backend.reply = lambda _: Reply.unavailable()
    daemon = serve("--to", backend.url, "--max-attempts", 2, *QUICK)
    assert daemon.post(request_of(["undeliverable"])).status == 200
    daemon.wait_for_stats(lambda stats: stats["dead_lettered"] == 1)
    assert daemon.stop() == 0
    (letter,) = Path(daemon.store).rglob("dead/*.batch")
    assert b"undeliverable" in letter.read_bytes()
    assert b"HTTP 503" in letter.read_bytes()
    daemon.start()
    assert daemon.stop() == 0
    assert len(backend.requests) == 2


def test_tenants_stay_apart_through_batching_and_a_crash(serve, backend):
    backend.stop()
    daemon = serve("--to", backend.url, "--forward-header", "X-Scope-OrgID")
    for tenant in ("red", "blue") * 3:
        headers = {"x-scope-orgid": tenant, "x-other": "private"}
        assert daemon.post(request_of([tenant]), headers=headers).status == 200
        assert daemon.export(request_of([tenant]), headers=headers).exception() is None
    assert daemon.post(request_of(["nobody"])).status == 200
    assert daemon.post(request_of(["bad"]), headers={"x-scope-orgid": "x" * 2000}).status == 400
    daemon.stop(signal.SIGKILL)
    backend.start()
    daemon.start()
    backend.wait_for(13)
    seen = {(name, one.headers.get("x-scope-orgid")) for one in backend.requests for name in one.names}
    assert seen == {("red", "red"), ("blue", "blue"), ("nobody", None)}
    assert not any("x-other" in request.headers for request in backend.requests)


def restart_with_a_new_key(serve, backend, *flags):
    backend.stop()
    daemon = serve("--to", backend.url, *QUICK, *flags, env={"BATCHPROC_HEADER": "x-api-key=first-secret"})
    assert daemon.post(request_of(["waiting"])).status == 200
    assert daemon.stop() == 0
    assert b"first-secret" not in stored_bytes(daemon) + "".join(daemon.log).encode()
    daemon.env = {"BATCHPROC_HEADER": "x-api-key=second-secret"}
    backend.start()
    daemon.start()
    return daemon


def test_a_backlog_is_not_sent_with_other_credentials_and_the_log_says_how_to_send_it(serve, backend):
    daemon = restart_with_a_new_key(serve, backend)
    advice = daemon.wait_for_log(f"1 stored spans for {backend.url}").split("`")[1]
    assert daemon.stop() == 0
    assert backend.requests == []
    subprocess.run([*COMMAND, *shlex.split(advice.replace("URL", backend.url))[1:]], check=True, timeout=60)
    assert backend.names == ["waiting"]


def test_a_named_backlog_follows_a_change_of_credentials(serve, backend):
    restart_with_a_new_key(serve, backend, "--backlog-name", "production")
    backend.wait_for(1)
    assert backend.requests[0].headers["x-api-key"] == "second-secret"


def test_sigterm_fails_readiness_finishes_requests_and_drains(serve, backend):
    flags = ("--to", backend.url, "--schedule-delay-millis", 60_000, "--drain-millis", 60_000)
    daemon = serve(*flags, store="memory")
    body = request_of(["late"])
    assert daemon.post(request_of(["early"])).status == 200
    with RawClient(daemon) as idle, RawClient(daemon) as client:
        client.send(head(len(body), "Expect: 100-continue"))
        assert client.status() == 100
        assert daemon.get("/readyz").status == 200
        daemon.process.terminate()
        assert idle.is_closed()
        assert (daemon.get("/readyz").status, daemon.get("/healthz").status) == (503, 200)
        with pytest.raises(ConnectionRefusedError):
            daemon.post(body)
        client.send(body)
        assert (client.status(), client.headers["Connection"]) == (200, "close")
    assert daemon.wait() == 0
    assert backend.names == ["early", "late"]


def test_sigterm_finishes_a_grpc_call_that_has_begun(serve, backend, tmp_path):
    flags = ("--to", backend.url, "--drain-millis", 60_000)
    daemon = serve(*flags, command=hooked(GATED_SYNC), env={"GATE": str(tmp_path / "gate")})
    with ThreadPoolExecutor() as threads:
        call = threads.submit(daemon.export, request_of(["a"]))
        daemon.wait_for_log("syncing")
        daemon.process.terminate()
        daemon.wait_for_log("stopping")
        (tmp_path / "gate").touch()
        assert call.result().code() is grpc.StatusCode.OK
    assert daemon.wait() == 0
    assert backend.names == ["a"]


@pytest.mark.parametrize(("store", "code"), [("memory", 1), (None, 0)])
def test_a_second_signal_stops_at_once_and_the_exit_code_tells_of_loss(serve, backend, store, code):
    backend.hold()
    patient = (
        "--drain-millis",
        600_000,
        "--export-timeout-millis",
        600_000,
        "--read-timeout-millis",
        600_000,
    )
    daemon = serve("--to", backend.url, *patient, store=store)
    assert daemon.post(request_of(["a"])).status == 200
    with RawClient(daemon) as stalled:
        stalled.send(head(10, "Expect: 100-continue"))
        assert stalled.status() == 100
        daemon.process.send_signal(signal.SIGINT)
        daemon.wait_for_log("stopping")
        assert daemon.stop() == code
    assert ("having lost 1 " in daemon.log[-1]) == bool(code)


def test_a_stalled_client_and_a_hung_backend_cannot_outlast_the_drain(serve, backend):
    backend.hold()
    daemon = serve("--to", backend.url, "--export-timeout-millis", 600_000, *QUICK)
    assert daemon.post(request_of(["a"])).status == 200
    with RawClient(daemon) as stalled:
        stalled.send(head(10))
        assert daemon.stop(timeout=20) == 0
