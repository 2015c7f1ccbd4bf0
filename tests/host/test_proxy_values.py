"""A lazy or proxy value arrives as the value that it stands for."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

import batchproc
from tests.support import logs

VALUES = ["shop", True, False, 7, 2**70, 2.5, b"\0\xff", None, ["a", "b"], {"key": 1}]


@pytest.fixture(params=["django", "wrapt"])
def proxy(request):
    if request.param == "wrapt":
        return pytest.importorskip("wrapt").ObjectProxy
    lazy = pytest.importorskip("django.utils.functional").SimpleLazyObject
    return lambda value: lazy(lambda: value)


def test_a_span_s_name_and_attribute(app, backend, proxy):
    one = app(backend.destination())
    one.tracer.start_span(proxy("checkout"), attributes={"site": proxy("shop")}).end()
    assert one.flush()
    assert (backend.names, backend.spans[0].attributes[0].value.string_value) == (["checkout"], "shop")


@logs.needs_logs
def test_a_log_body_of_each_type(closing, backend, proxy):
    one = closing(logs.LogApp(backend.destination()))
    one.emit(VALUES)
    one.emit([proxy(value) for value in VALUES])
    assert one.flush()
    plain, proxied = backend.logs
    assert proxied.body == plain.body


def test_a_whole_measurement_stays_whole(backend):
    exporter = batchproc.MetricExporter(backend.destination())
    provider = MeterProvider([PeriodicExportingMetricReader(exporter)])
    provider.get_meter("tests").create_gauge("level").set(pytest.importorskip("wrapt").ObjectProxy(7))
    provider.shutdown()
    assert backend.metrics[0].gauge.data_points[0].as_int == 7
