"""A small application: a provider with our processor, and exporters to point it at."""

import threading
import time
from unittest import mock

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import StatusCode

from batchproc import BatchSpanProcessor
from batchproc.pipeline import flushes


class App:
    def __init__(self, exporter=None, *args, service="test", before=(), after=(), **options):
        self.processor = BatchSpanProcessor(exporter, *args, **options)
        self.provider = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
        for processor in (*before, self.processor, *after):
            self.provider.add_span_processor(processor)
        self.tracer = self.provider.get_tracer("tests")
        self.flush = self.processor.force_flush
        self.shutdown = self.processor.shutdown
        self.stats = self.processor.stats

    def end(self, name="span", *, size=0, error=False, **attributes):
        span = self.tracer.start_span(
            name, attributes={"pad": "x" * size, **attributes} if size else attributes
        )
        if error:
            span.set_status(StatusCode.ERROR)
        span.end()

    def burst(self, count, prefix="span", **options):
        names = [f"{prefix}-{number}" for number in range(count)]
        for name in names:
            self.end(name, **options)
        return names


class Recorder(SpanExporter):
    """A third party's exporter. Clear `gate` to make it hang."""

    def __init__(self, result=lambda spans: SpanExportResult.SUCCESS):
        self.batches = []
        self.calls = []
        self.gate = threading.Event()
        self.gate.set()
        self.entered = threading.Event()
        self._result = result

    @property
    def names(self):
        return [span.name for batch in self.batches for span in batch]

    def export(self, spans):
        self.entered.set()
        self.gate.wait(60)
        result = self._result(spans)
        if result is not SpanExportResult.FAILURE:
            self.batches.append(spans)
        self.calls.append("export")
        return result

    def force_flush(self, timeout_millis=30_000):
        self.calls.append("force_flush")
        return True

    def shutdown(self):
        self.calls.append("shutdown")


def assert_balanced(stats):
    outcomes = stats.exported + stats.dead_lettered + stats.handed_over + sum(stats.dropped.values())
    assert stats.pending >= 0
    assert stats.received + stats.recovered == outcomes + stats.pending


def eventually(condition, timeout=30):
    """For what offers no event to wait on, such as a count or a file."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def flush_with_recovered(flush):
    """A flush waits only briefly for other processes' data, which can be too short on a busy machine."""
    with mock.patch.object(flushes, "RECOVERED_SECONDS", 30):
        eventually(flush)
