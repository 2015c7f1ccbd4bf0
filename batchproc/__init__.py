"""An OpenTelemetry batch processor and OTLP exporter."""

from typing import TYPE_CHECKING

__all__ = ["BatchLogRecordProcessor", "BatchSpanProcessor", "Destination", "MetricExporter", "Stats"]

if TYPE_CHECKING:
    from batchproc.otlp.destination import Destination
    from batchproc.pipeline.ledger import Stats
    from batchproc.sdk.logs import BatchLogRecordProcessor
    from batchproc.sdk.metrics import MetricExporter
    from batchproc.sdk.spans import BatchSpanProcessor
else:

    def __getattr__(name):
        # Each name loads on first use, so that a program pays only for the signals that it has.
        # Bundlers such as PyInstaller find only the modules that an import statement names.
        match name:
            case "BatchLogRecordProcessor":
                from batchproc.sdk import logs as home
            case "BatchSpanProcessor":
                from batchproc.sdk import spans as home
            case "Destination":
                from batchproc.otlp import destination as home
            case "MetricExporter":
                from batchproc.sdk import metrics as home
            case "Stats":
                from batchproc.pipeline import ledger as home
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(home, name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
