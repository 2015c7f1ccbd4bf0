"""Hosts that are short of memory or threads, or that have many providers."""

import os

import pytest

from tests.host.comparing import compare, run
from tests.support.app import Recorder, eventually

on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")

PAD = "x" * 40_000
LARGE = {
    "attribute": lambda span: span.set_attribute("pad", PAD),
    "array": lambda span: span.set_attribute("pad", [PAD[:1000]] * 40),
    "event": lambda span: span.add_event("event", {"pad": PAD}),
    "name": lambda span: span.update_name(PAD),
}


@pytest.mark.native
@pytest.mark.parametrize("where", LARGE)
def test_the_memory_budget_bounds_the_queue_of_a_stalled_exporter(app, where):
    exporter = Recorder()
    exporter.gate.clear()
    one = app(exporter, max_memory_bytes="1MiB")
    one.end("error", error=True)
    for _ in range(200):
        with one.tracer.start_as_current_span("large") as span:
            LARGE[where](span)
    stats = one.stats()
    assert 15 < stats.pending <= 27 and stats.backlog_bytes <= 1 << 20
    assert stats.dropped == {"queue_full": 201 - stats.pending}
    exporter.gate.set()
    eventually(lambda: one.flush() and len(exporter.names) == stats.pending)
    assert "error" in exporter.names


@pytest.mark.native
def test_the_budget_holds_when_events_grow_after_steady_traffic(app):
    exporter = Recorder()
    one = app(exporter, max_memory_bytes="4MiB")
    one.burst(300)
    assert one.flush()
    exporter.gate.clear()
    for _ in range(500):
        with one.tracer.start_as_current_span("large") as span:
            LARGE["event"](span)
    assert one.stats().pending < 150
    exporter.gate.set()


@pytest.mark.native
def test_large_spans_leave_before_the_budget_is_reached(app):
    exporter = Recorder()
    one = app(exporter, max_memory_bytes="1MiB", schedule_delay_millis=3_600_000)
    one.burst(8, size=40_000)
    assert exporter.entered.wait(30)


@pytest.mark.native
def test_a_blocking_queue_waits_for_the_budget_and_loses_nothing(app):
    exporter = Recorder()
    one = app(exporter, max_memory_bytes="256KiB", overflow="block")
    names = one.burst(100, size=40_000)
    assert one.flush() and exporter.names == names


# No stack of this size can be mapped, so thread creation fails as it does at the limit.
NO_THREADS = """
import threading, time
provider, tracer = traced(processor := batch_processor(http_exporter(), schedule_delay_millis=DELAY))

def limit_threads(limited):
    threading.stack_size(1 << 60 if limited else 0)

def wait_for_export(count):
    while processor.stats().exported < count:
        time.sleep(0.01)
"""


@on_linux
def test_the_next_span_starts_the_thread_that_the_first_could_not():
    program = """
limit_threads(True)
tracer.start_span("first").end()
limit_threads(False)
tracer.start_span("second").end()
wait_for_export(2)
"""
    ours = run("DELAY = 10" + NO_THREADS + program)
    assert (ours.code, ours.names) == (0, ["first", "second"])
    assert "cannot start a thread" in ours.err and "started the thread" in ours.err


@on_linux
@pytest.mark.parametrize("before", ["", "tracer.start_span('before').end()"], ids=["no-builder", "no-worker"])
def test_a_flush_and_the_exit_deliver_although_the_thread_limit_lasts(before):
    program = f"""
{before}
limit_threads(True)
tracer.start_span("flushed").end()
print(processor.force_flush())
tracer.start_span("last").end()
"""
    compare("DELAY = 3_600_000" + NO_THREADS + program)


@on_linux
def test_idle_providers_give_up_their_threads_and_get_them_back():
    program = """
    import time
    made = [traced(batch_processor(http_exporter(), schedule_delay_millis=1, spool="off")) for _ in range(30)]
    for provider, tracer in made:
        tracer.start_span("before").end()
    while len(os.listdir("/proc/self/task")) > 20:
        time.sleep(0.05)
    for provider, tracer in made[::2]:
        tracer.start_span("after").end()
        assert provider.force_flush()
    """
    ours = run(program)
    assert (ours.code, ours.err, sorted(ours.names)) == (0, "", ["after"] * 15 + ["before"] * 30)
