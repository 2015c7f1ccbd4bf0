"""A subclass or patch that changes what an exporter sends is honoured. Any other keeps the native path."""

from unittest import mock

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExportResult, PeriodicExportingMetricReader

import batchproc
from batchproc.signals import Signal
from tests.host.comparing import compare, run
from tests.support import logs
from tests.support.backend import Backend

REDACTING = """
from unittest import mock
exporter = http_exporter()
provider, tracer = traced(processor := batch_processor(exporter))
tracer.start_span("before").end()
processor.force_flush()
stock_export = type(exporter).export
def redact(self, spans):
    return stock_export(self, [span for span in spans if span.name != "withheld-span"])
"""
PATCHES = {
    "instance": "exporter.export = lambda spans: redact(exporter, spans)\n",
    "class": "mock.patch.object(type(exporter), 'export', redact).start()\n",
    "partialmethod": "import functools; type(exporter).export = functools.partialmethod(redact)\n",
    "staticmethod": "type(exporter).export = staticmethod(lambda spans: redact(exporter, spans))\n",
}
AFTERWARDS = """
tracer.start_span("withheld-span").end()
tracer.start_span("after").end()
"""


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_what_ends_after_a_patch_goes_through_it_with_one_warning(patch):
    ours = compare(REDACTING + patch + AFTERWARDS, withheld=["withheld-span"])
    assert ours.names == ["before", "after"]
    assert ours.err.count("\n") == ours.err.count("`export` is patched") == 1


LATE_PATCHES = {
    "class swap": "exporter.__class__ = type('Sub', (type(exporter),), {'export': redact})\n",
    "shutdown": "exporter.shutdown()\n",
    "encode_spans": """
module = sys.modules[type(exporter).__module__]
encode = module.encode_spans
module.encode_spans = lambda spans: encode([span for span in spans if span.name != "withheld-span"])
""",
    "_encode_span": """
from opentelemetry.exporter.otlp.proto.common._internal import trace_encoder
encode = trace_encoder._encode_span
def masked(span):
    message = encode(span)
    message.name = message.name.replace("withheld", "masked")
    return message
trace_encoder._encode_span = masked
""",
}


@pytest.mark.parametrize("patch", LATE_PATCHES.values(), ids=LATE_PATCHES)
def test_any_other_late_change_is_honoured(patch):
    ours = compare(REDACTING + patch + AFTERWARDS, withheld=["withheld-span"])
    assert ours.err.count("own `export`") == 1


def test_a_late_mock_of_the_grpc_stub_gets_the_records(app):
    with Backend("grpc") as backend:
        one = app(exporter := backend.exporter())
        one.end("before")
        with mock.patch.object(exporter._client, "Export") as export:
            one.end("during")
            assert one.flush()
        one.end("after")
        assert one.flush()
        assert (export.call_count, backend.names, one.stats().path) == (1, ["before", "after"], "native")


def test_a_method_that_sending_does_not_use_changes_nothing(app, backend, monkeypatch):
    one = app(exporter := backend.exporter())
    monkeypatch.setattr(type(exporter), "describe", lambda self: "", raising=False)
    one.end()
    assert one.flush() and one.stats().path == "native"


def test_a_class_that_has_been_patched_many_times_is_still_watched():
    churn = "for _ in range(1100):\n    type(exporter).count = _\n    exporter.count\n"
    program = REDACTING + churn + "tracer.start_span('later').end()\n" + PATCHES["class"] + AFTERWARDS
    assert "later" in compare(program, withheld=["withheld-span"]).names


def test_a_late_mock_of_the_connection_pool_gets_what_it_gets_with_stock():
    program = f"""{REDACTING}
with mock.patch("urllib3.PoolManager.request", return_value=mock.Mock(status=200)) as request:
    tracer.start_span("during").end()
    processor.force_flush()
tracer.start_span("after").end()
print(request.call_count)
"""
    assert "after" in compare(program).names


def test_a_replaced_endpoint_is_followed(app, backend):
    exporter = backend.exporter()
    one = app(exporter)
    one.end("before")
    with Backend() as other:
        getattr(exporter, "_client", exporter)._endpoint = other.url + "/v1/traces"
        one.end("after")
        assert one.flush()
    assert (backend.names, other.names) == (["before"], ["after"])


def test_what_a_patch_may_withhold_never_reaches_the_disk(isolated):
    ours = run(REDACTING + PATCHES["instance"] + AFTERWARDS + "os._exit(0)")
    stored = b"".join(file.read_bytes() for file in isolated.rglob("*") if file.is_file())
    assert (ours.code, b"before" in stored, b"withheld-span" in stored) == (0, True, False)


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_the_native_path_returns_when_the_patch_is_undone(app, each_backend, monkeypatch, owner):
    exporter = each_backend.exporter()
    one = app(exporter)
    one.end("before")
    spool = one.stats().spool
    with monkeypatch.context() as patch:
        patch.setattr(exporter if owner == "instance" else type(exporter), "export", export := mock.Mock())
        one.end("during")
        assert one.flush()
        assert (one.stats().path, one.stats().spool) == ("exporter", None)
    one.end("after")
    assert one.flush()
    assert [span.name for call in export.call_args_list for span in call.args[0]] == ["during"]
    assert each_backend.names == ["before", "after"]
    assert (one.stats().path, one.stats().exported, one.stats().spool) == ("native", 3, spool)


def test_shutdown_drains_through_the_patch_before_it_closes_the_exporter(app, each_backend):
    exporter = each_backend.exporter()
    one = app(exporter)
    exporter.export, exporter.shutdown = mock.Mock(wraps=exporter.export), mock.Mock(wraps=exporter.shutdown)
    one.end("last")
    one.shutdown()
    assert (each_backend.names, exporter.export.call_count, exporter.shutdown.call_count) == (["last"], 1, 1)


@logs.needs_logs
def test_a_log_exporter_s_patch_is_honoured(closing, backend):
    exporter = backend.exporter(Signal.LOGS)
    one = closing(logs.LogApp(exporter))
    with mock.patch.object(exporter, "export") as export:
        one.emit("withheld")
        assert one.flush()
    assert ([record.log_record.body for record in export.call_args.args[0]], backend.names) == (
        ["withheld"],
        [],
    )


def test_a_metric_exporter_s_patch_is_honoured(backend):
    exporter = backend.exporter(Signal.METRICS)
    provider = MeterProvider([PeriodicExportingMetricReader(batchproc.MetricExporter(exporter))])
    provider.get_meter("tests").create_counter("withheld").add(1)
    with mock.patch.object(exporter, "export", return_value=MetricExportResult.SUCCESS) as export:
        provider.shutdown()
    assert (export.call_args.args[0].resource_metrics[0].scope_metrics[0].metrics[0].name) == "withheld"
    assert backend.names == []


def test_a_subclass_that_only_configures_keeps_the_native_path_and_the_spool(app, each_backend):
    class Vendor(type(each_backend.exporter())):
        region = "eu"

        def __init__(self, key):
            self.headers, self._key = {"key": key}, key
            super().__init__(endpoint=self.endpoint(), headers=self.headers)

        def endpoint(self):
            return each_backend.url + "/v1/traces" * (each_backend.protocol != "grpc")

    one = app(Vendor("k"))
    one.end()
    assert one.flush()
    assert (one.stats().path, each_backend.requests[0].headers["key"]) == ("native", "k")
    assert one.stats().spool == app(each_backend.exporter()).stats().spool


def test_only_a_stock_exporter_that_we_cannot_stand_in_for_earns_a_warning():
    program = """
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter
    class Filtering(type(http_exporter())):
        def export(self, spans):
            return super().export(spans[1:])
    batch_processor(ConsoleSpanExporter())
    batch_processor(Filtering(URL))
    provider, tracer = traced(batch_processor(Filtering(URL + "/v1/traces")))
    tracer.start_span("withheld").end()
    tracer.start_span("kept").end()
    """
    (line,) = compare(program, withheld=["withheld"]).err.splitlines()
    assert "Filtering's own `export`, without the spool" in line
