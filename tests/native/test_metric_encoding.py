"""The native metric encoder: the stock one is its oracle, and a fault costs only the points beneath it."""

import gc
import math
import subprocess
import sys
import threading
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.metrics import Observation
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics._internal import point
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from batchproc import _native
from batchproc.internals import layout
from batchproc.otlp.requests import validate
from batchproc.signals import Signal
from tests.support import strategies
from tests.support.strategies import SDK, examples

pytestmark = pytest.mark.native

codec = layout.codec(Signal.METRICS)

NUMBER = point.NumberDataPoint({"key": "value"}, 1, 2, 3)
HISTOGRAM = point.HistogramDataPoint({}, 1, 2, 3, 4.5, (1, 2), (2.5,), 0.5, 3)
BUCKETS = point.Buckets(-1, [1, 2])
EXPONENTIAL = point.ExponentialHistogramDataPoint({}, 1, 2, 6, 4.5, 3, 0, BUCKETS, BUCKETS, 0, 0.5, 3)


def metric_of(*points, name="metric"):
    kind = {type(HISTOGRAM): point.Histogram, type(EXPONENTIAL): point.ExponentialHistogram}.get(
        type(points[0])
    )
    return point.Metric(name, "", "", kind(points, 1) if kind else point.Sum(points, 1, True))


def scope_of(*metrics, name="scope"):
    return point.ScopeMetrics(InstrumentationScope(name), metrics, "")


def resource_of(*scopes, name="service"):
    return point.ResourceMetrics(Resource({"service.name": name}), scopes, "")


def collection_of(*metrics):
    return point.MetricsData([resource_of(scope_of(*metrics))])


def encoded(data, limit=1 << 20):
    """The parsed request, the counts of unencodable and too large points, and the metric that is blamed."""
    request, points, *losses = codec.collection(data, limit)
    assert _native.survey(Signal.METRICS, request) == (0, points, 0)
    return ExportMetricsServiceRequest.FromString(request), *losses


def assert_as_stock(data):
    assert encoded(data) == (encode_metrics(data), 0, 0, None)


class Unreadable:
    def __init__(self, error=ValueError):
        self.error = error

    def __getattr__(self, name):
        raise self.error


class Endless(list):
    def __iter__(self):
        return iter(int, 1)


def test_this_sdk_is_recognised():
    assert layout.recognised(Signal.METRICS)


@pytest.mark.parametrize("kind", strategies.metric_data)
@examples(60)
@given(st.data())
def test_a_metric_decodes_as_the_stock_one_does(kind, data):
    assert_as_stock(collection_of(data.draw(strategies.metrics(strategies.metric_data[kind]))))


@examples(25)
@given(strategies.collections)
def test_resources_and_scopes_decode_as_the_stock_ones_do(data):
    assert_as_stock(data)


@pytest.mark.parametrize("temporality", [AggregationTemporality.DELTA, AggregationTemporality.CUMULATIVE])
def test_a_providers_collections_decode_as_the_stock_ones_do(temporality):
    reader = InMemoryMetricReader(dict.fromkeys([sdk.Counter, sdk.Histogram], temporality))
    views = [View(instrument_name="spread", aggregation=ExponentialBucketHistogramAggregation())]
    views.append(View(instrument_name="orders", attribute_keys={"kept"}))
    provider = sdk.MeterProvider([reader], Resource({"a": 1}, "url"), shutdown_on_exit=False, views=views)
    meter = provider.get_meter("shop", "1", *(("url", {"b": 2}) if SDK >= (1, 33) else ()))
    meter.create_observable_gauge("level", [lambda _: [Observation(0.5, {"tank": 1})]])
    takers = [meter.create_counter("orders", "1", "Placed").add, meter.create_up_down_counter("open").add]
    takers += [meter.create_histogram(name).record for name in ("latency", "spread")]
    takers.append(meter.create_gauge("last").set)
    for amounts in [(0, 3, 0.25), (2**40,), (1e-9, 7)]:
        with TracerProvider(shutdown_on_exit=False).get_tracer("shop").start_as_current_span("request"):
            for take in takers:
                for amount in amounts:
                    take(amount, {"kept": type(amount).__name__, "filtered": ("a", "b")})
        data = reader.get_metrics_data()
        assert_as_stock(data)
        found = {
            metric.name: metric
            for scope in data.resource_metrics[0].scope_metrics
            for metric in scope.metrics
        }
        assert found.keys() >= {"level", "orders", "open", "latency", "spread", "last"}
        assert any(each.exemplars for each in found["orders"].data.data_points)


@pytest.mark.parametrize("value", [math.nan, math.inf, -0.0, 0, Decimal("1.5"), Fraction(1, 4)], ids=repr)
def test_any_number_is_sent_bit_for_bit_as_the_stock_encoder_sends_it(value):
    data = collection_of(metric_of(replace(NUMBER, value=value)), metric_of(replace(HISTOGRAM, sum=value)))
    assert encoded(data)[0].SerializeToString() == encode_metrics(data).SerializeToString()


def test_a_proxy_for_a_metrics_data_is_read_like_the_data():
    proxy = mock.Mock(point.Gauge, data_points=[NUMBER])
    assert_as_stock(collection_of(point.Metric("metric", "", "", proxy)))


def test_text_and_attributes_are_repaired_as_a_spans_are():
    def collection(text, number):
        exemplars = [sdk.Exemplar({text: number}, 1, 2)]
        data = point.Gauge([replace(NUMBER, attributes={text: number}, exemplars=exemplars)])
        return collection_of(point.Metric(text, text, text, data))

    assert encoded(collection("\ud83e", 2**64)) == (
        encode_metrics(collection("\ufffd", str(2**64))),
        0,
        0,
        None,
    )


def test_the_deepest_attributes_leave_a_request_that_any_parser_takes():
    value = "leaf"
    for _ in range(60):
        value = {"key": value}
    deep = replace(NUMBER, attributes=value, exemplars=[sdk.Exemplar(value, 1, 2)])
    request = encoded(collection_of(metric_of(deep)))[0]
    assert validate(Signal.METRICS, request.SerializeToString()) == (0, 1, 0)
    assert str(request).count("<too deep>") == 2


def test_equal_resources_and_scopes_are_all_sent():
    scope = scope_of(metric_of(NUMBER))
    assert codec.collection(point.MetricsData([resource_of(scope, scope)] * 2), 1000)[1] == 4


def test_what_has_no_points_is_left_out():
    empty = point.Metric("empty", "", "", point.Gauge([]))
    data = point.MetricsData([resource_of(), resource_of(scope_of(), scope_of(empty, metric_of(NUMBER)))])
    assert encoded(data) == encoded(collection_of(metric_of(NUMBER)))


@pytest.mark.parametrize(
    ("good", "fault"),
    [
        (NUMBER, {"value": 2**63}),
        (NUMBER, {"value": None}),
        (NUMBER, {"value": "1"}),
        (NUMBER, {"time_unix_nano": -1}),
        (NUMBER, {"attributes": ["key"]}),
        (NUMBER, {"exemplars": [None]}),
        (NUMBER, {"exemplars": [Unreadable(MemoryError)]}),
        (NUMBER, {"exemplars": [sdk.Exemplar({}, 1, 2, 2**64, 1)]}),
        (HISTOGRAM, {"count": -1}),
        (HISTOGRAM, {"sum": 10**400}),
        (HISTOGRAM, {"bucket_counts": [1, 2**64]}),
        (HISTOGRAM, {"explicit_bounds": [1, "2"]}),
        (HISTOGRAM, {"explicit_bounds": 1}),
        (EXPONENTIAL, {"scale": 2**31}),
        (EXPONENTIAL, {"positive": None}),
        (EXPONENTIAL, {"negative": point.Buckets(-(2**31) - 1, [1])}),
        (EXPONENTIAL, {"negative": point.Buckets(0, [-1])}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_point_costs_only_itself(good, fault):
    bad, after = replace(good, **fault), metric_of(good, name="after")
    data = collection_of(metric_of(bad, name="alone"), metric_of(good, bad, good), after)
    assert encoded(data) == (encode_metrics(collection_of(metric_of(good, good), after)), 2, 0, "metric")


THREE = metric_of(NUMBER, NUMBER, NUMBER, name="three")
LOOK_ALIKE = SimpleNamespace(**vars(THREE.data))


@pytest.mark.parametrize(
    ("bad", "lost", "blamed"),
    [
        (resource_of(scope_of(replace(THREE, data=LOOK_ALIKE))), 3, "three"),
        (resource_of(scope_of(SimpleNamespace(data=THREE.data))), 3, None),
        (resource_of(scope_of(replace(THREE, data=point.Gauge(1)))), 1, "three"),
        (resource_of(scope_of(Unreadable())), 1, None),
        (resource_of(replace(scope_of(THREE, THREE), scope=Unreadable())), 6, "three"),
        (replace(resource_of(scope_of(THREE, metric_of(None))), resource=Unreadable()), 4, "metric"),
        (resource_of(Unreadable()), 1, None),
        (Unreadable(), 1, None),
    ],
    ids=["kind", "name", "points", "metric", "scope", "resource", "scope-metrics", "resource-metrics"],
)
def test_a_fault_higher_up_costs_the_points_beneath_it(bad, lost, blamed):
    first, last = (resource_of(scope_of(metric_of(NUMBER, name="good")), name=name) for name in "ab")
    expected = encode_metrics(point.MetricsData([first, last]))
    assert encoded(point.MetricsData([first, bad, last])) == (expected, lost, 0, blamed)


def test_the_limit_is_on_each_point_and_stops_an_endless_one():
    large = [replace(NUMBER, attributes={"key": "x" * 9000})] * 20
    data = collection_of(metric_of(*large, replace(NUMBER, attributes={"key": Endless()}), *large))
    assert encoded(data, 10_000) == (encode_metrics(collection_of(metric_of(*large, *large))), 0, 1, None)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize(
    "place",
    [
        lambda bad: collection_of(metric_of(NUMBER, bad, NUMBER)),
        lambda bad: collection_of(bad, THREE),
        lambda bad: point.MetricsData([replace(resource_of(scope_of(THREE)), resource=bad)]),
    ],
    ids=["point", "metric", "resource"],
)
def test_an_interrupt_or_exit_propagates(place, error):
    with pytest.raises(error):
        encoded(place(Unreadable(error)))


def test_other_threads_may_change_a_collection_while_it_is_encoded():
    points, counts, attributes, done = [], [], {}, threading.Event()
    data = collection_of(point.Metric("metric", "", "", point.Histogram(points, 1)))

    def churn():
        while not done.is_set():
            for number in range(1000, 1020):
                counts.append(number)
                attributes[str(number)] = str(number)
                points.append(replace(HISTOGRAM, attributes=attributes, bucket_counts=counts))
            for container in (points, counts, attributes):
                container.clear()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(1000):
            request, *losses = encoded(data)
            assert losses == [0, 0, None]
            for resource in request.resource_metrics:
                for each in resource.scope_metrics[0].metrics[0].histogram.data_points:
                    assert list(each.bucket_counts) == list(range(1000, 1000 + len(each.bucket_counts)))
                    assert all(item.key == item.value.string_value for item in each.attributes)
    finally:
        done.set()
        thread.join()


def test_a_finalizer_may_change_a_list_while_it_is_copied():
    """Before Python 3.12, any allocation can start the collector."""
    numbers, kept, thread = [], [], threading.get_ident()
    data = collection_of(metric_of(replace(HISTOGRAM, attributes={"key": numbers}, bucket_counts=numbers)))

    def replace_the_storage(*_):
        if threading.get_ident() == thread:
            numbers.clear()
            kept.append([None] * 40)
            numbers.extend(range(1000, 1040))

    replace_the_storage()
    expected, thresholds = codec.collection(data, 10_000), gc.get_threshold()
    gc.callbacks.append(replace_the_storage)
    gc.set_threshold(1)
    try:
        results = [(codec.collection(data, 10_000), *([] for _ in range(n % 3))) for n in range(30)]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(replace_the_storage)
    assert {result for result, *_ in results} == {expected}


@pytest.mark.parametrize(
    "change",
    [
        "point.Summary = make_dataclass('Summary', ['data_points'])",
        "point.Metric = make_dataclass('Metric', ['metadata'], bases=(point.Metric,), frozen=True)",
    ],
    ids=["kind", "field"],
)
def test_an_sdk_that_may_collect_more_than_we_send_is_not_recognised(change):
    script = f"""
from dataclasses import make_dataclass
from opentelemetry.sdk.metrics._internal import point
{change}
from batchproc.signals import Signal
from batchproc.internals import layout
print(layout.recognised(Signal.METRICS))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False"]
