"""Bursts, full queues and backlogs: what is kept, and what goes first."""

import gc
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from tests.support.app import Recorder, assert_balanced, eventually
from tests.support.backend import Reply

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def in_memory(monkeypatch):
    monkeypatch.setenv("BATCHPROC_SPOOL", "off")


def gated(app, **options):
    """An application whose exporter is stuck on its first span."""
    exporter = Recorder()
    exporter.gate.clear()
    one = app(exporter, **options)
    one.end("first")
    one.flush(0)
    assert exporter.entered.wait(30)
    return one, exporter


def in_outage(app, backend, **options):
    backend.reply = lambda request: Reply.unavailable()
    one = app(backend.destination(), **options)
    one.end("first")
    one.flush(0)
    eventually(lambda: one.stats().retried)
    return one


@pytest.mark.parametrize("spool", ["on", "off"])
@pytest.mark.parametrize(("count", "size"), [(30_000, 0), (1500, 20_000), (1, 20 << 20)])
def test_a_burst_within_the_budget_is_kept_while_the_backend_is_stuck(app, backend, count, size, spool):
    backend.hold()
    one = app(backend.destination(timeout_millis=60_000), spool=spool)
    one.burst(count, size=size)
    backend.release()
    assert one.flush(100_000)
    assert len(backend.spans) == count


def test_a_burst_beyond_the_stock_queue_is_kept_for_another_exporter(app):
    one, exporter = gated(app)
    names = one.burst(2048 + 512 + 1)
    exporter.gate.set()
    assert one.flush()
    assert exporter.names == ["first", *names]


def test_a_full_queue_drops_the_oldest_and_counts_exactly(app, caplog):
    one, exporter = gated(app, max_queue_size=4)
    names = one.burst(100)
    stats = one.stats()
    assert (stats.received, stats.pending, stats.dropped) == (101, 5, {"queue_full": 96})
    exporter.gate.set()
    one.shutdown()
    assert exporter.names == ["first", *names[-4:]]
    counts = [int(record.getMessage().split()[2]) for record in caplog.records]
    assert sum(counts) == 96 and len(counts) <= 2
    assert "queue_full" in caplog.text


def test_max_queue_size_bounds_encoded_spans_too(app, backend):
    backend.hold()
    one = app(backend.destination(timeout_millis=60_000), max_queue_size=4, workers=1)
    one.burst(100)
    assert one.stats().pending <= 8
    backend.release()
    assert not one.flush()
    assert len(backend.spans) + one.stats().dropped["queue_full"] == 100


def test_loss_reaches_stderr_when_logging_is_not_configured():
    program = """
from tests.support.app import App, Recorder
app = App(Recorder(lambda spans: False))
app.burst(3)
app.shutdown()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "batchproc: dropped 3 spans for Recorder (export_failed" in result.stderr


def test_another_exporter_keeps_errors_longest_and_in_order(app):
    one, exporter = gated(app, max_queue_size=5)
    for number in range(30):
        one.end(str(number), error=number in (3, 11, 27))
    exporter.gate.set()
    one.flush()
    assert exporter.names == ["first", "3", "11", "27", "28", "29"]


def test_a_priority_function_decides_what_is_shed(app):
    one, exporter = gated(app, max_queue_size=2, priority=lambda span: span.attributes.get("rank"))
    one.end("a", rank="HIGH"), one.end("b", rank="low"), one.end("c"), one.end("d", rank="low")
    exporter.gate.set()
    one.flush()
    assert exporter.names == ["first", "a", "c"]


def test_a_priority_function_that_fails_costs_no_span(app, backend, caplog):
    one = app(backend.destination(), priority=lambda span: 1 / 0)
    one.burst(2)
    assert one.flush()
    eventually(lambda: "priority function" in caplog.text)


def test_an_outage_sheds_old_ordinary_spans_and_keeps_errors(app, backend):
    one = in_outage(app, backend, max_memory_bytes=400_000)
    for number in range(4000):
        one.end(f"error-{number}" if number % 40 == 0 else "plain", size=1000, error=number % 40 == 0)
    retried = one.stats().retried  # by the next retry, the builder has shed what the ring took on credit
    eventually(lambda: one.stats().retried > retried and one.stats().backlog_bytes <= 400_000)
    assert one.stats().backlog_bytes > 250_000
    one.end("latest")
    backend.reply = None
    assert not one.flush()
    assert {f"error-{number}" for number in range(0, 4000, 40)} | {"latest"} <= set(backend.names)
    assert len(backend.spans) + one.stats().dropped["queue_full"] == 4002


def test_a_span_larger_than_the_budget_costs_only_itself(app, backend):
    one = app(backend.destination(), max_memory_bytes=100_000)
    one.end("a"), one.end("giant", size=200_000), one.end("b")
    assert not one.flush()
    assert (backend.names, one.stats().dropped) == (["a", "b"], {"too_large": 1})


def test_without_a_backlog_errors_keep_their_place(app, backend):
    one = app(backend.destination())
    for number in range(9):
        one.end(str(number), error=number % 3 == 1)
    assert one.flush()
    assert [request.names for request in backend.requests] == [list("012345678")]


def test_after_an_outage_errors_go_first(app, backend):
    one = in_outage(app, backend, workers=1, max_export_batch_size=10)
    one.burst(200, "plain")
    one.burst(20, "error", error=True)
    assert not one.flush(300)
    backend.reply = None
    assert one.flush()
    assert sum(name.startswith("error") for name in backend.names[:40]) == 20


def test_after_an_outage_fresh_data_and_the_backlog_share_the_link(app, backend):
    one = in_outage(app, backend, workers=1, max_export_batch_size=5)
    one.burst(200, "old")
    assert not one.flush(300)
    backend.hold()
    backend.wait_for_requests(len(backend.requests) + 1)
    backend.reply = None
    one.burst(200, "new")
    assert not one.flush(0)
    backend.release()
    assert one.flush()
    early = [name.split("-")[0] for name in backend.names[:100]]
    assert early.count("new") >= 25 and early.count("old") >= 25


def test_a_stream_of_errors_does_not_starve_the_rest(app, backend):
    one = in_outage(app, backend, workers=1, max_export_batch_size=5)
    one.burst(50, "plain")
    one.burst(200, "error", error=True)
    assert not one.flush(300)
    backend.reply = None
    assert one.flush()
    assert any(name.startswith("plain") for name in backend.names[:150])


@pytest.mark.parametrize("limit", [{"max_memory_bytes": 20_000}, {"max_queue_size": 3}])
def test_blocking_loses_nothing_through_failures(app, backend, limit):
    backend.reply = lambda request: Reply.unavailable() if len(backend.requests) in (2, 3, 20) else None
    one = app(backend.destination(), overflow="block", **limit)
    with ThreadPoolExecutor(3) as pool:
        bursts = list(pool.map(lambda prefix: one.burst(150, prefix, size=500), "abc"))
    assert one.flush()
    assert sorted(backend.names) == sorted(name for names in bursts for name in names)


def test_blocking_loses_nothing_with_another_exporter(app):
    exporter = Recorder()
    one = app(exporter, overflow="block", max_queue_size=2)
    names = one.burst(500)
    assert one.flush()
    assert exporter.names == names


def test_shutdown_frees_a_blocked_producer(app):
    one, exporter = gated(app, overflow="block", max_queue_size=1)
    producer = threading.Thread(target=one.burst, args=(3,))
    producer.start()
    eventually(lambda: one.stats().received == 2)
    one.shutdown(50)
    producer.join(30)
    exporter.gate.set()
    assert one.stats().dropped["already_shutdown"] == 2


def interrupt_while_blocked(produce, *arguments):
    """A signal handler raises once this thread waits for room, and its exception must come out."""
    raised = threading.Event()

    def time_limit(_, frame):
        if frame.f_globals["__name__"] == "batchproc.host.threads" and not raised.is_set():
            raised.set()
            raise TimeoutError("the task's time is up")

    def keep_signalling():
        while not raised.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, time_limit)
    (signaller := threading.Thread(target=keep_signalling)).start()
    try:
        with pytest.raises(TimeoutError, match="the task's time is up"):
            produce(*arguments)
    finally:
        raised.set()
        signaller.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("after", [[], [SpanProcessor()]], ids=["last", "followed"])
@pytest.mark.signals
def test_what_a_signal_handler_raises_reaches_a_blocked_producer(app, after):
    one, exporter = gated(app, overflow="block", max_queue_size=1, after=after)
    one.end("fills the queue")
    interrupt_while_blocked(one.processor.on_end, one.tracer.start_span("blocked"))
    exporter.gate.set()
    assert one.stats().dropped == {"queue_full": 1}


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.signals
def test_an_interrupted_wait_after_the_chain_costs_no_other_record_uncounted(app, flushes):
    class Last(SpanProcessor):
        def on_end(self, span):
            if span.name == "blocked":
                one.end("inner")
                if flushes:
                    interrupt_while_blocked(one.flush)

    other = app(seen := Recorder())
    one, exporter = gated(app, overflow="block", max_queue_size=1, after=[other.processor, Last()])
    one.end("fills the queue")
    if flushes:
        one.end("blocked")
    else:
        interrupt_while_blocked(one.end, "blocked")
    exporter.gate.set()
    assert one.stats().dropped == {"queue_full": 2}
    assert other.flush()
    assert seen.names[-2:] == ["blocked", "inner"]


@pytest.mark.parametrize("spool", ["on", "off"])
@pytest.mark.signals
def test_finalizers_and_signal_handlers_may_end_spans_anywhere(app, backend, spool):
    one = app(backend.destination(), spool=spool, max_export_batch_size=50)
    template = Recorder()
    source = app(template)
    source.end("nested")
    source.flush()
    nested = []

    def reenter(cause, *_):
        one.processor.on_end(template.batches[0][0])
        assert_balanced(one.stats())
        nested.append(cause)

    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            reenter("finalizer")

    previous = signal.signal(signal.SIGVTALRM, reenter)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        for _ in range(3000):
            Cycle()
            one.end()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    eventually(lambda: gc.collect() >= 0 and nested.count("finalizer") == 3000)  # another thread may be at it
    assert one.flush()
    assert len(backend.spans) == 3000 + len(nested) > 6000


def test_an_error_overtakes_a_backlog_of_capped_batches_to_a_healthy_backend(app, backend):
    backend.hold()
    one = app(backend.destination(timeout_millis=60_000), workers=1, max_export_batch_size=1)
    one.burst(100)
    one.end("error", error=True)
    backend.release()
    assert one.flush()
    assert backend.names.index("error") < 10


def test_a_shutdown_delivers_the_older_span_that_a_blocked_producer_is_encoding(app, backend):
    """Outside any provider, `on_end` holds its span and encodes one that it accepted earlier."""
    span = TracerProvider(shutdown_on_exit=False).get_tracer("tests").start_span("x" * 1000)
    span.end()
    backend.hold()
    one, stopping = app(backend.destination(), spool="off", overflow="block", max_memory_bytes=64 << 10), []

    def produce():
        while not stopping:
            one.processor.on_end(span)

    def is_blocked():
        frames = traceback.walk_stack(sys._current_frames()[producer.ident])
        return any(frame.f_code.co_name == "wait_for_room" for frame, _ in frames)

    (producer := threading.Thread(target=produce, daemon=True)).start()
    eventually(lambda: backend.requests and is_blocked())
    stopping.append(threading.Thread(target=one.shutdown))
    stopping[0].start()
    producer.join()
    backend.release()
    stopping[0].join()
    stats = one.stats()
    assert (stats.pending, stats.dropped.keys() - {"already_shutdown"}) == (0, set())
