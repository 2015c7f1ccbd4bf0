"""Measurements under threads and many attribute sets, and a log record's attributes."""

import pytest

from tests.support import logs

pytestmark = pytest.mark.native

START = """
batchproc.install()
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider, export
delta = dict.fromkeys([Counter, Histogram], export.AggregationTemporality.DELTA)
readers = [export.InMemoryMetricReader(), export.InMemoryMetricReader(delta)]
meter = MeterProvider(readers).get_meter("test")
counter, histogram = meter.create_counter("counter"), meter.create_histogram("histogram")
def total(reader):
    data = reader.get_metrics_data()
    scopes = data.resource_metrics[0].scope_metrics if data else []
    metrics = [one for scope in scopes if scope.scope.name == "test" for one in scope.metrics]
    return sum(getattr(point, "count", 0) or point.value for one in metrics for point in one.data.data_points)
"""


def test_no_measurement_is_lost_to_a_collection_on_another_thread(run):
    program = """
    from concurrent.futures import ThreadPoolExecutor
    sys.setswitchinterval(1e-5)
    def measure():
        for number in range(10_000):
            counter.add(1, {"n": number % 3}), histogram.record(number, {"n": number % 3})
    with ThreadPoolExecutor(4) as threads:
        tasks, deltas = [threads.submit(measure) for _ in range(4)], 0
        while not all(task.done() for task in tasks):
            deltas += total(readers[1])
            total(readers[0]), time.sleep(0.002)
    print(total(readers[0]), deltas + total(readers[1]))
    """
    assert run(START, program) == ("80000 80000", "")


def test_the_cache_of_attribute_sets_is_bounded(run):
    program = """
    import tracemalloc
    batchproc.internals.accelerator.instruments.SIGHTINGS_TO_LEARN = 2
    from opentelemetry.sdk.metrics.view import View
    reader = export.InMemoryMetricReader()
    provider = MeterProvider([reader], views=[View(instrument_name="*", attribute_keys=set())])
    counter, peaks = provider.get_meter("test").create_counter("counter"), []
    tracemalloc.start()
    for first in (0, 4096):
        for number in range(first, first + 4096):
            for _ in range(2):
                counter.add(1, {"user": number})
        peaks.append(tracemalloc.get_traced_memory()[1])
    print(total(reader), peaks[1] < 1.2 * peaks[0])
    """
    assert run(START, program) == (f"{2 * 8192} True", "")


def test_the_first_measurement_may_be_made_under_the_sdk_s_lock(run):
    program = """
    with MeterProvider._all_metric_readers_lock:
        counter.add(1)
    print(total(readers[0]))
    """
    assert run(START, program, OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED="true") == ("1", "")


@logs.needs_logs
def test_a_log_record_has_the_attributes_that_it_would_on_stock_code(run):
    program = f"""
    from {logs.sdk.__name__} import LoggerProvider
    from opentelemetry import attributes
    from unittest import mock
    cases = [{{"a": "text", "b": [1, 2]}}, {{"a": "too long"}}, dict.fromkeys("abcd", 1), {{"": None}}]
    class Printing:
        enabled = lambda *_, **__: True
        def on_emit(self, record):
            print(dict(record.log_record.attributes), record.dropped_attributes)
    (provider := LoggerProvider(shutdown_on_exit=False)).add_log_record_processor(Printing())
    for case in cases:
        provider.get_logger("test").emit(attributes=case)
    if hasattr(attributes.BoundedAttributes, "_set_items"):
        with mock.patch.object(attributes.BoundedAttributes, "_setitem_locked"):
            provider.get_logger("test").emit(attributes=cases[0])
    """
    limits = {"OTEL_ATTRIBUTE_COUNT_LIMIT": "3", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "4"}
    assert run("batchproc.install()", program, **limits) == run(program, **limits)
