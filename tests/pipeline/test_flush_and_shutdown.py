import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.support.app import App, Recorder, assert_balanced, eventually
from tests.support.backend import Reply, refusing

pytestmark = pytest.mark.native

# Far less than the wait that each of these tests would otherwise sit through.
SOON = 15


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def our_threads(names="batchproc"):
    found = set()
    for task in Path("/proc/self/task").iterdir():
        try:
            if (task / "comm").read_text().startswith(names):
                found.add(task.name)
        except OSError:
            pass
    return found


def timed(function, *args):
    started = time.monotonic()
    return function(*args), time.monotonic() - started


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.full_speed
def test_shutdown_always_delivers_the_final_partial_batch(frequent_switches, workers):
    for number in range(1500):
        exporter = Recorder()
        one = App(exporter, max_export_batch_size=4, workers=workers)
        names = one.burst(1 + number % 11)
        one.shutdown()
        assert sorted(exporter.names) == sorted(names)
        assert exporter.calls.index("shutdown") == len(exporter.calls) - 1


@pytest.mark.parametrize("spool", ["on", "off"])
@pytest.mark.parametrize("workers", [1, 4])
def test_shutdown_always_sends_the_final_partial_request(frequent_switches, backend, workers, spool):
    sent = 0
    for number in range(100):
        one = App(backend.destination(), max_export_batch_size=4, workers=workers, spool=spool)
        sent += len(one.burst(1 + number % 11))
        one.shutdown()
        assert one.stats().exported == 1 + number % 11
    assert len(backend.spans) == sent


@pytest.mark.parametrize("native", [True, False])
def test_racing_producers_and_shutdowns_lose_nothing_uncounted(frequent_switches, backend, native):
    sent = 0
    with ThreadPoolExecutor(7) as pool:
        for _ in range(40):
            exporter = Recorder()
            one = App(backend.destination() if native else exporter, max_export_batch_size=8)
            start = threading.Barrier(7)

            def produce(one=one, start=start):
                start.wait()
                one.burst(20)

            def stop(one=one, start=start):
                start.wait()
                one.shutdown()
                assert_balanced(one.stats())

            for future in [pool.submit(job) for job in [produce] * 4 + [stop] * 3]:
                future.result()
            stats = one.stats()
            assert (stats.received, stats.pending) == (80, 0)
            assert stats.dropped.keys() <= {"already_shutdown"}
            sent += stats.exported
            if native:
                assert len(backend.spans) == sent
            else:
                assert (len(exporter.names), exporter.calls.count("shutdown")) == (stats.exported, 1)


@pytest.mark.proc
def test_threads_and_descriptors_come_with_the_first_span_and_go_with_shutdown(app, backend):
    before = our_threads()
    one = app(backend.destination(), max_export_batch_size=1)
    assert our_threads() <= before
    one.burst(50)
    assert one.flush()
    assert our_threads() - before
    one.shutdown()
    eventually(lambda: our_threads() <= before)
    links = [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]
    assert not [link for link in links if link.startswith(one.stats().spool)]
    assert one.stats().spool not in Path("/proc/self/maps").read_text()


def test_a_processor_that_saw_no_span_still_flushes_and_shuts_down_its_exporter(app):
    exporter = Recorder()
    one = app(exporter)
    assert one.flush()
    one.shutdown()
    one.shutdown()
    assert not one.flush()
    assert exporter.calls == ["force_flush", "shutdown"]


def test_a_span_after_shutdown_is_counted_and_reported(app, backend, caplog):
    one = app(backend.destination())
    one.end()
    one.shutdown()
    one.end()
    assert one.stats().dropped == {"already_shutdown": 1}
    eventually(lambda: "dropped 1 span " in caplog.text)


def test_flush_keeps_its_timeout_mid_request_and_keeps_the_data(app, each_backend):
    each_backend.hold()
    one = app(each_backend.destination(timeout_millis=60_000))
    one.end("a")
    flushed, seconds = timed(one.flush, 100)
    assert (flushed, one.stats().pending) == (False, 1)
    assert 0.09 < seconds < SOON
    each_backend.release()
    assert one.flush()
    assert each_backend.names == ["a"]


def test_flush_waits_only_for_what_preceded_it(app, backend):
    early, late = threading.Event(), threading.Event()
    backend.reply = lambda request: (late if "late" in request.names else early).wait(60) and None
    one = app(
        backend.destination(timeout_millis=60_000), schedule_delay_millis=3_600_000, max_export_batch_size=2
    )
    one.end("early")
    with ThreadPoolExecutor() as pool:
        flush = pool.submit(one.flush, 60_000)
        backend.wait_for_requests(1)
        one.end("late"), one.end("late")
        backend.wait_for_requests(2)
        early.set()
        assert flush.result(SOON)
        assert one.stats().pending == 2
        late.set()


def test_concurrent_flushes_share_requests(app, backend):
    backend.hold()
    one = app(backend.destination(), workers=1)
    with ThreadPoolExecutor(20) as pool:
        flushes = [pool.submit(lambda: (one.end(), one.flush())[1]) for _ in range(20)]
        eventually(lambda: one.stats().received == 20 and backend.requests)
        backend.release()
        assert all(flush.result() for flush in flushes)
    assert len(backend.spans) == 20
    assert len(backend.requests) < 10


def test_flush_tells_of_a_loss_once(app, each_backend):
    each_backend.reply = refusing("span-1")
    one = app(each_backend.destination())
    one.burst(3)
    assert not one.flush()
    assert (one.stats().exported, one.stats().dead_lettered, one.stats().pending) == (2, 1, 0)
    each_backend.reply = None
    one.end()
    assert one.flush()


def test_flush_tells_of_a_loss_from_before_it_was_called(app, backend):
    backend.reply = lambda request: Reply.bad_request()
    one = app(backend.destination(), schedule_delay_millis=0, max_attempts=1)
    one.end()
    eventually(lambda: one.stats().dead_lettered)
    assert not one.flush()
    assert one.flush()


@pytest.mark.parametrize("answer", [False, ZeroDivisionError])
def test_flush_flushes_the_exporter_and_reports_its_failure(app, answer):
    exporter = Recorder()
    exporter.force_flush = lambda timeout_millis=0: answer and 1 / 0
    one = app(exporter)
    one.end("a")
    assert not one.flush()
    assert exporter.names == ["a"]


@pytest.mark.parametrize("failure", [SpanExportResult.FAILURE, ValueError("bad"), SystemExit(1)])
def test_a_failing_exporter_costs_only_that_batch_and_is_not_retried(app, caplog, failure):
    def fail_first(spans):
        if spans[0].name == "a":
            if isinstance(failure, BaseException):
                raise failure
            return failure

    exporter = Recorder(fail_first)
    one = app(exporter, max_export_batch_size=1)
    one.end("a"), one.end("b")
    assert not one.flush()
    assert (exporter.names, one.stats().dropped) == (["b"], {"export_failed": 1})
    eventually(lambda: "dropped 1 span for Recorder (export_failed" in caplog.text)


def test_another_exporter_is_retried_in_order_when_asked(app):
    results = [SpanExportResult.FAILURE] * 2
    exporter = Recorder(lambda spans: results.pop() if results else None)
    one = app(exporter, max_export_batch_size=1, max_attempts=3)
    names = one.burst(4)
    assert one.flush()
    assert exporter.names == names


@pytest.mark.parametrize("stuck", ["export", "force_flush", "shutdown"])
def test_an_exporter_that_hangs_holds_up_neither_flush_nor_shutdown(app, stuck):
    exporter, freed = Recorder(), threading.Event()
    setattr(exporter, stuck, lambda *args: freed.wait(60))
    one = app(exporter)
    one.end()
    flushed, seconds = timed(one.flush, 30_000 if stuck == "shutdown" else 200)
    assert flushed == (stuck == "shutdown")
    assert seconds + timed(one.shutdown, 200)[1] < SOON
    freed.set()


def test_the_export_timeout_bounds_the_wait_for_another_exporter(app):
    exporter = Recorder()
    exporter.gate.clear()
    one = app(exporter, export_timeout_millis=100)
    one.end()
    flushed, seconds = timed(one.flush, 60_000)
    assert not flushed and seconds < SOON
    exporter.gate.set()
    eventually(lambda: one.stats().exported == 1)


def test_what_is_abandoned_is_reported_once_and_a_late_answer_changes_nothing(app, caplog):
    exporter = Recorder()
    exporter.gate.clear()
    one = app(exporter, max_export_batch_size=2)
    one.burst(5)
    assert exporter.entered.wait(30)
    one.shutdown(50)
    eventually(lambda: "shutdown" in exporter.calls)
    exporter.gate.set()
    eventually(lambda: "export" in exporter.calls)
    one.shutdown()
    stats = one.stats()
    assert (stats.dropped, stats.abandoned_in_flight, stats.exported) == ({"abandoned": 5}, 2, 0)
    assert caplog.text.count("dropped 5 spans for Recorder (abandoned") == 1


def test_the_hard_stop_cancels_a_request(app, each_backend):
    each_backend.hold()
    before = our_threads()
    one = app(each_backend.destination(timeout_millis=600_000), spool="off")
    one.end()
    assert not one.flush(0)
    each_backend.wait_for_requests(1)
    assert timed(one.shutdown, 100)[1] < SOON
    eventually(lambda: our_threads() <= before, SOON)
    assert one.stats().dropped == {"abandoned": 1}


def test_shutdown_gives_up_on_a_dead_backend_after_seven_seconds(app, backend):
    backend.stop()
    one = app(backend.destination(), spool="off")
    one.end()
    assert 6.9 < timed(one.shutdown, 100_000)[1] < 7 + SOON
    assert one.stats().dropped == {"abandoned": 1}


def test_after_a_long_outage_flush_gives_up_quickly_but_always_tries_once(app, backend):
    backend.reply = lambda request: Reply.unavailable()
    one = app(backend.destination())
    one.end("a")
    assert not one.flush(100_000)
    attempts = len(backend.requests)
    assert timed(one.flush, 100_000)[1] < 6
    assert len(backend.requests) > attempts
    backend.reply = None
    assert one.flush()
    assert backend.names == ["a"]


def test_an_exporter_may_flush_and_shut_down_its_own_processor(app):
    exporter = Recorder(lambda spans: (one.flush(), one.shutdown(), None)[2])
    one = app(exporter, schedule_delay_millis=0)
    one.end("a")
    eventually(lambda: "shutdown" in exporter.calls, SOON)
    assert exporter.names == ["a"]


@pytest.mark.parametrize("timeout", [None, -1, 0, float("nan"), float("inf"), 10**30, "soon"])
def test_any_timeout_is_tolerated(app, timeout):
    exporter = Recorder()
    one = app(exporter)
    one.end()
    assert one.flush(timeout) in (True, False)
    one.shutdown(timeout)
    eventually(lambda: "shutdown" in exporter.calls)


@pytest.mark.proc
def test_an_idle_processor_does_not_poll(app, backend):
    def wake_ups():
        lines = [Path(f"/proc/self/task/{task}/status").read_text().splitlines() for task in threads]
        return [line for status in lines for line in status if line.startswith("voluntary_ctxt")]

    def sleeps_through(seconds):
        before = wake_ups()
        time.sleep(seconds)
        return wake_ups() == before

    others = our_threads()
    one = app(backend.destination(), schedule_delay_millis=10)
    one.end()
    assert one.flush()
    threads = our_threads(("batchproc-build", "batchproc-send")) - others
    assert len(threads) >= 2
    eventually(lambda: sleeps_through(2.5))
