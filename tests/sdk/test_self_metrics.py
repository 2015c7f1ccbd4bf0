import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from batchproc.pipeline import metrics
from batchproc.signals import Signal
from tests.support.app import Recorder, eventually
from tests.support.backend import Reply
from tests.support.logs import LogApp, needs_logs

ROOT = Path(__file__).parents[2]
SWITCH = "OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED"


class Meters:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def points(self, name):
        data = self._reader.get_metrics_data()
        scopes = (
            [scope for resource in data.resource_metrics for scope in resource.scope_metrics] if data else []
        )
        return [x for scope in scopes for m in scope.metrics if m.name == name for x in m.data.data_points]

    def by_error(self, name):
        return {point.attributes.get("error.type"): point.value for point in self.points(name)}

    def value(self, name):
        (point,) = self.points(name)
        return point.value


@pytest.fixture
def meters(monkeypatch):
    monkeypatch.setenv(SWITCH, " True ")
    return Meters()


def test_nothing_is_reported_without_the_stock_switch(app, backend):
    meters = Meters()
    app(backend.destination(), meter_provider=meters.provider).end()
    assert meters.points("otel.sdk.processor.span.processed") == []


def test_exports_are_counted_and_timed_with_the_conventional_attributes(app, each_backend, meters):
    replies = iter([Reply.unavailable(0.01), Reply.partial(1)])
    each_backend.reply = lambda _: next(replies, Reply.bad_request())
    one = app(each_backend.destination(), meter_provider=meters.provider, max_attempts=2)
    for count in (3, 1):
        one.burst(count)
        assert not one.flush()
    one.shutdown()
    assert meters.by_error("otel.sdk.exporter.span.exported") == {None: 2, "rejected": 1, "dead_lettered": 1}
    assert meters.by_error("otel.sdk.processor.span.processed") == {None: 4}
    assert (meters.value("batchproc.dead_lettered"), meters.value("batchproc.retried")) == (1, 4)
    grpc = each_backend.protocol == "grpc"
    status = "rpc.response.status_code" if grpc else "http.response.status_code"
    attempts = meters.points("otel.sdk.exporter.operation.duration")
    assert [x.attributes[status] for x in attempts] == (
        ["UNAVAILABLE", "OK", "INVALID_ARGUMENT"] if grpc else [503, 200, 400]
    )
    kind = f"otlp_{each_backend.protocol[:4]}_span_exporter"
    assert [point.count for point in attempts] == [1, 1, 3]  # one of the last is an empty request
    for point in attempts:
        assert point.attributes["otel.component.type"] == kind
        assert (point.attributes["server.address"], point.attributes["server.port"]) == (
            "127.0.0.1",
            each_backend.port,
        )


def test_a_stuck_exporter_shows_as_queue_flight_drops_and_abandonment(app, meters):
    exporter = Recorder()
    exporter.gate.clear()
    one = app(exporter, max_queue_size=4, max_export_batch_size=1, meter_provider=meters.provider)
    one.end()
    assert exporter.entered.wait(30)
    one.burst(10)
    assert meters.value("otel.sdk.processor.span.queue.capacity") == 4
    assert meters.value("otel.sdk.exporter.span.inflight") == 1
    waiting = meters.value("otel.sdk.processor.span.queue.size")
    assert 0 < waiting <= 4
    assert meters.by_error("otel.sdk.processor.span.processed") == {None: 0, "queue_full": 10 - waiting}
    one.shutdown(0)
    eventually(lambda: meters.value("batchproc.abandoned_in_flight") == 1)
    exporter.gate.set()


def test_a_queue_that_a_spool_extends_reports_no_capacity(app, backend, meters):
    backend.stop()
    one = app(backend.destination(), max_queue_size=10, meter_provider=meters.provider)
    one.burst(100)
    assert meters.value("batchproc.pending") == 100
    assert meters.by_error("otel.sdk.processor.span.queue.capacity") == {}


@needs_logs
def test_an_outage_shows_as_backlog_age(closing, backend, meters):
    backend.stop()
    one = closing(LogApp(backend.destination(), 1, meter_provider=meters.provider))
    one.emit("waiting")
    eventually(lambda: meters.value("batchproc.backlog.age") > 0.01)
    assert meters.value("batchproc.pending") == one.stats().pending == 1
    assert meters.by_error("otel.sdk.processor.log.processed") == {None: 0}


def test_each_processor_is_reported_under_its_own_name_and_only_to_its_own_provider(app, backend, meters):
    for count, provider in ((1, meters.provider), (2, meters.provider), (3, Meters().provider)):
        app(backend.destination(), meter_provider=provider).burst(count)
    points = meters.points("batchproc.received")
    assert sorted(point.value for point in points) == [1, 2]
    assert len({point.attributes["otel.component.name"] for point in points}) == 2


def test_the_global_provider_may_be_set_between_two_processors(meters):
    program = """
from opentelemetry.metrics import set_meter_provider
from tests.sdk.test_self_metrics import Meters, Recorder
from tests.support.app import App
early, meters = App(Recorder()), Meters()
set_meter_provider(meters.provider)
late = App(Recorder())
early.burst(1), late.burst(2)
print(sorted(point.value for point in meters.points("batchproc.received")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "[1, 2]\n"


def test_the_manual_lists_every_metric():
    manual = (ROOT / "docs" / "self-metrics.md").read_text()
    for metric in (metrics.DURATION, *metrics.observed(Signal.TRACES)):
        assert f"`{metric.name}`" in manual
