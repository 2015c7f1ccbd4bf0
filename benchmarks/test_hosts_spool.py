"""The spool under many processes, files and providers. Each case runs at two sizes, to show linear cost."""

import os
import shutil
import time

import pytest

from tests.support.backend import Backend
from tests.support.spools import data_files, start

FORK_JOBS = """
for number in range({}):
    if not (pid := os.fork()):
        app.end(str(number))
        os._exit(0)
    os.waitpid(pid, 0)
"""
OWN_CPU = "import time; print(time.process_time(), flush=True)\n"
MIB = 1 << 20

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")]


@pytest.fixture
def backend():
    with Backend() as server:
        yield server


def bytes_in(folder):
    """A file that moves during the walk counts once, and one that has gone by its end not at all."""
    paths = {name: os.path.join(home, name) for home, _, names in os.walk(folder) for name in names}
    return sum(
        int(name.split("-")[4]) for name, path in paths.items() if "-" in name and os.path.exists(path)
    )


@pytest.mark.parametrize("jobs", [1000, 10_000])
def test_forked_jobs(bench, backend, tmp_path, jobs):
    program = OWN_CPU + FORK_JOBS.format(jobs) + "app.shutdown()\n" + OWN_CPU
    before, after = map(float, start(backend, program, spool=str(tmp_path)).communicate()[0].split())
    assert len(backend.names) == len(set(backend.names)) == jobs
    bench.report(f"Parent's CPU, {jobs:,} forked jobs", "µs a job", (after - before) / jobs * 1e6)


@pytest.mark.parametrize("count", [1000, 10_000])
def test_leftover_files(bench, backend, tmp_path, count):
    start(backend, "app.end(); os._exit(0)", spool=str(tmp_path)).communicate()
    (ring,) = data_files(tmp_path)
    for number in range(1, count):
        shutil.copytree(ring.parent, ring.parent.with_name(f"0-{number:08x}"))
    assert len(data_files(tmp_path)) == count
    program = f"""
import time
started = time.monotonic()
app.end()
while app.stats().exported < {count}:
    time.sleep(0.01)
app.shutdown()
print(time.monotonic() - started)
"""
    seconds = float(start(backend, program, spool=str(tmp_path)).communicate()[0])
    assert (len(backend.names), data_files(tmp_path)) == (count + 1, [])
    bench.report(f"Clearing {count:,} one-span files", "s", seconds)
    bench.report(f"Requests for {count:,} one-span files", "requests", len(backend.requests), limit=20)


@pytest.mark.parametrize("workers", [16, 64])
def test_workers_in_an_outage(bench, backend, tmp_path, workers):
    backend.stop()
    program = f"""
import time
for _ in range({workers}):
    if not os.fork():
        for _ in range(40):
            app.burst({1280 // workers}, size=10_000)
            time.sleep(0.25)
        time.sleep(5)
        before = time.process_time()
        time.sleep(5)
        os.write(1, b"%f\\n" % (time.process_time() - before))
        os._exit(0)
for _ in range({workers}):
    os.wait()
os._exit(0)
"""
    peak = 0
    with start(backend, program, spool=str(tmp_path)) as parent:
        while parent.poll() is None:
            peak = max(peak, bytes_in(tmp_path))
            time.sleep(0.2)
        waiting = [float(line) for line in parent.stdout]
    assert len(waiting) == workers
    bench.report(f"Peak spool of {workers} workers", "MiB", peak / MIB, limit=256)
    bench.report(f"Each of {workers} workers, waiting", "% of a core", sum(waiting) / workers / 5 * 100)


@pytest.mark.parametrize("providers", [100, 1000])
def test_idle_providers(bench, backend, tmp_path, providers):
    program = f"""
import time
started = time.process_time()
apps = [App(Destination({backend.url!r}), spool={str(tmp_path)!r}) for _ in range({providers})]
for one in apps:
    one.end()
    assert one.flush()
used = time.process_time() - started
time.sleep(12)
before = time.process_time()
time.sleep(5)
print(used, time.process_time() - before, flush=True)
os._exit(0)
"""
    used, idle = map(float, start(backend, program).communicate()[0].split())
    bench.report(f"Starting {providers:,} providers", "ms each", used / providers * 1000)
    bench.report(f"{providers:,} idle providers", "% of a core", idle / 5 * 100, limit=1)
