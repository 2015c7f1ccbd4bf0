"""The public names as a typed application uses them. It is checked by mypy and never run.

Under --strict an ignore that is not needed is an error, so each one asserts that a mistake is caught.
"""

from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from typing_extensions import assert_type

import batchproc
from batchproc import BatchLogRecordProcessor, BatchSpanProcessor, Destination, MetricExporter, Stats

destination = Destination("https://otlp.example", headers=lambda: {"authorization": "Bearer token"})
spans = BatchSpanProcessor(OTLPSpanExporter(), 4096, workers=2, spool="off")
TracerProvider().add_span_processor(spans)
LoggerProvider().add_log_record_processor(BatchLogRecordProcessor(destination))
PeriodicExportingMetricReader(MetricExporter(destination))
SimpleSpanProcessor(batchproc.SpanExporter(destination))
batchproc.install(spool="off")

assert_type(batchproc.stats(), list[Stats])
assert_type(spans.force_flush(timeout_millis=100), bool)
assert_type(spans.stats(), Stats)
assert_type(spans.stats().dropped, Mapping[str, int])

BatchSpanProcessor("https://otlp.example")  # type: ignore[arg-type]
BatchLogRecordProcessor(OTLPSpanExporter())  # type: ignore[arg-type]
spans.stats().exported = 0  # type: ignore[misc]
