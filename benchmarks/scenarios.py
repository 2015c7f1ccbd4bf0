"""What is measured, as it runs inside the measured process. `Trial` describes the protocol."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, process_time, thread_time

from benchmarks.apps import App, CountingExporter, encoded_size
from benchmarks.trial import MemoryWatch, Sample

MIB = 1 << 20


def _replay(on_end, spans):
    """Return the calling thread's CPU time."""
    start = thread_time()
    for span in spans:
        on_end(span)
    return thread_time() - start


def bursts(take, records, flush, threads=1, weight=1):
    """Rounds of 0.1 s or more. *threads* pass a burst of *records* to *take*, then it is flushed.

    Each record counts *weight* times at the sink. The figure "caller" leaves out the other threads' work.
    """
    shares = [records[index::threads] for index in range(threads)]
    each = map if threads == 1 else ThreadPoolExecutor(threads).map
    yield
    while True:
        sent, caller, cpu, stop = 0, 0, process_time(), perf_counter() + 0.1
        while perf_counter() < stop:
            caller += sum(each(_replay, [take] * threads, shares))
            flush()
            sent += len(records) * weight
        yield Sample(sent, process_time() - cpu, {"caller": caller / sent * 1e6})


def replay(sink, contender, shape, direct=False, threads=1):
    """Ready-made spans from `on_end` to the backend's answer, with a flush after each burst."""
    app = App.connect(sink, contender, shape)
    yield from bursts(app.processor.on_end if direct else app.on_end, app.ready_made(), app.flush, threads)


def another_exporter(sink, contender, shape, threads):
    app = App(shape, contender.processor(CountingExporter(sink)))
    yield from bursts(app.processor.on_end, app.ready_made(), app.flush, threads)


def flush(sink, contender, count):
    """The time from ending *count* spans to the return of `force_flush`."""
    app = App.connect(sink, contender)
    spans = app.ready_made()[: 50 * count]
    yield
    while True:
        waits, cpu = [], process_time()
        for first in range(0, len(spans), count):
            start = perf_counter()
            for span in spans[first : first + count]:
                app.on_end(span)
            app.flush()
            waits.append(perf_counter() - start)
        yield Sample(len(spans), process_time() - cpu, {"wait": statistics.median(waits) * 1e6})


def _timed_burst(app, iterations):
    """Make, end and flush a burst. Return its CPU time, and add each span's wall time to *iterations*."""
    cpu, last = process_time(), perf_counter()
    for n in range(app.shape.burst):
        app.end_span(n)
        now = perf_counter()
        iterations.append(now - last)
        last = now
    app.flush()
    return process_time() - cpu


def in_app(sink, contender, pairs=5):
    """What the processor adds to a loop that makes spans. Bursts with and without it alternate."""
    app, idle = App.connect(sink, contender), App("typical")
    _timed_burst(app, [])
    _timed_burst(idle, [])
    yield
    while True:
        iterations = []
        added = [_timed_burst(app, iterations) - _timed_burst(idle, []) for _ in range(pairs)]
        tail = statistics.quantiles(iterations, n=1000)[-1]
        yield Sample(len(iterations), statistics.median(added) * pairs, {"p99.9": tail * 1e6})


def tight_loop(sink, contender, shape, count):
    """End spans as fast as the SDK can, then shut down."""
    app = App.connect(sink, contender, shape)
    yield
    cpu = process_time()
    for n in range(count):
        app.end_span(n)
    app.provider.shutdown()
    yield Sample(count, process_time() - cpu)


def saturate(sink, contender, window, seconds):
    """The rate of delivery while *window* spans, no more than the processor can hold, are kept waiting."""
    app = App.connect(sink, contender)
    spans = app.ready_made()[:256]
    yield
    while True:
        sent, base, cpu, start = 0, sink.count, process_time(), perf_counter()
        while perf_counter() < start + seconds:
            sink.wait_for(base + sent + len(spans) - window)
            _replay(app.on_end, spans)
            sent += len(spans)
        app.flush()
        yield Sample(sent, process_time() - cpu, {"rate": sent / (perf_counter() - start)})


def paced(sink, contender, rate, seconds):
    """Offer spans at a steady *rate*, whatever becomes of them. The lag is how long the last one waits."""
    app = App.connect(sink, contender)
    spans = app.ready_made()[:128]
    yield
    sent, cpu, start = 0, process_time(), perf_counter()
    while sent < rate * seconds:
        time.sleep(max(0, start + sent / rate - perf_counter()))
        _replay(app.on_end, spans)
        sent += len(spans)
    app.provider.shutdown()
    yield Sample(sent, process_time() - cpu, {"lag": perf_counter() - start - seconds})


def _offer(app, spans, size, pause=0):
    """End *size* bytes of spans, with a *pause* after each burst, and return their number."""
    count = size // (encoded_size(spans) * len(spans))
    for _ in range(count):
        _replay(app.on_end, spans)
        time.sleep(pause)
    return count * len(spans)


def outage(sink, contender, size):
    """Peak memory while *size* bytes of spans meet a backend that is down, and while it recovers."""
    app = App.connect(sink, contender)
    spans = app.ready_made()
    yield
    memory, cpu, base = MemoryWatch(), process_time(), sink.count
    with sink.outage():
        _offer(app, spans, size)
        app.provider.force_flush(1000)
    kept = app.processor.stats().pending
    sink.wait_for(base + kept)
    yield Sample(kept, process_time() - cpu, {"memory": memory.peak_mib})


def leave_backlog(sink, contender, size, count):
    """Spool *size* bytes of spans in an outage and stop, as set-up. Their number goes into *count*."""
    app = App.connect(sink, contender)
    spans = app.ready_made()
    with sink.outage():
        count.value = _offer(app, spans, size, pause=0.01)
        app.provider.shutdown()
    if (stats := app.processor.stats()).handed_over != count.value:
        raise RuntimeError(f"the spool did not take all {count.value:,} spans: {stats}")
    yield


def leave_unsent(sink, contender, count):
    """End too few spans to fill a batch, as set-up, and wait to be killed."""
    app = App.connect(sink, contender)
    for n in range(count):
        app.end_span(n)
    yield


def die_in_a_request(sink, contender):
    """End one span inside two open ones, as set-up, and wait to be killed."""
    tracer = App.connect(sink, contender).provider.get_tracer("shop")
    with tracer.start_as_current_span("GET /report"):
        tracer.start_span("authenticate").end()
        with tracer.start_as_current_span("render"):
            yield


def recover(sink, contender, backlog):
    """End one span, and wait for it and for the *backlog* of spans that another process left."""
    app = App.connect(sink, contender)
    yield
    memory, cpu, start, base = MemoryWatch(), process_time(), perf_counter(), sink.count
    app.end_span(0)
    app.provider.force_flush()
    sink.wait_for(base + backlog + 1)
    figures = {"seconds": perf_counter() - start, "memory": memory.peak_mib}
    yield Sample(backlog + 1, process_time() - cpu, figures)
