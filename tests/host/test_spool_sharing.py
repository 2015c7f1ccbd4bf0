"""Many processes and programs in one spool, the clock that ages it, and the warnings when it is unused."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from batchproc.host import clock
from tests.host.comparing import PRELUDE, compare, run
from tests.support import spools
from tests.support.app import Recorder, eventually
from tests.support.spools import data_files, leave_backlog, size_of, start

pytestmark = [pytest.mark.native, pytest.mark.skipif(sys.platform != "linux", reason="maps files")]

FORK_JOBS = """
for number in range({}):
    if not (pid := os.fork()):
        app.end(f"job-{{number}}")
        os._exit(0)
    os.waitpid(pid, 0)
"""
DAY = 86_400 * 10**9


def test_a_parent_that_traces_nothing_sends_what_its_jobs_leave(app, backend, tmp_path):
    options = {"spool": str(tmp_path), "max_spool_bytes": 4 << 20}
    leave_backlog(app, backend, 3, service="other", **options)
    others = data_files(tmp_path)
    with start(backend, FORK_JOBS.format(100) + "input(); app.shutdown()", **options) as parent:
        backend.wait_for(100)
        parent.communicate("\n")
    assert sorted(backend.names) == sorted(f"job-{number}" for number in range(100))
    assert data_files(tmp_path) == others


def test_a_parent_s_shutdown_looks_for_its_last_jobs(backend):
    program = FORK_JOBS.format(3) + "app.shutdown(); print(app.stats().recovered)"
    assert start(backend, program).communicate(timeout=60)[0] == "3\n"


def test_small_leftover_files_are_merged(app, backend, tmp_path, caplog):
    no_collecting = "from batchproc.host import polling; polling.add = lambda check: True"
    spools.run(backend, no_collecting + FORK_JOBS.format(60) + "os._exit(0)", spool=str(tmp_path))
    assert len(data_files(tmp_path, "ring")) == 60
    successor = app(backend.destination(), spool=tmp_path, schedule_delay_millis=3_600_000)
    successor.end("successor")
    backend.wait_for(60)
    assert len(backend.requests) == 1
    eventually(lambda: len(data_files(tmp_path, "ring")) == 1 and "recovered" in caplog.text)
    assert caplog.text.count("recovered 60 spans") == 1


def test_the_limit_holds_over_many_workers(backend, tmp_path):
    backend.stop()
    program = """
pids = []
for _ in range(12):
    if not (pid := os.fork()):
        app.burst(100, size=10_000)
        app.shutdown(0)
        app.shutdown(2000)
        os._exit(0)
    pids.append(pid)
for pid in pids:
    os.waitpid(pid, 0)
os._exit(0)
"""
    spools.run(backend, program, spool=str(tmp_path), max_spool_bytes=4 << 20)
    assert 1 << 20 < size_of(tmp_path) <= 4 << 20


def test_a_process_s_own_providers_do_not_poll_each_other(backend):
    program = f"""
import glob
apps = [App(Destination({backend.url!r}), open_spans=False) for _ in range(20)]
for one in apps:
    one.end()
    assert one.flush()
print([open(path).read() for path in glob.glob("/proc/self/task/*/comm")].count("batchproc-poll\\n"))
"""
    assert start(backend, program).communicate(timeout=60)[0] == "0\n"


@pytest.mark.parametrize("spool", ["on", "off"])
def test_a_step_of_the_clock_expires_nothing_fresh(app, backend, monkeypatch, spool):
    monkeypatch.setattr(clock, "_offsets", {})
    backend.stop()
    one = app(backend.destination(), spool=spool, schedule_delay_millis=0)
    one.end("before")
    eventually(lambda: one.stats().retried)
    monkeypatch.setattr(clock, "time_ns", lambda real=clock.time_ns: real() + 3 * DAY)
    retried = one.stats().retried
    eventually(lambda: one.stats().retried > retried + 1 or one.stats().dropped)
    backend.start()
    eventually(lambda: one.stats().pending == 0)
    assert backend.names == ["before"]


def test_a_process_that_starts_after_a_step_expires_nothing_fresh(app, backend, tmp_path):
    leave_backlog(app, backend, 3, spool=tmp_path, service="other")
    others = data_files(tmp_path)
    leave_backlog(app, backend, 3, spool=tmp_path)
    program = f"""
from batchproc.host import clock
clock.time_ns = lambda real=clock.time_ns: real() + {3 * DAY}
clock._at_start = clock.Offsets.now()
app.end()
while app.stats().recovered < 3 or not app.flush():
    pass
app.shutdown()
"""
    spools.run(backend, program, spool=str(tmp_path))
    assert (len(backend.names), data_files(tmp_path)) == (4, others)


UNNAMED = """
import time
processor = batch_processor(http_exporter())
provider, tracer = traced(processor)
tracer.start_span(sys.argv[3]).end()
if sys.argv[3] == "crash":
    os._exit(0)
while processor.stats().recovered < int(sys.argv[4]) or not processor.force_flush():
    time.sleep(0.01)
"""


def run_script(path, backend, name, recovers=0):
    path.write_text(PRELUDE + UNNAMED)
    command = [sys.executable, path, "ours", backend.url, name, str(recovers)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stderr


def test_unnamed_programs_keep_apart(backend, tmp_path):
    run_script(tmp_path / "one.py", backend, "crash")
    assert run_script(tmp_path / "two.py", backend, "two") == ""
    assert backend.names == ["two"]
    assert run_script(tmp_path / "one.py", backend, "one", 1).count("recovered 1 span") == 1
    assert sorted(backend.names) == ["crash", "one", "two"]


def test_replay_finds_an_unnamed_program_s_backlog(backend, tmp_path):
    run_script(tmp_path / "one.py", backend, "crash")
    command = [sys.executable, "-m", "batchproc", "spool", "replay", "--to", backend.url]
    subprocess.run(command, capture_output=True, timeout=60, check=True)
    assert backend.names == ["crash"]


def test_an_unnamed_program_sends_what_an_earlier_release_left(app, backend, default_spool, tmp_path):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource

    from batchproc.sdk.stock_exporters import target_of
    from batchproc.signals import Signal
    from batchproc.stores.spool.folder import SpoolFolder

    target = target_of(OTLPSpanExporter(backend.url + "/v1/traces"), Signal.TRACES, timeout=None)
    identity = json.dumps(Resource.create().attributes["service.name"]).encode() + target.identity()
    process_dir = SpoolFolder(str(default_spool)).new_process_dir(Signal.TRACES, identity)
    fixtures = os.path.join(os.path.dirname(__file__), "..", "stores", "spool", "v1")
    for name in os.listdir(fixtures):
        with open(f"{fixtures}/{name}", "rb") as old, open(f"{process_dir.path}/{name}", "wb") as new:
            new.write(old.read())
    process_dir.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHPROC_MAX_AGE_MILLIS", "inf")
        run_script(tmp_path / "one.py", backend, "new", 6)
    assert len(backend.names) == 7


def test_with_no_home_folder_it_uses_memory_and_warns_once():
    ours = compare("""
import pwd
def no_entry(uid):
    raise KeyError(uid)
pwd.getpwuid = no_entry
del os.environ["XDG_STATE_HOME"]
os.environ.pop("HOME", None)
processor = batch_processor(http_exporter())
assert not OURS or processor.stats().spool is None
traced(processor)[1].start_span("sent").end()
""")
    assert ours.err.count("no home folder") == 1 and "BATCHPROC_SPOOL" in ours.err


def test_a_header_function_with_the_default_folder_warns_once():
    ours = run("""
from batchproc import Destination
processor = batch_processor(Destination(URL, headers=lambda: {"key": "fresh"}))
traced(processor)[1].start_span("sent").end()
print(processor.stats().spool)
""")
    assert (ours.out, ours.names, ours.err.count("only in memory")) == ("None\n", ["sent"], 1)


def test_a_named_spool_with_another_exporter_warns(app, tmp_path, caplog):
    assert app(Recorder(), spool=tmp_path).stats().spool is None
    eventually(lambda: "only an OTLP destination" in caplog.text)


def test_stats_knows_before_the_first_record_whether_the_folder_can_be_used(app, backend, tmp_path):
    (tmp_path / "file").touch()
    assert app(backend.destination(), spool=tmp_path / "file" / "spool").stats().spool is None
    assert app(backend.destination(), spool=tmp_path / "new").stats().spool == str(tmp_path / "new")
    assert os.listdir(tmp_path) == ["file"]


def test_a_changed_key_warns_with_the_command_that_sends_the_backlog(app, backend, caplog):
    leave_backlog(app, backend, 3, destination=backend.destination(headers={"key": "old"}))
    app(backend.destination(headers={"key": "new"}), schedule_delay_millis=3_600_000).end()
    (line,) = eventually(lambda: [line for line in caplog.messages if "3 spans in the spool" in line])
    command = shlex.split(line.split("`")[1].replace("URL", backend.url))
    subprocess.run([sys.executable, "-m", *command], capture_output=True, timeout=60, check=True)
    assert len(backend.names) == 3
