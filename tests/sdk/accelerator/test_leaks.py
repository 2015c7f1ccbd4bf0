"""The accelerator keeps no reference and no memory, on the fast path or off it."""

import pytest

pytestmark = pytest.mark.native

PROGRAM = """
import contextlib, gc, tracemalloc, weakref
batchproc.install()
logging.disable()
from opentelemetry import trace
from opentelemetry.sdk.metrics import Counter, MeterProvider, export
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling

def spans(tracer, text):
    values = {text: text, "list": [text], "n": 10**20}
    with tracer.start_as_current_span(text, attributes=values) as span:
        span.set_attribute(text, [text]), span.set_attributes(values), span.update_name(text)
        for _ in range(6):
            span.add_event(text, values)
        span.set_status(trace.StatusCode.ERROR, text)
        for _ in range(5):
            counter.add(1.5, {"key": "value"}), histogram.record(1000, {"key": "value"})
        tracer.start_span(text, attributes={"a": text, "odd": None}).end()
        tracer.start_span(text, start_time=10**20).add_event(text, {"a": text, "odd": [1, text]})
        tracer.start_span(text, attributes=values).itself = span
    span.set_attribute("late", text)
    span.cycle = span
    with contextlib.suppress(ValueError), tracer.start_as_current_span(text):
        raise ValueError(text)
    with contextlib.suppress(TypeError):
        tracer.start_span(text, text, name=text)
    tracer.start_as_current_span(text, attributes=values).__enter__()
    tracer.start_as_current_span(text)(lambda: text)()

def one_round(text):
    for tracer in tracers:
        spans(tracer, text)
    reader.get_metrics_data()

reader = export.InMemoryMetricReader({Counter: export.AggregationTemporality.DELTA})
meter = MeterProvider([reader]).get_meter("test")
counter, histogram = meter.create_counter("counter"), meter.create_histogram("histogram")
providers = [TracerProvider(), TracerProvider(sampling.ALWAYS_OFF), TracerProvider()]
providers[2].add_span_processor(SpanProcessor())
tracers = [one.get_tracer("test") for one in providers]
text = "".join(["te", "xt"])
watched = [text, tracers[0].resource, trace.SpanKind.INTERNAL, trace.DEFAULT_TRACE_STATE, trace.SpanContext]

def measure():
    for _ in range(100):
        one_round(text)
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # it keeps names that C looks up
    gc.collect()
    return tracemalloc.get_traced_memory()[0], list(map(sys.getrefcount, watched))

tracemalloc.start()
measure()
before, after = measure(), measure()
print(after[0] - before[0] < 2400, max(new - old for old, new in zip(before[1], after[1])) < 50)
"""


def test_spans_and_measurements_leave_nothing_behind(run):
    assert run(PROGRAM) == ("True True", "")


def test_a_provider_that_is_dropped_is_collected(run):
    program = """
    import gc, weakref
    batchproc.install()
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
    (provider := TracerProvider(shutdown_on_exit=False)).add_span_processor(processor := SpanProcessor())
    with provider.get_tracer("test").start_as_current_span("a") as span:
        references = list(map(weakref.ref, (provider, processor, span)))
    del provider, processor, span
    gc.collect()
    print([reference() for reference in references])
    """
    assert run(program) == ("[None, None, None]", "")
