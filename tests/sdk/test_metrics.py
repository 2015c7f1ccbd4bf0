import math
from dataclasses import make_dataclass

import pytest
from opentelemetry.exporter.otlp.proto.common._internal import metrics_encoder
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    ConsoleMetricExporter,
    MetricExportResult,
    NumberDataPoint,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation

from batchproc import MetricExporter
from batchproc.signals import Signal
from tests.support.app import eventually, flush_with_recovered
from tests.support.backend import Reply

pytestmark = pytest.mark.native


class MetricApp:
    def __init__(self, exporter):
        self.exporter = exporter
        self.reader = PeriodicExportingMetricReader(exporter, export_interval_millis=3_600_000)
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.meter = self.provider.get_meter("tests")
        self.counter = self.meter.create_counter("orders")
        self.stats = exporter.stats

    def collect(self, times=1, streams=1):
        for _ in range(times):
            for stream in range(streams):
                self.counter.add(1, {"stream": stream})
            self.reader.collect()

    def shutdown(self, timeout_millis=30_000):
        self.reader.shutdown(timeout_millis)


@pytest.fixture
def make(closing):
    return lambda *args, **options: closing(MetricApp(MetricExporter(*args, **options)))


def points(backend):
    return [point for metric in backend.metrics for point in metric.sum.data_points]


def values(backend, stream=0):
    return [point.as_int for point in points(backend) if point.attributes[0].value.int_value == stream]


def test_a_collection_leaves_at_once_as_the_stock_exporter_would_send_it(each_backend, make, monkeypatch):
    monkeypatch.setenv("BATCHPROC_SCHEDULE_DELAY_MILLIS", "3600000")
    app, stock = make(each_backend.exporter(Signal.METRICS)), each_backend.exporter(Signal.METRICS)
    export = app.exporter.export
    monkeypatch.setattr(app.exporter, "export", lambda data, **_: (stock.export(data), export(data)))
    app.meter.create_histogram("latency").record(0.5)
    app.collect()
    each_backend.wait_for(4)
    first, second = each_backend.requests
    assert first.message == second.message
    assert app.stats().path == "native"
    monkeypatch.setattr(app.exporter, "export", export)
    stock.shutdown()


def test_export_returns_while_the_backend_hangs_and_a_flush_delivers(backend, make):
    backend.hold()
    app = make(backend.destination())
    app.collect(3)
    assert not app.exporter.force_flush(50)
    backend.release()
    app.provider.force_flush()
    assert values(backend) == [1, 2, 3, 3]


def test_shutdown_delivers_the_last_collection_and_refuses_more(backend, closing):
    app = MetricApp(closing(MetricExporter(backend.destination())))
    app.counter.add(7, {"stream": 0})
    data = app.reader._collect(app.reader)
    app.provider.shutdown()
    assert values(backend) == [7]
    assert app.exporter.export(data) is MetricExportResult.FAILURE
    assert app.stats().dropped == {"already_shutdown": 1}


def test_a_refused_collection_makes_the_flush_false(backend, make):
    backend.reply = lambda _: Reply.unauthorized()
    app = make(backend.destination())
    app.collect()
    assert not app.exporter.force_flush()
    assert (app.stats().exported, app.stats().pending, app.stats().dead_lettered) == (0, 1, 0)


def test_the_variables_set_destination_temporality_and_aggregation(backend, make, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", "base2_exponential_bucket_histogram"
    )
    app = make()
    app.meter.create_histogram("latency").record(0.5)
    app.collect(2)
    assert app.exporter.force_flush()
    assert values(backend) == [1, 1]
    assert {m.WhichOneof("data") for m in backend.metrics if m.name == "latency"} == {"exponential_histogram"}


def test_the_given_exporters_preferences_hold_beneath_the_arguments(backend, make):
    stock = backend.exporter(Signal.METRICS, preferred_temporality={Counter: AggregationTemporality.DELTA})
    app = make(stock, preferred_aggregation={Histogram: ExponentialBucketHistogramAggregation()})
    app.meter.create_histogram("latency").record(0.5)
    app.collect(2)
    assert app.exporter.force_flush()
    assert values(backend) == [1, 1]
    assert {m.WhichOneof("data") for m in backend.metrics if m.name == "latency"} == {"exponential_histogram"}


def test_a_bad_point_costs_only_itself(backend, make, caplog):
    app = make(backend.destination())
    app.counter.add(2**70, {"stream": 99})
    app.meter.create_counter("garbled", description="\ud83e").add(1, {"stream": 5})
    app.meter.create_gauge("level").set(math.pi)
    app.collect(streams=5)
    assert not app.exporter.force_flush()
    assert sorted(point.attributes[0].value.int_value for point in points(backend)) == [0, 1, 2, 3, 4, 5]
    assert set(backend.names) == {"orders", "garbled", "level"}
    assert (app.stats().exported, app.stats().dropped) == (7, {"unencodable": 1})
    eventually(lambda: "in the metric orders" in caplog.text)


def test_a_point_larger_than_the_memory_budget_costs_only_itself(backend, make):
    app = make(backend.destination(), max_memory_bytes=100_000)
    app.counter.add(1, {"stream": "x" * 200_000})
    app.collect(streams=2)
    assert not app.exporter.force_flush()
    assert (app.stats().exported, app.stats().dropped) == (2, {"too_large": 1})


def test_an_sdk_whose_points_have_a_new_field_keeps_its_own_encoder(backend, make, monkeypatch):
    def encode_with_flags(metric, message, original=metrics_encoder._encode_metric):
        original(metric, message)
        for point in message.sum.data_points:
            point.flags = 1

    flagged = make_dataclass("Flagged", [("flags", int, 1)], bases=(NumberDataPoint,), frozen=True)
    monkeypatch.setattr("opentelemetry.sdk.metrics._internal.point.NumberDataPoint", flagged)
    monkeypatch.setattr(metrics_encoder, "_encode_metric", encode_with_flags)
    app = make(backend.destination())
    app.collect()
    assert app.exporter.force_flush()
    assert [point.flags for point in points(backend)] == [1]
    app.counter.add(2**70, {"stream": 99})
    app.collect()
    assert not app.exporter.force_flush()
    assert (values(backend), app.stats().dropped) == ([1, 2], {"unencodable": 1})


def test_each_stream_stays_in_order_across_retries_and_splits(each_backend, make):
    each_backend.max_bytes = 1500
    failures = iter([None, Reply.unavailable(0.01), None, None, Reply.unavailable(0.01)])
    each_backend.reply = lambda _: next(failures, None)
    app = make(each_backend.destination(), workers=4)
    app.collect(10, streams=60)
    assert app.exporter.force_flush()
    assert app.stats().retried > 0
    assert {tuple(values(each_backend, stream)) for stream in range(60)} == {tuple(range(1, 11))}


def test_what_the_spool_kept_goes_before_anything_new(backend, closing, make):
    backend.stop()
    first = MetricApp(closing(MetricExporter(backend.destination(), max_export_batch_size=2)))
    first.collect(6, streams=3)
    first.exporter.shutdown(timeout=0)
    eventually(lambda: first.stats().handed_over == first.stats().received >= 18)  # SDK 1.41 adds its own
    first.shutdown()
    backend.start()
    second = make(backend.destination())
    second.counter.add(100, {"stream": 0})
    second.collect(2)
    flush_with_recovered(second.exporter.force_flush)
    assert values(backend) == [1, 2, 3, 4, 5, 6, 101, 102]


def test_any_other_exporter_gets_each_collection_through_its_own_export(make):
    seen = []
    app = make(ConsoleMetricExporter(formatter=lambda data: seen.append(data) or ""))
    app.collect(3)
    assert app.exporter.force_flush()
    metrics = [data.resource_metrics[0].scope_metrics[0].metrics[0] for data in seen]
    assert [metric.data.data_points[0].value for metric in metrics] == [1, 2, 3]
    assert app.stats().path == "exporter"
