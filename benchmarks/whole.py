"""Scenarios that time a record from its making to the backend's answer. `Trial` describes the protocol."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter, process_time

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import DEFAULT_OFF
from opentelemetry.trace import NoOpTracer

from benchmarks import programs
from benchmarks.apps import App, attributes_of
from benchmarks.trial import Sample

BURST = 2048
SERIES = 20


def rounds(work, count, flush=lambda: None, delivers=True):
    """Rounds of 0.1 s or more, in which *work* makes *count* records and then they are flushed."""
    work(), flush()
    yield
    while True:
        made, cpu, stop = 0, process_time(), perf_counter() + 0.1
        while perf_counter() < stop:
            work(), flush()
            made += count
        yield Sample(made, process_time() - cpu, exported=delivers)


def span_rounds(program, tracer, flush, threads=1, delivers=True):
    each = attributes_of("typical", BURST)
    shares = [each[index::threads] for index in range(threads)]
    run = partial(map if threads == 1 else ThreadPoolExecutor(threads).map, partial(program, tracer), shares)
    return rounds(lambda: list(run()), BURST, flush, delivers)


class _Reading(SpanProcessor):
    def on_end(self, span):
        self.last = span.attributes.get("http.route")


def spans(sink, contender, program=programs.typical, threads=1, followed=False):
    app = App.connect(sink, contender)
    if followed:
        app.provider.add_span_processor(_Reading())
    yield from span_rounds(program, app.provider.get_tracer("shop"), app.flush, threads)


def unexported(sink, contender, program, kind):
    """*kind* is "no-op", "unsampled", or "another processor", which is then the only one."""
    contender.prepare()
    provider = TracerProvider(sampler=DEFAULT_OFF if kind == "unsampled" else None)
    if kind == "another processor":
        provider.add_span_processor(_Reading())
    tracer = NoOpTracer() if kind == "no-op" else provider.get_tracer("shop")
    yield from span_rounds(program, tracer, lambda: None, delivers=False)


def measurements(sink, contender, kind):
    """Measurements in a sampled span. Each round ends with one collection, which is sent."""
    contender.prepare()
    reader = PeriodicExportingMetricReader(contender.exporter(sink, "metrics"), float("inf"))
    provider = MeterProvider([reader])
    instrument = getattr(provider.get_meter("shop"), f"create_{kind}")("orders")
    measure = instrument.record if kind == "histogram" else instrument.add
    fixed = {"http.request.method": "GET", "url.scheme": "https", "server.port": 443, "error": False}
    each = [(n % 97 * 7.5, fixed | {"http.route": f"/api/{n % SERIES}"}) for n in range(10_000)]

    def work():
        for amount, attributes in each:
            measure(amount, attributes)

    with TracerProvider().get_tracer("shop").start_as_current_span("request"):
        work(), provider.force_flush()
        yield
        while True:
            cpu, before = process_time(), sink.count
            for _ in range(3):
                work()
            provider.force_flush()
            assert sink.count - before == SERIES
            yield Sample(3 * len(each), process_time() - cpu, exported=False)


def log_lines(sink, contender):
    """From `logging`, through the bridge, inside a span."""
    from opentelemetry.instrumentation.logging.handler import LoggingHandler

    from tests.support import logs

    contender.prepare()
    provider = logs.sdk.LoggerProvider()
    provider.add_log_record_processor(logs.stock.BatchLogRecordProcessor(contender.exporter(sink, "logs")))
    logger = logging.Logger("shop.orders")
    logger.addHandler(LoggingHandler(logger_provider=provider))

    def work():
        for n in range(BURST):
            logger.info("order %d was placed", n, extra={"order.id": n})

    with TracerProvider().get_tracer("shop").start_as_current_span("request"):
        yield from rounds(work, BURST, provider.force_flush)


def steady(sink, contender, rate, seconds, ready_made):
    """One span at a time, at a steady *rate*. With no *contender*, only the sleeping between them."""
    app = App.connect(sink, contender) if contender else App("typical")
    tracer, each = app.provider.get_tracer("shop"), [[one] for one in attributes_of("typical", 64)]
    take = partial(programs.typical, tracer)
    if ready_made:
        take, each = app.on_end, [app.end_span(n)._readable_span() for n in range(64)]
    take = take if contender else id

    def run(count):
        start = perf_counter()
        for n in range(count):
            time.sleep(max(0, start + n / rate - perf_counter()))
            take(each[n % len(each)])
        app.flush()
        return count

    run(rate)
    yield
    cpu = process_time()
    yield Sample(run(rate * seconds), process_time() - cpu, exported=bool(contender))
