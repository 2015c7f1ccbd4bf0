"""A log record exporter that hands each batch to the pipeline."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from batchproc.host import diagnostics
from batchproc.internals import layout
from batchproc.otlp.destination import Destination
from batchproc.sdk import log_recursion
from batchproc.sdk.logs import BatchLogRecordProcessor
from batchproc.sdk.record_exporter import RecordExporter

if TYPE_CHECKING:
    from opentelemetry.sdk.logs import ReadableLogRecord
    from opentelemetry.sdk.logs import export as stock
else:
    stock = layout.logs_export_package()


class LogRecordExporter(RecordExporter, stock.LogRecordExporter):
    """Gives native encoding, retries and the spool to anything that accepts a log record exporter.

    *exporter* is a stock OTLP exporter, a `Destination`, or None for OTLP as the `OTEL_EXPORTER_OTLP_*`
    variables say. The keyword *options* are those in docs/settings.md.
    """

    def __init__(
        self, exporter: "stock.LogRecordExporter | Destination | None" = None, **options: Any
    ) -> None:
        super().__init__(BatchLogRecordProcessor, exporter, options)

    def export(self, batch: "Sequence[ReadableLogRecord]") -> "stock.LogRecordExportResult":
        """Wait for delivery or, while the destination is failing, until the records are stored.

        It fails only after shutdown, since we make the retries.
        """
        if self._processor and not self._handle.feeder():
            log_recursion.guard_handlers(blocks=True)
            # Exporting what our own sending has logged would cause more without end.
            batch = () if log_recursion.is_recursive() else batch
        ours = list(filter(_is_not_ours, batch))
        result: stock.LogRecordExportResult = self._export(ours, stock.LogRecordExportResult)
        return result


def _is_not_ours(record: Any) -> bool:
    return getattr(getattr(record, "instrumentation_scope", None), "name", None) != diagnostics.logger.name
