"""The spool where no ring can be mapped: macOS, Windows, and Linux under `make test-unmapped`."""

import os
import sys
from pathlib import Path

import pytest

from batchproc.host import files
from tests.support.app import eventually, flush_with_recovered
from tests.support.backend import Backend, Reply
from tests.support.platforms import UNMAPPED
from tests.support.spools import data_files, start

pytestmark = pytest.mark.skipif(not UNMAPPED, reason="this build maps its ring")

# The C library changes line ends in a text file, and takes 0x1A for its end.
NOT_TEXT = "a\nb\r\nc\x1ad"
WAITING = f"app.burst(50, {NOT_TEXT!r}); print(flush=True); input()"
NAMES = [f"{NOT_TEXT}-{number}" for number in range(50)]


def test_nothing_is_mapped_and_no_warning_asks_for_another_filesystem(app, backend, default_spool, logged):
    one = app(backend.destination(), schedule_delay_millis=3_600_000)
    with one.tracer.start_span("open"):
        one.end()
        assert one.stats().spool == str(default_spool)
        assert data_files(default_spool, "ring") == data_files(default_spool, "open") == []
    assert one.flush() and "mapped" not in logged()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a /proc to ignore")
def test_proc_is_not_read():
    library = files._native.__file__
    assert os.path.realpath(library) in Path("/proc/self/maps").read_text()
    assert not files.is_mapped_by(str(os.getpid()), library)


@pytest.mark.fork
def test_a_fork_gives_grpcs_core_a_tenth_of_a_second_to_stop_and_the_parent_goes_on():
    program = """
import time
app.end("before")
assert app.flush()
began = time.monotonic()
if not os.fork():
    os._exit(0)
print(time.monotonic() - began)
app.end("after")
"""
    with Backend("grpc") as backend, start(backend, program) as parent:
        assert float(parent.communicate(timeout=100)[0]) >= 0.1
        assert backend.names == ["before", "after"]


def test_spans_get_a_file_long_before_the_timer_and_outlive_a_kill(app, each_backend, tmp_path):
    spool = tmp_path / "spöol 队列"
    each_backend.stop()
    with start(each_backend, WAITING, spool=str(spool), schedule_delay_millis=3_600_000) as owner:
        owner.stdout.readline()
        eventually(lambda: data_files(spool, "batch"))
        owner.kill()
    each_backend.start()
    successor = app(each_backend.destination(), spool=spool)
    successor.end("successor")
    each_backend.wait_for(50)
    flush_with_recovered(successor.flush)
    successor.shutdown()
    assert sorted(each_backend.names) == sorted([*NAMES, "successor"])
    assert {path.name for path in spool.rglob("*")} == {"v1", "salt", "usage"}


def test_a_living_process_keeps_its_files_and_a_sibling_takes_them_when_it_dies(app, backend, default_spool):
    backend.reply = lambda request: None if request.names == ["sibling"] else Reply.unavailable(3600)
    with start(backend, WAITING) as owner:
        owner.stdout.readline()
        eventually(lambda: data_files(default_spool, "batch"))
        sibling = app(backend.destination())
        sibling.end("sibling")
        eventually(sibling.flush)
        assert (backend.names, sibling.stats().recovered) == (["sibling"], 0)
        owner.kill()
    backend.reply = None
    backend.wait_for(51)
    assert sorted(backend.names) == sorted([*NAMES, "sibling"])
