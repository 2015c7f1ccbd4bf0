"""A span exporter that hands each batch to the pipeline."""

from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, export
from opentelemetry.sdk.trace.export import SpanExportResult

from batchproc.otlp.destination import Destination
from batchproc.sdk.record_exporter import RecordExporter
from batchproc.sdk.spans import BatchSpanProcessor


class SpanExporter(RecordExporter, export.SpanExporter):
    """Gives native encoding, retries and the spool to anything that accepts a span exporter.

    *exporter* is a stock OTLP exporter, a `Destination`, or None for OTLP as the `OTEL_EXPORTER_OTLP_*`
    variables say. The keyword *options* are those in docs/settings.md.
    """

    def __init__(self, exporter: export.SpanExporter | Destination | None = None, **options: Any) -> None:
        super().__init__(BatchSpanProcessor, exporter, options)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Wait for delivery or, while the destination is failing, until the spans are stored.

        It fails only after shutdown, since we make the retries.
        """
        result: SpanExportResult = self._export(spans, SpanExportResult)
        return result
