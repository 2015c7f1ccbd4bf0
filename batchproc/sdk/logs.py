"""The drop-in for the SDK's BatchLogRecordProcessor."""

from typing import TYPE_CHECKING, Any

from batchproc.host import diagnostics
from batchproc.internals import layout
from batchproc.internals.log_records import readable
from batchproc.otlp.destination import Destination
from batchproc.sdk import log_recursion
from batchproc.sdk.processor import Processor
from batchproc.signals import Signal

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.logs import LogRecordProcessor, ReadWriteLogRecord
    from opentelemetry.sdk.logs.export import LogRecordExporter
else:
    LogRecordProcessor = layout.logs_package("opentelemetry.sdk").LogRecordProcessor


class BatchLogRecordProcessor(Processor, LogRecordProcessor):
    """Batches log records, and delivers them from background threads.

    *exporter* is any exporter, a `Destination`, or None for OTLP as the `OTEL_EXPORTER_OTLP_*` variables
    say. The keyword *options* are those in docs/settings.md. What is logged in the course of exporting is
    not exported.
    """

    _signal = Signal.LOGS
    _copy_record = staticmethod(readable)
    _is_recursive = staticmethod(log_recursion.is_recursive)

    def __init__(
        self,
        exporter: "LogRecordExporter | Destination | None" = None,
        schedule_delay_millis: float | None = None,
        max_export_batch_size: int | None = None,
        export_timeout_millis: float | None = None,
        max_queue_size: int | None = None,
        *,
        meter_provider: "MeterProvider | None" = None,
        **options: Any,
    ) -> None:
        stock = max_queue_size, schedule_delay_millis, max_export_batch_size, export_timeout_millis
        Processor.__init__(self, exporter, meter_provider, stock, options)
        log_recursion.install()

    def _wants_scope(self, scope: object) -> bool:
        log_recursion.guard_handlers(blocks=self._handle.options.overflow == "block")
        # Our own lines stay out on whatever thread they come.
        return getattr(scope, "name", None) != diagnostics.logger.name

    if TYPE_CHECKING:

        def on_emit(self, log_record: ReadWriteLogRecord) -> None: ...

    else:
        on_emit = Processor._on_emit
