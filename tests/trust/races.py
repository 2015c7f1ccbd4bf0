"""Races producers, flushes and shutdowns for ThreadSanitizer to watch. Run it with `make test-tsan`."""

import _thread
import ctypes
import itertools
import logging
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextvars import copy_context

PRODUCERS, RECORDS = 4, 1500

runtime = ctypes.PyDLL(None)
acquired, releasing = runtime.__tsan_acquire, runtime.__tsan_release


class VisibleLock(_thread.RLock):
    def acquire(self, *args, **options):
        if locked := super().acquire(*args, **options):
            acquired(ctypes.py_object(self))
        return locked

    def release(self, *_):
        releasing(ctypes.py_object(self))
        super().release()

    __enter__, __exit__ = acquire, release


_thread.RLock = VisibleLock  # before batchproc imports it

from opentelemetry.sdk.metrics import Histogram, MeterProvider  # noqa: E402
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader  # noqa: E402
from opentelemetry.sdk.trace import SpanProcessor, SynchronousMultiSpanProcessor, TracerProvider  # noqa: E402
from opentelemetry.trace import StatusCode  # noqa: E402

import batchproc  # noqa: E402
from batchproc import _native  # noqa: E402
from batchproc.signals import Signal  # noqa: E402
from tests.support.app import App, Recorder  # noqa: E402
from tests.support.backend import Backend, Reply  # noqa: E402
from tests.support.logs import LogApp  # noqa: E402


class Counter(Backend):
    """It refuses every seventh request, so that batches are retried and written to files."""

    def __init__(self):
        super().__init__()
        self.counts, self._numbers = [], itertools.count(1)

    def _handle(self, path, headers, body, peer):
        if next(self._numbers) % 7 == 0:
            return Reply.unavailable()
        self.counts.append(sum(_native.survey(Signal.LOGS if "logs" in path else Signal.TRACES, body)))
        return Reply()


def ended_spans():
    """Of several scopes and sizes, and some errors. Replaying them keeps the threads in our code."""
    provider, spans = TracerProvider(shutdown_on_exit=False), []
    for number in range(50):
        span = provider.get_tracer(f"scope{number % 5}").start_span(
            "span", attributes={"a": "é" * 40 * number}
        )
        if number % 10 == 0:
            span.set_status(StatusCode.ERROR)
        span.end()
        spans.append(span._readable_span())
    return spans


def race(app, make, records):
    """Two shutdowns begin while the producers still have a quarter of their records to make."""
    start, late = threading.Barrier(PRODUCERS + 1), threading.Event()

    def produce():
        start.wait()
        for number in range(records):
            make(number)
            if number % 25 == 0:
                time.sleep(0.001)
            if number == records * 3 // 4:
                late.set()

    def flush():
        start.wait()
        while not late.wait(0.01):
            app.flush(5)
            assert app.stats().pending >= 0

    def stop():
        late.wait(120)
        app.shutdown()

    with ThreadPoolExecutor(PRODUCERS + 3) as threads:
        for task in [threads.submit(job) for job in (*[produce] * PRODUCERS, flush, stop, stop)]:
            task.result()
    stats = app.stats()
    assert (stats.received, stats.pending) == (PRODUCERS * records, 0), stats
    assert stats.exported, stats
    return stats


def replaying(app, spans=ended_spans()):  # noqa: B008
    return app, lambda number: app.processor.on_end(spans[number % len(spans)]), RECORDS


def tracing(app):
    return app, lambda number: app.end(size=number, error=number % 10 == 0), RECORDS // 5


def handing_over(to, spool):
    """A processor gives each span to a pool, whose threads reach ours just as the chain is ending."""
    app, pool, handed = App(to, spool=spool), ThreadPoolExecutor(2), threading.local()

    class Handover(SpanProcessor):
        def on_end(self, span):
            handed.calls = [pool.submit(copy_context().run, app.processor.on_end, span) for _ in range(2)]
            wait(handed.calls, return_when=FIRST_COMPLETED)

    chain = SynchronousMultiSpanProcessor()
    chain.add_span_processor(Handover())
    tracer = TracerProvider(shutdown_on_exit=False, active_span_processor=chain).get_tracer("tests")
    app.processor._chains.wrap(chain)

    def make(number):
        if number % 2:  # each span comes twice
            tracer.start_span("span").end()
            for call in handed.calls:
                call.result()

    return app, make, RECORDS // 5


def emitting(app):
    return app, lambda number: app.emit("x" * number, ("DEBUG", "INFO", "ERROR")[number % 3]), RECORDS // 5


def accelerated(to, spool):
    """Threads share each span. Some change it, some end it, and some take it off the fast path."""
    batchproc.install(accelerate=True)
    app, reader = App(to, spool=spool), InMemoryMetricReader({Histogram: AggregationTemporality.DELTA})
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("races")
    counter, histogram, latest = meter.create_counter("count"), meter.create_histogram("size"), {}

    def make(number):
        with app.tracer.start_as_current_span("span", attributes={"n": number}) as span:
            others = latest.get(number % 3, span)
            latest[number % 3] = span
            if others.is_recording():
                others.set_attributes({"n": [number], "by": "another"}), others.add_event("event", {"n": 1})
                others.set_status(StatusCode.OK), others.update_name("renamed"), others.get_span_context()
            if number % 7 == 0:
                assert "n" in others.attributes
            counter.add(1, {"n": number % 3}), histogram.record(number, {"n": number % 3})
        if number % 100 == 0:
            reader.get_metrics_data()
            app.provider._active_span_processor.unrelated = number  # each snapshot must then look again

    return app, make, RECORDS // 3


def staying_open(to, spool):
    """Threads end and drop each other's spans, against heartbeats."""
    app, latest = App(to, spool=spool), {}

    def make(number):
        span = app.tracer.start_span("span", attributes={"a": "x" * number})
        app.tracer.start_span("never ended")
        if (other := latest.pop(number % 5, None)) is not None:
            other.set_attribute("by", "another")
        latest[number % 5] = span
        if number % 20 == 0:
            for resolver in app.processor._own_resolvers().values():
                resolver.tracker._beat()
        span.end()

    return app, make, RECORDS // 5


SMALL = {"max_memory_bytes": 256 << 10}
SCENARIOS = {
    "mapped segments": lambda to, spool: replaying(App(to, spool=spool)),
    "heap segments": lambda to, spool: replaying(App(to, spool="off")),
    "spilling to files": lambda to, spool: replaying(App(to, spool=spool, **SMALL)),
    "shedding": lambda to, spool: replaying(App(to, spool="off", **SMALL)),
    "blocking": lambda to, spool: replaying(App(to, spool="off", overflow="block", **SMALL)),
    "another exporter": lambda to, spool: replaying(App(Recorder(), max_queue_size=512)),
    "a later processor": lambda to, spool: tracing(App(to, spool=spool, after=[SpanProcessor()])),
    "deferred commits shared by threads": handing_over,
    "logs": lambda to, spool: emitting(LogApp(to, spool=spool)),
    "open spans": staying_open,
    "the accelerator": accelerated,
}


def main(rounds="1"):
    logging.disable()
    for name, scenario in list(SCENARIOS.items()) * int(rounds):
        with Counter() as backend, tempfile.TemporaryDirectory() as spool:
            stats = race(*scenario(backend.destination(compression="none"), spool))
        batchproc.install(accelerate=False)
        assert bool(stats.accelerated) == (scenario is accelerated)
        assert stats.path == "exporter" or sum(backend.counts) == stats.exported, stats
        assert not sys._is_gil_enabled()
        print(f"{name}: {stats.exported} exported, and dropped {stats.dropped}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
