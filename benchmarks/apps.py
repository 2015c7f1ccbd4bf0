"""The traced application that scenarios drive, with either processor and the same stock exporter."""

import logging
import os
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

import batchproc
from benchmarks.shapes import SHAPES
from benchmarks.sink import Sink

_EXPORTERS = {"traces": "OTLPSpanExporter", "logs": "OTLPLogExporter", "metrics": "OTLPMetricExporter"}


@dataclass(frozen=True, eq=False)
class Contender:
    """The stock processor or, given a *spool* (a temporary folder or "off"), ours."""

    spool: str | None = None
    gzip: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    subclassed: bool = False
    """Override the exporter's `export`, which keeps our processor off its native path."""
    installs: bool = False
    """Call `install`, and build the stock classes."""
    rules: object = None  # for `install`

    def prepare(self) -> None:
        if self.installs:
            batchproc.install(spool=self.spool, accelerate=not self.subclassed, rules=self.rules)

    def exporter(self, sink: Sink, signal: str = "traces") -> Any:
        name, options = _EXPORTERS[signal], {}
        module = import_module(f"opentelemetry.exporter.otlp.proto.{sink.protocol}.{signal[:-1]}_exporter")
        if sink.protocol == "grpc":
            import grpc

            options["endpoint"] = sink.url
            options["compression"] = grpc.Compression.Gzip if self.gzip else None
            if sink.ca_file:
                options["credentials"] = grpc.ssl_channel_credentials(Path(sink.ca_file).read_bytes())
        else:
            from opentelemetry.exporter.otlp.proto.http import Compression

            options["endpoint"] = f"{sink.url}/v1/{signal}"
            options["compression"] = Compression.Gzip if self.gzip else None
            if sink.ca_file:
                # Where this variable is set, the stock exporter lets it override certificate_file.
                options["certificate_file"] = os.environ["REQUESTS_CA_BUNDLE"] = sink.ca_file
        stock = getattr(module, name)

        class Subclassed(stock):
            def export(self, *args, **kwargs):
                return super().export(*args, **kwargs)

        return (Subclassed if self.subclassed else stock)(**options)

    def processor(self, exporter: SpanExporter) -> SpanProcessor:
        if self.spool is None or self.installs:
            return BatchSpanProcessor(exporter, **self.options)
        return batchproc.BatchSpanProcessor(exporter, spool=self.spool, **self.options)


class CountingExporter:
    """An exporter that is not OTLP. It counts spans or log records for the *sink*, and does nothing else."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def export(self, batch: Any) -> None:
        self._sink.add(len(batch))

    def force_flush(self, *_: Any, **__: Any) -> bool:
        return True

    def shutdown(self, *_: Any, **__: Any) -> None:
        """Nothing is open."""


class App:
    """Makes spans of one shape. With no *processor*, it shows what making them costs by itself."""

    def __init__(self, shape: str, processor: SpanProcessor | None = None) -> None:
        self.shape = SHAPES[shape]
        self.processor = processor
        self.provider = TracerProvider(resource=Resource.create({"service.name": "benchmark"}))
        self._tracers = [self.provider.get_tracer(f"library.{n}", "1.0") for n in range(self.shape.scopes)]
        if processor is not None:
            self.provider.add_span_processor(processor)
        # What `Span.end` calls.
        self.on_end = self.provider._active_span_processor.on_end

    @classmethod
    def connect(cls, sink: Sink, contender: Contender, shape: str = "typical") -> "App":
        # Loss is counted at the sink. Printing a warning for each span would only slow the stock processor.
        logging.disable(logging.CRITICAL)
        contender.prepare()
        return cls(shape, contender.processor(contender.exporter(sink)))

    def end_span(self, n: int) -> Any:
        span = self.shape.start(self._tracers[n % self.shape.scopes], n)
        span.end()
        return span

    def ready_made(self) -> list[ReadableSpan]:
        """One burst of spans as `on_end` gets them. They are also delivered, which warms the connection."""
        spans = [self.end_span(n)._readable_span() for n in range(self.shape.burst)]
        self.flush()
        return spans

    def flush(self) -> None:
        if not self.provider.force_flush():
            raise RuntimeError("the flush failed")


def attributes_of(shape: str, count: int) -> list[dict[str, Any]]:
    """Those of the shape's spans, for log records and data points."""
    app = App(shape)
    return [dict(app.end_span(n).attributes) for n in range(count)]


def encoded_size(spans: list[ReadableSpan]) -> int:
    """The mean bytes per span on the wire."""
    sample = spans[-64:]
    return encode_spans(sample).ByteSize() // len(sample)
