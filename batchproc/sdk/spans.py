"""The drop-in for the SDK's BatchSpanProcessor."""

from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from batchproc.otlp.destination import Destination
from batchproc.sdk.processor import Processor
from batchproc.signals import Signal

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.trace import Span
    from opentelemetry.sdk.trace.export import SpanExporter


class BatchSpanProcessor(Processor, SpanProcessor):
    """Batches ended spans, and delivers them from background threads.

    *span_exporter* is any exporter, a `Destination`, or None for OTLP as the `OTEL_EXPORTER_OTLP_*`
    variables say. The keyword *options* are those in docs/settings.md.
    """

    _signal = Signal.TRACES

    def __init__(
        self,
        span_exporter: "SpanExporter | Destination | None" = None,
        max_queue_size: int | None = None,
        schedule_delay_millis: float | None = None,
        max_export_batch_size: int | None = None,
        export_timeout_millis: float | None = None,
        *,
        meter_provider: "MeterProvider | None" = None,
        **options: Any,
    ) -> None:
        stock = max_queue_size, schedule_delay_millis, max_export_batch_size, export_timeout_millis
        Processor.__init__(self, span_exporter, meter_provider, stock, options)

    @property
    def span_exporter(self) -> "SpanExporter | None":
        """The exporter that was given, if one was."""
        exporter: SpanExporter | None = self._handle.exporter
        return exporter

    if TYPE_CHECKING:

        def on_start(self, span: Span, parent_context: Context | None = None) -> None: ...
        def on_end(self, span: ReadableSpan) -> None: ...

    else:
        on_start = Processor._on_start
        on_end = Processor._on_end
