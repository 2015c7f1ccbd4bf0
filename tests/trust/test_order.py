"""One safe copy of a record is given up only once there is another, or the backend has it."""

import os
import sys

import pytest

from tests.support.app import eventually, flush_with_recovered
from tests.support.backend import Backend, Reply
from tests.support.daemon import Daemon, request_of
from tests.support.spools import data_files, leave_backlog, run, start

NAMES = {f"span-{number}" for number in range(20)}

# The process can finish no file, and says when it has begun one.
STUCK_DISK = """
import threading
os.fsync = lambda fd: (os.write(1, b"writing\\n"), threading.Event().wait())
"""


def assert_all_survive(app, backend):
    backend.stop()
    backend.reply = None
    backend.release()
    backend.start()
    successor = app(backend.destination())
    successor.end("successor")
    flush_with_recovered(successor.flush)
    assert set(backend.names) >= NAMES


@pytest.mark.parametrize("fate", ["whole", "split", "dead_letter"])
def test_spans_survive_a_kill_while_their_file_is_being_written(app, backend, fate):
    backend.reply = lambda request: Reply.unavailable() if fate == "split" else Reply.bad_request()
    attempts = 1 if fate == "dead_letter" else None
    if fate == "whole":
        backend.stop()
    with start(
        backend, STUCK_DISK + "app.burst(20); app.flush(0); input()", max_attempts=attempts
    ) as process:
        process.stdout.readline()
        process.kill()
    assert_all_survive(app, backend)


@pytest.mark.parametrize("most", [None, 5], ids=["whole", "split"])
@pytest.mark.parametrize("place", ["its_own_ring", "a_recovered_ring", "a_recovered_file", "a_large_file"])
def test_spans_survive_a_kill_while_they_are_being_sent(app, backend, place, most):
    if place == "a_recovered_ring":
        run(backend, "app.burst(20); os._exit(0)", schedule_delay_millis=3_600_000)
    elif place != "its_own_ring":  # a small file is merged as it is recovered, and a large one read later
        leave_backlog(app, backend, 20, size=4000 * (place == "a_large_file"))
    backend.hold()
    program = "app.burst(20); app.flush(0)" if place == "its_own_ring" else "app.end('successor')"
    with start(backend, f"{STUCK_DISK}{program}; input()", max_export_batch_size=most) as process:
        eventually(lambda: any("span-0" in request.names for request in backend.requests))
        process.kill()
    assert_all_survive(app, backend)


def test_a_hard_stop_hands_over_both_the_batch_in_flight_and_what_is_still_in_the_ring(app, backend):
    backend.hold()
    one = app(backend.destination(), workers=1, schedule_delay_millis=3_600_000)
    one.end()
    one.flush(0)
    backend.wait_for_requests(1)
    one.burst(20)
    one.shutdown(0)
    one.shutdown()
    assert (one.stats().handed_over, one.stats().pending) == (21, 0)
    assert_all_survive(app, backend)


@pytest.mark.skipif(sys.platform == "win32", reason="a folder cannot be synced")
def test_a_file_is_synced_before_it_gets_its_name_and_its_folder_afterwards(
    app, backend, tmp_path, monkeypatch
):
    synced, fsync = set(), os.fsync

    def watch(fd):
        synced.add((os.fstat(fd).st_ino, bool(data_files(tmp_path, "batch"))))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", watch)
    leave_backlog(app, backend, 1, spool=tmp_path)
    (file,) = data_files(tmp_path, "batch")
    assert {(file.stat().st_ino, False), (file.parent.stat().st_ino, True)} <= synced


SECOND_SYNC_FAILS = """
import itertools, time
from batchproc.__main__ import main
from batchproc.wal.log import _SpoolLog
calls = itertools.count()
_SpoolLog.sync_store = lambda self, **_: next(calls) == 0 or bool(time.sleep(0.2))
main()
"""


def test_the_daemon_acknowledges_only_what_is_synced_for_every_destination(backend, tmp_path):
    command = (sys.executable, "-c", SECOND_SYNC_FAILS)
    with (
        Backend() as other,
        Daemon(tmp_path, "--to", backend.url, "--to", other.url, command=command) as daemon,
    ):
        assert daemon.post(request_of(["a"])).status == 503
