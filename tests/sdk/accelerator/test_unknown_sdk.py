"""Against altered copies of the SDK: the probes turn off whatever would differ, and nothing else."""

import pytest

pytestmark = pytest.mark.native

PROGRAM = """
import random
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.trace.export import BatchSpanProcessor
traced(BatchSpanProcessor(stock_exporter()))
meter = MeterProvider([reader := export.InMemoryMetricReader()]).get_meter("test")
histogram = meter.create_histogram("size")
random.seed(1)
with provider.get_tracer("test").start_as_current_span("a", attributes={"n": 1, "m": 2}) as span:
    span.set_attribute("n", 3)
    for _ in range(20):
        histogram.record(5)
point = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics[0].data.data_points[0]
print(span, span.attributes, getattr(span, "_colour", None), point.sum, point.bucket_counts)
"""
TRACE, METRICS = "sdk/trace/__init__.py", "sdk/metrics/_internal/aggregation.py"
EDITS = {
    "a new version": (None, "sdk/version/__init__.py", r'__version__ = ".*"', '__version__ = "2.0"'),
    "an unused field": (None, TRACE, r"( +)self._span_limits = span_limits\n", r"\g<0>\1self._new = 1\n"),
    "a field set at the start": (
        "spans",
        TRACE,
        r"( +)span.start\(start_time.*\n",
        r"\g<0>\1span._colour = 'red'\n",
    ),
    "a new call of processors": (
        "spans",
        TRACE,
        r"( +)self._span_processor.on_end\(.*\n",
        r"\g<0>\1getattr(self._span_processor, 'after_end', int)()\n",
    ),
    "other ids": ("spans", "sdk/trace/id_generator.py", r"getrandbits\(64\)", "getrandbits(63)"),
    "keys that keep their place": ("spans", "attributes/__init__.py", r"del self._dict\[key\]", "pass"),
    "buckets that include their lower bound": ("measurements", METRICS, r"bisect_left", "bisect_right"),
    "a renamed total": ("measurements", METRICS, r"\._sum\b", "._total"),
}


@pytest.mark.parametrize("change", EDITS)
def test_results_stay_those_of_stock_code(run, altered, change):
    turned_off, *edit = EDITS[change]
    variables = altered([edit])
    out, errors = run("batchproc.install()", PROGRAM, "print(batchproc.stats()[0].accelerated)", **variables)
    assert out == run(PROGRAM, f"print({int(turned_off != 'spans')})", **variables)[0]
    warned = [line.split()[1] for line in errors.splitlines() if "are not accelerated" in line]
    assert warned == [turned_off] * bool(turned_off)
