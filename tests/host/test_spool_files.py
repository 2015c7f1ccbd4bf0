"""What cleaners, backups, quotas and daemonising libraries do to the spool's files and descriptors."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from tests.host.comparing import compare, run
from tests.support.app import eventually
from tests.support.spools import data_files, leave_backlog, start

pytestmark = [pytest.mark.native, pytest.mark.skipif(sys.platform != "linux", reason="maps files")]

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

START = """
import faulthandler, glob, resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def spooled(pattern):
    return glob.glob(os.environ["XDG_STATE_HOME"] + "/**/" + pattern, recursive=True)
def end(prefix, count):
    for number in range(count):
        tracer.start_span(f"{prefix}-{number}", attributes={"pad": "x" * 200}).end()
provider, tracer = traced(batch_processor(http_exporter(), schedule_delay_millis=3_600_000))
"""

FAULTHANDLER = {
    "absent": ("", ""),
    "before": ("faulthandler.enable()", ""),
    "after": ("", "faulthandler.enable()"),
    "withdrawn": ("faulthandler.enable()", "faulthandler.disable()"),
}


@pytest.mark.parametrize(
    ("handler", "size"), [*((handler, 0) for handler in FAULTHANDLER), ("absent", 1000), ("absent", 4096)]
)
def test_a_truncated_ring_costs_only_its_records_and_is_reported(handler, size):
    before, after = FAULTHANDLER[handler]
    program = f"""{START}
{before}
end("before", 100)
{after}
for path in spooled("*.ring"):
    os.truncate(path, {size})
end("after", 100)
processor = provider._active_span_processor._span_processors[0]
provider.shutdown()
print(processor.stats().dropped["damaged"])
"""
    ours = run(program)
    assert ours.code == 0 and "Fatal" not in ours.err, ours.err
    assert len(ours.names) + int(ours.out) == 200
    assert {f"after-{number}" for number in range(100)} <= set(ours.names)
    assert "damaged" in ours.err


@pytest.mark.parametrize("handler", [*FAULTHANDLER, "toggled"])
def test_the_application_s_own_bus_error_still_ends_it(handler, tmp_path):
    toggled = ("", "faulthandler.enable(); end('more', 100); faulthandler.disable()")
    before, after = FAULTHANDLER.get(handler, toggled)
    program = f"""{START}
import mmap
{before}
end("before", 1)
{after}
end("after", 100)
with open("{tmp_path}/own", "w+b") as file:
    file.truncate(4096)
    own = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
    own[0]
"""
    ours = run(program)
    assert ours.code == -signal.SIGBUS
    assert ours.err.count("Fatal Python error") == (handler in ("before", "after"))


@as_root
def test_a_reflinked_spool_on_a_full_disk_loses_nothing(tmp_path):
    image, folder = tmp_path / "image", tmp_path / "xfs"
    folder.mkdir()
    with open(image, "wb") as file:
        file.truncate(300 << 20)
    commands = (["mkfs.xfs", "-q", "-m", "reflink=1", image], ["mount", "-o", "loop", image, folder])
    if not shutil.which("mkfs.xfs") or any(
        subprocess.run(c, capture_output=True).returncode for c in commands
    ):
        pytest.skip("cannot mount XFS")
    program = f"""{START}
import subprocess
end("before", 50)
subprocess.run("cp -r --reflink=always batchproc copy", shell=True, cwd="{folder}", check=True)
ballast, taken = os.open("{folder}/ballast", os.O_CREAT | os.O_WRONLY), 0
for step in (1 << 20, 4096):
    try:
        while True:
            os.posix_fallocate(ballast, taken, step)
            taken += step
    except OSError:
        pass
end("after", 500)
"""
    try:
        ours = run(program, env={"XDG_STATE_HOME": str(folder)})
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        image.unlink()
    assert (ours.code, len(ours.names)) == (0, 550), ours.err


@pytest.mark.parametrize("limit", [0, 4096, 20_000])
def test_a_small_file_size_limit_does_not_kill_the_host(limit):
    ours = compare(f"""{START}
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
end("small", 100)
tracer.start_span("large", attributes={{"pad": "x" * 50_000}}).end()
""")
    assert ours.err.count("RLIMIT_FSIZE") == 1


@pytest.mark.parametrize(
    "mishap",
    [
        "[os.unlink(path) for name in ('lock', 'salt', 'usage') for path in spool.rglob(name)]",
        "os.closerange(3, 4096)",
    ],
    ids=["deleted", "closed"],
)
def test_a_living_process_that_loses_its_lock_keeps_its_data(app, backend, tmp_path, mishap):
    program = f"""
import pathlib
spool = pathlib.Path("{tmp_path}")
app.burst(10)
{mishap}
print(flush=True)
input()
"""
    with start(backend, program, spool=str(tmp_path), schedule_delay_millis=3_600_000) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)
        try:
            sibling = app(backend.destination(), spool=tmp_path)
            sibling.end("sibling")
            eventually(sibling.flush)
            assert backend.names == ["sibling"]
        finally:
            owner.kill()
    assert backend.wait_for(11)


def test_a_deleted_lock_and_ring_are_replaced_and_reported(app, backend, tmp_path, caplog):
    one = app(backend.destination(), spool=tmp_path)
    one.end()
    for path in (*tmp_path.rglob("lock"), *data_files(tmp_path, "ring")):
        path.unlink()
    eventually(lambda: (one.end(), one.flush(), "were deleted" in caplog.text)[2])
    one.end()
    assert data_files(tmp_path, "ring") and list(tmp_path.rglob("lock"))
    assert not one.stats().dropped


def test_a_backlog_outlives_its_salt(app, backend, tmp_path):
    leave_backlog(app, backend, 3, spool=tmp_path)
    (tmp_path / "v1" / "salt").unlink()
    start(backend, "app.end(); app.shutdown()", spool=str(tmp_path)).communicate(timeout=60)
    app(backend.destination(), spool=tmp_path).end()
    assert backend.wait_for(4)


def test_descriptors_that_the_application_closes_and_reuses_are_left_alone(backend, tmp_path):
    backend.stop()
    program = f"""
import threading
syncing, reused, fsync = threading.Event(), threading.Event(), os.fsync
os.fsync = lambda fd: (syncing.set(), reused.wait(30), fsync(fd))
app.end()
syncing.wait(30)
os.closerange(3, 4096)
own = [os.open("{tmp_path}/own", os.O_CREAT | os.O_RDWR) for _ in range(100)]
reused.set()
app.burst(10)
app.shutdown(100)
print({{os.fstat(fd).st_size for fd in own}})
"""
    assert start(backend, program, schedule_delay_millis=0).communicate(timeout=60)[0] == "{0}\n"


@as_root
def test_after_setuid_what_can_be_read_is_sent_and_the_rest_reported(backend):
    backend.stop()
    program = """
import glob, time
app.burst(600, "before")
store = app.processor._handle.pipeline._storage.store
while store.usage().memory_size or not glob.glob(spool + "/v1/*/*/*.batch"):
    time.sleep(0.01)
os.setuid(12345)
app.burst(10, "after")
print(flush=True)
input()
while app.stats().pending:
    app.flush()
app.shutdown()
print(app.stats().exported, sum(app.stats().dropped.values()))
"""
    with tempfile.TemporaryDirectory() as spool:
        process = start(backend, f"spool = {spool!r}{program}", spool=spool, schedule_delay_millis=200)
        process.stdout.readline()
        backend.start()
        exported, lost = map(int, process.communicate("\n", timeout=60)[0].split())
        assert lost and exported + lost == 610 and data_files(spool, "batch")
    assert {f"after-{number}" for number in range(10)} <= set(backend.names)


def test_a_truncated_ring_spares_a_host_that_blocks_every_signal():
    program = f"""{START}
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
end("before", 10)
for path in spooled("*.ring") + spooled("usage"):
    os.truncate(path, 0)
end("after", 1)
"""
    ours = run(program)
    assert ours.code == 0 and "after-0" in ours.names, ours.err


def test_a_ring_truncated_while_it_is_sealed_sends_no_garbage():
    program = f"""{START}
from batchproc.pipeline import builder
def truncating(*what, seal=builder.batches_of, **how):
    builder.batches_of = seal
    for path in spooled("*.ring"):
        os.truncate(path, 2000)
    return seal(*what, **how)
builder.batches_of = truncating
end("span", 100)
processor = provider._active_span_processor._span_processors[0]
provider.shutdown()
print(processor.stats().dropped["damaged"])
"""
    ours = run(program)
    assert ours.code == 0 and "span-0" in ours.names, ours.err
    assert len(ours.names) + int(ours.out) == 100
