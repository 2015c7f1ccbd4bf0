"""What a user of the stock processor relies on."""

import gc
import inspect
import logging
import re
import weakref

import pytest
from opentelemetry import context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider, export
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler

from batchproc import BatchSpanProcessor
from tests.support.app import Recorder, eventually

pytestmark = pytest.mark.native


def test_the_signature_begins_with_the_stock_one():
    stock = list(inspect.signature(export.BatchSpanProcessor).parameters)
    assert list(inspect.signature(BatchSpanProcessor).parameters)[: len(stock)] == stock


def test_it_is_a_span_processor_that_shows_its_exporter(app):
    exporter = Recorder()
    processor = app(exporter, 100, 10, 20, 1000).processor
    assert isinstance(processor, SpanProcessor)
    assert processor.span_exporter is exporter


@pytest.mark.parametrize("spool", ["on", "off"])
def test_a_stock_otlp_exporter_takes_the_native_path(app, each_backend, spool):
    one = app(each_backend.exporter(), spool=spool)
    names = one.burst(1200)
    assert one.flush()
    assert sorted(each_backend.names) == sorted(names)
    assert (one.stats().path, one.stats().exported, one.stats().pending) == ("native", 1200, 0)


def test_with_no_exporter_the_variables_say_where(app, each_backend, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", each_backend.url)
    if each_backend.protocol != "grpc":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", each_backend.protocol)
    one = app()
    one.end("a")
    assert one.flush()
    assert each_backend.names == ["a"]


def test_another_exporter_gets_ordinary_spans_serially_and_in_order(app):
    running = []

    def alone(spans):
        running.append(None)
        assert len(running) == 1
        running.pop()

    exporter = Recorder(alone)
    one = app(exporter, max_export_batch_size=7)
    names = [name for number in range(50) for name in one.burst(5, str(number), error=number % 3 == 0)]
    assert one.flush()
    assert exporter.names == names
    assert {type(span) for batch in exporter.batches for span in batch} == {ReadableSpan}
    assert max(map(len, exporter.batches)) == 7
    assert one.stats().path == "exporter"


def test_another_exporter_runs_concurrently_only_when_asked(app):
    inside = []
    exporter = Recorder()
    exporter.gate.clear()
    exporter.export = lambda spans, export=exporter.export: (inside.append(None), export(spans))[1]
    one = app(exporter, max_export_batch_size=1, workers=3)
    one.burst(6)
    eventually(lambda: len(inside) == 3)
    assert one.stats().in_flight == 3
    exporter.gate.set()
    assert one.flush()


def test_unsampled_spans_are_ignored(backend):
    processor = BatchSpanProcessor(backend.destination())
    provider = TracerProvider(sampler=StaticSampler(Decision.RECORD_ONLY), shutdown_on_exit=False)
    provider.add_span_processor(processor)
    provider.get_tracer("tests").start_span("a").end()
    provider.shutdown()
    assert (processor.stats().received, backend.requests) == (0, [])


def test_instrumentation_is_suppressed_during_export(app):
    seen = []
    one = app(Recorder(lambda spans: seen.append(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY))))
    one.end()
    assert one.flush()
    assert seen == [True]


def test_a_subclass_can_filter_in_on_end(backend):
    class Filtering(BatchSpanProcessor):
        def on_end(self, span):
            if span.name != "health":
                super().on_end(span=span)

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(Filtering(backend.exporter()))
    for name in ("a", "health", "b"):
        provider.get_tracer("tests").start_span(name).end()
    provider.shutdown()
    assert backend.names == ["a", "b"]


def test_an_ended_span_is_freed_at_once_on_the_native_path(app, backend):
    class Watcher(SpanProcessor):
        def on_end(self, span):
            self.span = weakref.ref(span)

    watcher = Watcher()
    one = app(backend.destination(), before=[watcher])
    one.burst(2)
    assert watcher.span() is None
    assert one.stats().pending == 2


def test_a_processor_that_has_shut_down_is_collected(backend):
    processor = BatchSpanProcessor(backend.destination())
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    provider.get_tracer("tests").start_span("a").end()
    provider.shutdown()
    reference = weakref.ref(processor)
    del provider, processor
    eventually(lambda: gc.collect() >= 0 and reference() is None)


@pytest.mark.parametrize("rubbish", [None, 7, "span", (1, 2), object()])
def test_on_end_never_raises_and_rubbish_costs_only_itself(app, backend, rubbish):
    one = app(backend.destination())
    one.processor.on_end(rubbish)
    one.end("a")
    assert not one.flush()
    assert backend.names == ["a"]
    assert one.stats().dropped == {"unencodable": 1}


def test_a_full_batch_leaves_without_waiting_for_the_timer(app, backend):
    app(backend.destination(), schedule_delay_millis=3_600_000).burst(512)
    assert backend.wait_for(512)


@pytest.mark.parametrize("delay", [0, 20])
def test_a_partial_batch_leaves_on_the_timer_again_and_again(app, backend, delay):
    one = app(backend.destination(), schedule_delay_millis=delay)
    for count in range(1, 5):
        one.end()
        assert backend.wait_for(count)


def test_max_export_batch_size_is_a_hard_cap_even_when_behind(app, backend):
    backend.hold()
    one = app(backend.destination(), max_export_batch_size=10)
    one.burst(495)
    backend.release()
    assert one.flush()
    assert max(len(request.records) for request in backend.requests) == 10
    assert len(backend.spans) == 495


def test_left_to_itself_a_batch_grows_when_behind_but_not_past_the_byte_limit(app, backend):
    backend.hold()
    one = app(backend.destination(), workers=1, max_batch_bytes=200_000)
    one.burst(512)
    backend.wait_for_requests(1)
    one.burst(8000)
    backend.release()
    assert one.flush()
    assert max(len(request.records) for request in backend.requests) > 512
    assert max(len(request.body) for request in backend.requests) <= 200_000


def test_the_stock_variables_apply(app, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", " 3\r\n")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    exporter = Recorder()
    app(exporter).burst(7)
    eventually(lambda: len(exporter.names) == 7)
    assert max(map(len, exporter.batches)) == 3


def test_an_argument_beats_our_variable_which_beats_the_stock_one(app, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2")
    monkeypatch.setenv("BATCHPROC_MAX_EXPORT_BATCH_SIZE", "3")
    for argument, largest in ((None, 3), (4, 4)):
        exporter = Recorder()
        one = app(exporter, max_export_batch_size=argument)
        one.burst(12)
        assert one.flush()
        assert max(map(len, exporter.batches)) == largest


def test_a_small_queue_variable_alone_does_not_stop_start_up(app, backend, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "256")
    one = app(backend.exporter(), spool="off")
    one.burst(200)
    assert one.flush()
    assert len(backend.spans) == 200


@pytest.mark.parametrize(
    "name", ["OTEL_BSP_MAX_QUEUE_SIZE", "BATCHPROC_OVERFLOW", "BATCHPROC_MAX_MEMORY_BYTES"]
)
def test_a_bad_variable_is_named_and_ignored(app, monkeypatch, caplog, name):
    monkeypatch.setenv(name, "-1\x1b[0m")
    one = app(Recorder())
    one.end()
    assert one.flush()
    eventually(lambda: f'ignoring {name}="-1\\x1b[0m"' in caplog.text)


@pytest.mark.parametrize("text", ["64000", "64kb", " 62.5 KiB\r\n", "64_000", "0.064M"])
def test_sizes_are_read_as_people_write_them(app, backend, monkeypatch, text):
    monkeypatch.setenv("BATCHPROC_MAX_BATCH_BYTES", text)
    one = app(backend.destination())
    one.burst(4, size=30_000)
    assert one.flush()
    assert max(len(request.records) for request in backend.requests) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"max_queue_size": 0},
        {"max_queue_size": 1.5},
        {"schedule_delay_millis": -1},
        {"schedule_delay_millis": float("nan")},
        {"max_export_batch_size": 11, "max_queue_size": 10},
        {"export_timeout_millis": 0},
        {"workers": True},
        {"overflow": "wait"},
        {"priority": "high"},
        {"spool": ""},
        {"max_memory_bytes": "lots"},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        BatchSpanProcessor(Recorder(), **options)


def test_an_unknown_option_or_a_non_exporter_is_a_type_error():
    with pytest.raises(TypeError, match="max_queue_bytes"):
        BatchSpanProcessor(Recorder(), max_queue_bytes=1)
    with pytest.raises(TypeError, match="not str"):
        BatchSpanProcessor("http://127.0.0.1:1")


def test_a_healthy_processor_logs_only_its_start(app, backend, caplog, logged):
    caplog.set_level(logging.INFO, "batchproc")
    one = app(backend.exporter())
    one.burst(600)
    one.shutdown()
    start, *rest = [line for line in logged().splitlines() if "marker" not in line]
    assert (len(backend.spans), rest) == (600, []) and re.match("INFO .* sending spans to ", start)


def test_the_spool_does_not_shorten_the_schedule_delay(app, backend):
    app(backend.destination(), schedule_delay_millis=3_600_000).end("patient")
    app(backend.destination(), schedule_delay_millis=1500).end("prompt")
    backend.wait_for(1)
    assert backend.names == ["prompt"]
