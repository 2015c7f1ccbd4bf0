"""An OpenTelemetry batch processor and OTLP exporter."""

from typing import TYPE_CHECKING

__all__ = [
    "BatchLogRecordProcessor",
    "BatchSpanProcessor",
    "Destination",
    "LogRecordExporter",
    "MetricExporter",
    "SpanExporter",
    "Stats",
    "install",
    "stats",
]

if TYPE_CHECKING:
    from batchproc.otlp.destination import Destination
    from batchproc.pipeline.ledger import Stats
    from batchproc.sdk.installing import install
    from batchproc.sdk.log_exporter import LogRecordExporter
    from batchproc.sdk.logs import BatchLogRecordProcessor
    from batchproc.sdk.metrics import MetricExporter
    from batchproc.sdk.registry import stats
    from batchproc.sdk.span_exporter import SpanExporter
    from batchproc.sdk.spans import BatchSpanProcessor
else:

    def __getattr__(name):
        # Each name loads on first use, so that a program pays only for the signals that it has.
        # Bundlers such as PyInstaller find only the modules that an import statement names.
        match name:
            case "BatchLogRecordProcessor":
                from batchproc.sdk import logs as module
            case "BatchSpanProcessor":
                from batchproc.sdk import spans as module
            case "Destination":
                from batchproc.otlp import destination as module
            case "LogRecordExporter":
                from batchproc.sdk import log_exporter as module
            case "MetricExporter":
                from batchproc.sdk import metrics as module
            case "SpanExporter":
                from batchproc.sdk import span_exporter as module
            case "Stats":
                from batchproc.pipeline import ledger as module
            case "install":
                from batchproc.sdk import installing as module
            case "stats":
                from batchproc.sdk import registry as module
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(module, name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
