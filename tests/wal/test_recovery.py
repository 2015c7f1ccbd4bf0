"""What a dead process leaves, and who takes it over."""

import collections
import os
import random
import signal
import subprocess
import threading
import time

import pytest

from batchproc.host import files
from tests.support.app import eventually, flush_with_recovered
from tests.support.backend import Backend, Reply
from tests.support.interrupted import is_interrupted
from tests.support.spools import data_files, leave_backlog, run, start

pytestmark = pytest.mark.native

CRASHES = int(os.environ.get("CRASHES", "30"))

# Reports each span on a pipe once it has started, and again once its end() has returned.
PRODUCER = """
import itertools, threading
import batchproc

def produce(prefix):
    spans = {}
    for number in itertools.count():
        name = f"{prefix}-{number}"
        attributes = {"pad": "x" * (number * 37 % 3000), "echo": name}
        spans[name] = app.tracer.start_span(name, attributes=attributes)
        os.write(1, f"started {name}\\n".encode())
        if number % 97 and len(spans) > 3:  # some stay open for long
            span = spans.pop(name := list(spans)[-1 - number % 3])
            span.set_status(StatusCode.ERROR if number % 50 == 0 else StatusCode.UNSET)
            span.end()
            os.write(1, f"ended {name}\\n".encode())

from opentelemetry.trace import StatusCode
batchproc.install(accelerate=ACCELERATE)
threading.Thread(target=produce, args=("b",)).start()
produce("a")
"""


@pytest.mark.parametrize(
    "ending", ["os.kill(os.getpid(), 9)", "os._exit(0)", "import ctypes; ctypes.string_at(0)"]
)
@pytest.mark.mapped
def test_ended_spans_outlive_the_process_with_no_set_up(app, each_backend, default_spool, ending):
    run(each_backend, f"app.burst(100); {ending}", schedule_delay_millis=3_600_000)
    assert each_backend.requests == []
    successor = app(each_backend.destination())
    successor.end("successor")
    each_backend.wait_for(100)
    flush_with_recovered(successor.flush)
    assert sorted(each_backend.names) == sorted(["successor", *(f"span-{n}" for n in range(100))])
    successor.shutdown()
    assert (successor.stats().recovered, data_files(default_spool)) == (100, [])


@pytest.mark.parametrize("seed", range(CRASHES))
@pytest.mark.mapped
def test_a_kill_at_any_instant_loses_no_span(app, backend, seed):
    chance = random.Random(seed)
    backend.reply = chance.choice([None, None, lambda request: Reply.unavailable()])
    program = PRODUCER.replace("ACCELERATE", str(seed % 2 == 0))
    with start(backend, program, schedule_delay_millis=chance.choice([1, 5000])) as producer:
        lines = [producer.stdout.readline() for _ in range(chance.choice([1, 100, 1200, 6000]))]
        time.sleep(chance.random() * 0.005)
        producer.kill()
        lines = [line.split() for line in [*lines, *producer.stdout]]
    started, ended = ({name for step, name in lines if step == wanted} for wanted in ("started", "ended"))
    backend.reply = None
    successor = app(backend.destination(), workers=1)
    successor.end("successor")
    eventually(successor.flush)  # which waits for no record of another process
    eventually(lambda: started <= set(backend.names) and not successor.stats().pending)
    spans = [span for span in backend.spans if span.name != "successor"]
    arrived = collections.Counter(span.name for span in spans)
    interrupted = [span.name for span in spans if is_interrupted(span)]
    whole = {span.name for span in spans if not is_interrupted(span)}
    assert len(arrived) <= len(started) + 2
    assert ended <= whole and len(whole) <= len(ended) + 2
    assert whole.isdisjoint(interrupted) and len(set(interrupted)) == len(interrupted)
    for span in spans:
        attributes = {pair.key: pair.value.string_value for pair in span.attributes}
        assert attributes["echo"] == span.name
        assert attributes.get("pad", "") == "x" * (int(span.name.split("-")[1]) * 37 % 3000)
    # Each of the four workers had at most one request unanswered, and the builder one batch half moved.
    (successors_connection,) = {request.peer for request in backend.requests if "successor" in request.names}
    sent_twice = [
        request
        for request in backend.requests
        if request.accepted
        and request.peer != successors_connection
        and any(arrived[n] > 1 for n in request.names)
    ]
    assert len(sent_twice) <= 4
    assert len(spans) - len(arrived) <= sum(len(request.names) for request in sent_twice) + (3 << 20) // 1000
    assert not successor.stats().dropped


@pytest.mark.mapped
def test_a_burst_that_outgrows_the_ring_outlives_the_process_too(app, backend):
    backend.stop()
    run(
        backend, "sys.setswitchinterval(60); app.burst(1000, size=20_000); app.end(size=5 << 20); os._exit(0)"
    )
    backend.start()
    app(backend.destination()).end("successor")
    assert backend.wait_for(1001)


def test_a_burst_within_the_budget_is_kept_however_slow_the_disk(app, backend, tmp_path, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda fd: disk.wait(60))
    backend.hold()
    one = app(backend.destination(), spool=tmp_path, max_memory_bytes=8 << 20)
    one.burst(190, size=20_000)
    backend.wait_for_requests(3)
    one.burst(190, size=20_000)
    disk.set()
    assert one.stats().dropped == {}


@pytest.mark.mapped
def test_delivered_spans_are_not_sent_again(app, backend):
    run(backend, "app.burst(5, 'sent'); app.flush(); app.burst(2, 'left'); os._exit(0)")
    successor = app(backend.destination())
    successor.end("successor")
    flush_with_recovered(successor.flush)
    assert (successor.stats().recovered, len(backend.names)) == (2, 8)


@pytest.mark.mapped
def test_recovered_spans_keep_their_resource_and_scope(app, backend):
    program = """
for name in [f"scope-{number % 7}" for number in range(600)]:
    app.provider.get_tracer(name).start_span(name, attributes={"a": "x" * 500}).end()
os._exit(0)
"""
    run(backend, program, max_export_batch_size=1000)
    app(backend.destination(), schedule_delay_millis=3_600_000).end("successor")
    backend.wait_for(600)
    for resource in (r for request in backend.requests for r in request.message.resource_spans):
        assert resource.resource.attributes[0].value.string_value == "test"
        assert all(span.name == scope.scope.name for scope in resource.scope_spans for span in scope.spans)


def test_an_unreadable_ring_does_not_hide_the_files_beside_it(app, backend, tmp_path):
    names = leave_backlog(app, backend, 3, spool=tmp_path)
    (data_files(tmp_path)[0].parent / "1-0-0-0-4096-00000000.ring").mkdir()
    app(backend.destination(), spool=tmp_path).end()
    eventually(lambda: set(names) <= set(backend.names), 10)


@pytest.mark.mapped
def test_racing_processes_recover_each_span_exactly_once(app, backend):
    dead = [
        start(
            backend,
            f"app.burst(50, 'dead{n}'); print(flush=True); input(); os._exit(0)",
            schedule_delay_millis=1e6,
        )
        for n in range(3)
    ]
    for process in dead:
        process.stdout.readline()
    for process in dead:
        process.communicate("\n")
    successors = [app(backend.destination()) for _ in range(4)]
    for successor in successors:
        successor.end("successor")
    backend.wait_for(150)
    for successor in successors:
        flush_with_recovered(successor.flush)
    assert sum(successor.stats().recovered for successor in successors) == 150
    assert len(backend.names) == 154


@pytest.mark.mapped
def test_a_living_process_keeps_its_spans_and_a_sibling_takes_them_when_it_dies(app, backend):
    with start(
        backend, "app.burst(10); print(flush=True); input()", schedule_delay_millis=3_600_000
    ) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)
        try:
            sibling = app(backend.destination())
            sibling.end("sibling")
            eventually(sibling.flush)
            assert backend.names == ["sibling"]
        finally:
            owner.kill()
    assert backend.wait_for(11)


@pytest.mark.mapped
def test_a_forked_child_does_not_keep_its_dead_parent_s_claim(app, backend):
    program = """
app.burst(10)
if os.fork():
    os._exit(0)
print(flush=True)
sys.stdin.read()
os._exit(0)
"""
    with start(backend, program) as parent:
        parent.stdout.readline()
        parent.wait()
        app(backend.destination()).end("successor")
        assert backend.wait_for(10)


@pytest.mark.fork
@pytest.mark.full_speed
def test_a_child_forked_in_the_middle_of_on_end_does_not_crash(backend):
    program = f"""
pids = []
priority = lambda span: pids.append(os.fork()) if span.name == "fork" else None
app = App(Destination({backend.url!r}), priority=priority)
app.end()
app.end("fork")
print(os.waitpid(pids[0], 0)[1]) if pids[0] else os._exit(0)
"""
    assert start(backend, program).communicate(timeout=100)[0] == "0\n"


def test_shutdown_in_an_outage_keeps_the_backlog_and_says_where(app, backend, tmp_path, caplog):
    backend.stop()
    one = app(backend.destination(timeout_millis=2000), spool=tmp_path)
    one.burst(7)
    started = time.monotonic()
    one.shutdown()
    assert 0.7 < time.monotonic() - started < 6.9
    assert (one.stats().handed_over, one.stats().dropped) == (7, {})
    (line,) = eventually(lambda: [r.getMessage() for r in caplog.records if str(tmp_path) in r.getMessage()])
    assert line.startswith(
        f"batchproc: kept 7 undelivered spans for {backend.url}/v1/traces in {tmp_path}; "
        "the next process with this destination sends them. "
    )
    assert one.stats().last_error in line


def test_an_interrupted_batch_is_due_at_once_and_has_lost_no_attempt(app, backend):
    backend.hold()
    one = app(backend.destination(), max_attempts=1)
    one.end("a")
    one.flush(0)
    backend.wait_for_requests(1)
    one.shutdown(0)
    one.shutdown()
    assert one.stats().handed_over == 1
    backend.stop(), backend.release(), backend.start()
    successor = app(backend.destination(), max_attempts=1)
    successor.end("successor")
    flush_with_recovered(successor.flush)
    assert sorted(backend.names) == ["a", "successor"]


def test_flush_and_shutdown_wait_only_briefly_for_recovered_data(app, backend):
    leave_backlog(app, backend, 5)
    freed = threading.Event()
    backend.reply = lambda request: None if request.names == ["successor"] else freed.wait(60) and None
    successor = app(backend.destination(timeout_millis=60_000))
    successor.end("successor")
    started = time.monotonic()
    assert successor.flush()
    successor.shutdown()
    assert time.monotonic() - started < 20
    assert (backend.names, successor.stats().handed_over) == (["successor"], 5)
    freed.set()


def test_a_look_for_dead_siblings_does_not_fail_a_slow_flush(app, backend, monkeypatch):
    one = app(backend.destination())
    one.end()
    assert one.flush()
    backend.hold()
    flushed, names_in = threading.Event(), files.names_in

    def slow_listing(path):
        backend.release()
        flushed.wait(5)
        return names_in(path)

    monkeypatch.setattr(files, "names_in", slow_listing)
    one.end()
    result = one.flush()
    flushed.set()
    assert result


def test_a_backlog_moves_from_memory_to_disk_and_drains_from_there(app, backend, tmp_path):
    backend.stop()
    one = app(backend.destination(), spool=tmp_path, max_memory_bytes=1 << 20, overflow="block")
    names = one.burst(800, size=10_000)
    assert sum(path.stat().st_size for path in data_files(tmp_path, "batch")) > 6 << 20
    backend.start()
    eventually(one.flush)
    assert sorted(backend.names) == sorted(names)
    eventually(lambda: data_files(tmp_path, "batch") == [])


def test_a_waiting_batch_is_written_and_synced_off_the_application_s_thread(
    app, backend, tmp_path, monkeypatch
):
    threads = set()
    monkeypatch.setattr(
        os, "fsync", lambda fd, fsync=os.fsync: (threads.add(threading.get_ident()), fsync(fd))
    )
    backend.stop()
    app(backend.destination(), spool=tmp_path, schedule_delay_millis=0).end()
    assert eventually(lambda: data_files(tmp_path, "batch"))
    assert threads and threading.get_ident() not in threads


def test_a_spooled_batch_can_be_split_and_its_parts_survive(app, tmp_path):
    with Backend(max_bytes=12_000) as backend:
        leave_backlog(app, backend, 40, size=1000, spool=tmp_path)
        backend.reply = lambda request: Reply.unavailable() if len(backend.spans) >= 10 else None
        second = app(backend.destination(), spool=tmp_path, workers=1)
        second.end("second")
        eventually(lambda: second.stats().retried)
        second.shutdown()
        backend.reply = None
        third = app(backend.destination(), spool=tmp_path)
        third.end("third")
        # A flush waits only briefly for recovered data.
        eventually(lambda: len(set(backend.names) - {"third"}) == 41)
        flush_with_recovered(third.flush)
        assert len(backend.names) == len(set(backend.names)) == 42


@pytest.mark.mapped
def test_the_spool_may_be_deleted_under_a_running_process(app, backend, tmp_path):
    one = app(backend.destination(), spool=tmp_path / "spool")
    one.end("a")
    assert one.flush()
    subprocess.run(["rm", "-rf", tmp_path / "spool"], check=True)
    backend.stop()
    one.end("b")
    one.flush(0)
    assert eventually(lambda: data_files(tmp_path, "batch"))
    eventually(lambda: (one.end(), data_files(tmp_path, "ring"))[1])


@pytest.mark.mapped
def test_reused_ring_files_are_recovered_in_the_order_of_their_records(app, backend, tmp_path):
    program = """
app.burst(200, "sent", size=10_000)
app.flush()
sys.setswitchinterval(60)
app.burst(200, size=10_000)
os._exit(0)
"""
    run(backend, program, spool=str(tmp_path))
    for number, path in enumerate(data_files(tmp_path, "ring")):
        os.utime(path, (time.time() - number,) * 2)
    backend.requests.clear()
    app(backend.destination(), spool=tmp_path, workers=1, schedule_delay_millis=3_600_000).end("successor")
    backend.wait_for(400)
    assert [name for request in backend.requests for name in request.names] == [
        f"span-{n}" for n in range(200)
    ]
