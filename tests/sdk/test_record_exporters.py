"""`SpanExporter` and `LogRecordExporter`, under the SDK's own processors."""

import logging

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider, export
from opentelemetry.trace import SpanContext

import batchproc
from tests.support import logs
from tests.support.app import Recorder
from tests.support.backend import Reply, refusing

SUCCESS, FAILURE = export.SpanExportResult.SUCCESS, export.SpanExportResult.FAILURE


def span(name):
    """It is not sampled: an exporter sends whatever it is given."""
    return ReadableSpan(name, SpanContext(1, 2, False), resource=Resource({}), start_time=1, end_time=2)


@pytest.mark.parametrize("given", ["exporter", "destination"])
def test_a_simple_processor_has_delivered_when_the_span_has_ended(each_backend, closing, given):
    exporter = closing(batchproc.SpanExporter(getattr(each_backend, given)()))
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    for name in "abc":
        provider.get_tracer("test").start_span(name).end()
        assert each_backend.names[-1] == name
    assert exporter.stats() in batchproc.stats() and exporter.stats().path == "native"


def test_during_an_outage_an_export_succeeds_once_it_is_stored(backend, closing):
    backend.reply = lambda _: Reply.unavailable()
    exporter = closing(batchproc.SpanExporter(backend.destination()))
    assert {exporter.export([span(str(number))]) for number in range(200)} == {SUCCESS}
    assert len(backend.requests) < 100 and not exporter.force_flush(100)
    backend.reply = None
    assert exporter.force_flush() and len(backend.names) == 200


def test_an_export_does_not_hide_a_loss_from_the_next_flush(backend, closing):
    exporter = closing(batchproc.SpanExporter(backend.destination(), max_attempts=1))
    backend.reply = refusing("bad")
    assert exporter.export([span("bad")]) is exporter.export([span("good")]) is SUCCESS
    assert (exporter.force_flush(), exporter.force_flush(), backend.names) == (False, True, ["good"])


def test_it_fails_only_after_shutdown(backend, closing):
    exporter = closing(batchproc.SpanExporter(backend.destination()))
    assert exporter.export([]) is SUCCESS
    exporter.shutdown()
    assert exporter.export([span("late")]) is FAILURE
    assert exporter.stats().dropped == {"already_shutdown": 1}


def test_any_other_exporter_is_called_directly(logged):
    exporter = batchproc.SpanExporter(recorder := Recorder())
    assert exporter.export([span("a")]) is SUCCESS and recorder.names == ["a"]
    exporter.shutdown()
    assert recorder.calls == ["export", "shutdown"] and "Recorder is not a stock OTLP exporter" in logged()


def test_our_processor_can_feed_it(backend, app):
    one = app(batchproc.SpanExporter(backend.destination()))
    names = one.burst(2000)
    one.shutdown()
    assert sorted(backend.names) == sorted(names)


@logs.needs_logs
def test_log_records_arrive_and_what_sending_logs_does_not(backend, closing):
    def headers():
        logging.getLogger("tests.exporter").warning("asked for headers")
        return {}

    exporter = closing(batchproc.LogRecordExporter(backend.destination(headers=headers), spool="off"))
    application = logs.LogApp(spool="off")
    application.provider = logs.sdk.LoggerProvider(shutdown_on_exit=False)
    application.provider.add_log_record_processor(logs.stock.SimpleLogRecordProcessor(exporter))
    logger = logging.getLogger("tests.exporter")
    logger.addHandler(handler := application.handler())
    try:
        logger.warning("line")
        assert exporter.force_flush()
    finally:
        logger.removeHandler(handler)
        application.shutdown()
    assert backend.names == ["line"]
