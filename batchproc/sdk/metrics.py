"""A metric exporter that hands each collection to the pipeline."""

import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.metrics.export import MetricExportResult, MetricsData

from batchproc import _native
from batchproc.host import diagnostics
from batchproc.otlp.destination import Destination
from batchproc.otlp.sender import Target
from batchproc.otlp.signals import Signal
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.options import read_options
from batchproc.pipeline.pipeline import Pipeline
from batchproc.sdk import encoders, endings, readers
from batchproc.sdk.delivery import Delivery, deadline_after
from batchproc.sdk.diversion import DivertingDelivery
from batchproc.sdk.exporters import ExporterTarget
from batchproc.sdk.processor import open_pipeline, watch

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.metrics.view import Aggregation

MAX_COLLECTIONS = 64
"""The default queue for an exporter that takes objects."""
POINT_BYTES = 600
"""Roughly the memory that one of the SDK's data points holds."""


class MetricExporter(export.MetricExporter):
    """Queues each collection, and delivers them in order from a background thread.

    *exporter* is any metric exporter, a `Destination`, or None for OTLP as the `OTEL_EXPORTER_OTLP_*`
    variables say. Temporality and aggregation are the exporter's, or else the variables', with the two
    *preferred* mappings on top. The keyword *options* are those in docs/settings.md.
    """

    def __init__(
        self,
        exporter: export.MetricExporter | Destination | None = None,
        *,
        preferred_temporality: dict[type, export.AggregationTemporality] | None = None,
        preferred_aggregation: "dict[type, Aggregation] | None" = None,
        meter_provider: "MeterProvider | None" = None,
        **options: Any,
    ) -> None:
        if options.get("priority") is not None:
            raise TypeError("MetricExporter takes no priority: collections are sent and shed in order")
        # The reader has already waited out its interval.
        settings = replace(read_options(options), schedule_delay_millis=0.0)
        self._delivery = delivery = DivertingDelivery(Signal.METRICS, exporter, settings)
        source = _stock_preferences() if delivery.exporter is None else delivery.exporter
        super().__init__(
            (getattr(source, "_preferred_temporality", None) or {}) | (preferred_temporality or {}),
            (getattr(source, "_preferred_aggregation", None) or {}) | (preferred_aggregation or {}),
        )
        delivery.prepare = _take_collections
        if not delivery.encodes:
            _take_collections(delivery)
        self._codec, self._stock_encodes = encoders.choose(Signal.METRICS, None, encodes=delivery.encodes)
        self._watch = watch(delivery, meter_provider)
        endings.collect_before_draining(
            delivery, partial(readers.feeding, weakref.ref(self), _native.fork_generation())
        )

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **_: Any
    ) -> MetricExportResult:
        """Queue a collection and return, without waiting for the network. It fails only after shutdown."""
        if metrics_data.resource_metrics:
            delivery = self._delivery.current(self._delivery.find_patch())
            pipeline = open_pipeline(delivery, self._watch, metrics_data.resource_metrics[0].resource)
            (self._submit if delivery.encodes else _hold)(pipeline, metrics_data)
            if pipeline.stopped.is_set:  # no thread of ours is left to report it
                pipeline.ledger.report()
        return MetricExportResult.FAILURE if self._delivery.closed else MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        """True only if all that was queued is delivered, and nothing was lost since the previous flush."""
        return not self._delivery.closed and self._delivery.begin_flush(deadline_after(timeout_millis))()

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        """Deliver what is queued, and stop. What is undelivered in time stays in the spool, or is counted."""
        # The periodic reader passes its milliseconds as `timeout`.
        self._delivery.shutdown(kwargs.get("timeout", timeout_millis))()

    def stats(self) -> Stats:
        """Where this process's data points have gone. On the "exporter" path it counts whole collections."""
        path = encoders.STOCK_PATH if self._stock_encodes else "native"
        return self._delivery.stats(path if self._delivery.encodes else "exporter")

    def _submit(self, pipeline: Pipeline, data: MetricsData) -> None:
        request = None
        if self._stock_encodes:  # only its own encoder knows all that such an SDK collects
            with suppress(Exception):
                request = encode_metrics(data).SerializeToString()
        if request is None:
            limit = self._delivery.options.max_memory_bytes
            request, points, unencodable, too_large, metric = self._codec.collection(data, limit)
            if unencodable:
                where = f"in the metric {metric}" if metric else "in a metric without a name"
                pipeline.ledger.explain("unencodable", diagnostics.printable(where))
            _native.count_lost(pipeline.ring, unencodable, too_large)
        else:
            points = sum(_native.survey(Signal.METRICS, request))
        pipeline.submit(request, (0, points, 0), reserved=False)


def _stock_preferences() -> object:
    """An object with the temporality and aggregation that the variables give the stock OTLP exporters."""
    try:
        from opentelemetry.exporter.otlp.proto.common._internal.metrics_encoder import OTLPMetricExporterMixin

        preferences = OTLPMetricExporterMixin()
        preferences._common_configuration()
    except (ImportError, AttributeError):  # a whole exporter uses only public names, but is slow to import
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

        return OTLPMetricExporter(endpoint="http://127.0.0.1")
    return preferences


def _export_collection(exporter: Any, timeout: float, batch: list[MetricsData]) -> object:
    return exporter.export(batch[0], timeout_millis=timeout * 1000)


def _take_collections(delivery: Delivery) -> None:
    if delivery.exporter is not None:
        delivery.target = _taking_collections(delivery.exporter, delivery.target)
    most = delivery.options.max_queue_size or MAX_COLLECTIONS
    delivery.options = replace(delivery.options, max_export_batch_size=1, max_queue_size=most)


def _taking_collections(exporter: Any, usual: Target) -> Target:
    """A metric exporter takes one collection, where the others take a list."""
    adapter = SimpleNamespace(
        export=partial(_export_collection, exporter, usual.timeout),
        force_flush=getattr(exporter, "force_flush", lambda: True),
    )
    target = ExporterTarget(adapter, usual.timeout)
    target.name = usual.name
    return target


def _hold(pipeline: Pipeline, data: MetricsData) -> None:
    waiting, patient, size = None, True, POINT_BYTES
    with suppress(Exception):  # the exporter may be able to read what we cannot
        scopes = [scope for resource in data.resource_metrics for scope in resource.scope_metrics]
        size *= sum(len(metric.data.data_points) for scope in scopes for metric in scope.metrics)
    while not _native.queue_object(pipeline.ring, data, size, patient):
        patient = (waiting := pipeline.wait_for_room(waiting)) is not None
