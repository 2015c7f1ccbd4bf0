"""The SDK's metric readers, and the preferences that they take from an exporter."""

from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider

from batchproc.internals.exporters import exporters_in


def all_readers() -> list[Any]:
    """Raises AttributeError if this SDK keeps them elsewhere."""
    registered: Any = MeterProvider._all_metric_readers
    return [reader for weak in registered.data.copy() if (reader := weak())]  # the copy is atomic


def holds(reader: object, exporter: object) -> bool:
    return any(one is exporter for one in exporters_in(reader))


def on_next_measurement(reader: Any, callback: Callable[[], None]) -> None:
    """Call back once, when the reader's provider next records a value. Raises AttributeError as above."""
    consumer = reader._collect.__self__

    def first(measurement: object) -> None:
        vars(consumer).pop("consume_measurement", None)
        callback()
        consumer.consume_measurement(measurement)

    vars(consumer).setdefault("consume_measurement", first)


def preferences(exporter: object | None) -> tuple[dict[type, Any], dict[type, Any]]:
    """An exporter's temporality and aggregation. For None, those of a stock OTLP exporter."""
    if exporter is None:
        try:
            from opentelemetry.exporter.otlp.proto.common._internal import metrics_encoder

            (exporter := metrics_encoder.OTLPMetricExporterMixin())._common_configuration()
        except (ImportError, AttributeError):  # a whole exporter has only public names, but is slow to import
            from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

            exporter = OTLPMetricExporter(endpoint="http://127.0.0.1")
    temporality = getattr(exporter, "_preferred_temporality", None)
    return temporality or {}, getattr(exporter, "_preferred_aggregation", None) or {}
