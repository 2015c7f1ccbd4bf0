"""A metric exporter that hands each collection to the pipeline."""

import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.metrics.export import MetricExportResult, MetricsData

from batchproc import _native
from batchproc.host import clock, diagnostics
from batchproc.host.forks import on_fork
from batchproc.internals import readers
from batchproc.internals.patches import stock_encoder
from batchproc.otlp.destination import Destination
from batchproc.otlp.requests import ValidRequest
from batchproc.otlp.rules.model import Rules
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.pipeline import Pipeline
from batchproc.pipeline.wiring import Hooks
from batchproc.sdk import encoders, exit_hooks, registry
from batchproc.sdk.diversion import DivertingHandle
from batchproc.sdk.handle import deadline_after
from batchproc.settings.options import Options, read_options
from batchproc.signals import Signal

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.sdk.metrics.view import Aggregation

POINT_BYTES = 600  # roughly the memory that one of the SDK's data points holds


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
        self._handle = handle = _MetricsHandle(self, exporter, settings, meter_provider)
        temporality, aggregation = readers.preferences(handle.exporter)
        temporality = temporality | (preferred_temporality or {})
        super().__init__(temporality, aggregation | (preferred_aggregation or {}))
        self._codec, self._stock_encodes = encoders.choose(Signal.METRICS, handle.target, None)
        handle.path = encoders.STOCK_PATH if self._stock_encodes else handle.path
        exit_hooks.collect_before_draining(handle)
        registry.register(self)

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **_: Any
    ) -> MetricExportResult:
        """Queue a collection and return, without waiting for the network. It fails only after shutdown."""
        if metrics_data.resource_metrics:
            handle = self._handle.current(self._handle.find_patch())
            pipeline = handle.open(metrics_data.resource_metrics[0].resource)
            if handle.calls_export:
                pipeline.inlet.append_object(metrics_data, _estimate_size(metrics_data))
            else:
                self._submit(pipeline, metrics_data)
            pipeline.inlet.note_loss()
        return MetricExportResult.FAILURE if self._handle.closed else MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        """True only if all that was queued is delivered, and nothing was lost since the previous flush."""
        return not self._handle.closed and self._handle.begin_flush(deadline_after(timeout_millis))()

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        """Deliver what is queued, and stop. What is undelivered in time stays in the spool, or is counted."""
        # The periodic reader passes its milliseconds as `timeout`.
        self._handle.shutdown(kwargs.get("timeout", timeout_millis))

    @property
    def _rules(self) -> Rules:
        return self._handle.options.rules

    def stats(self) -> Stats:
        """Where this process's data points have gone. On the "exporter" path it counts whole collections."""
        return self._handle.stats()

    def _renew_rules(self) -> None:
        self._handle.renew_rules()

    def _submit(self, pipeline: Pipeline, data: MetricsData) -> None:
        request = None
        if self._stock_encodes:  # only its own encoder knows all that such an SDK collects
            with suppress(Exception):
                request = stock_encoder(Signal.METRICS)(data).SerializeToString()
        if request is None:
            limit = self._handle.options.max_memory_bytes
            request, points, unencodable, too_large, metric = self._codec.collection(data, limit)
            where = f"in the metric {metric}" if metric else "in a metric without a name"
            pipeline.inlet.count_lost(unencodable, too_large, where)
        else:
            points = sum(_native.survey(Signal.METRICS, request))
        rules = self._handle.rule_set()
        valid, dropped = rules.apply_to(ValidRequest(Signal.METRICS, request, (0, points, 0)))
        rules.count(dropped)
        pipeline.submit(valid.payload, valid.counts, reserved=False)


def _estimate_size(data: MetricsData) -> int:
    with suppress(Exception):  # the exporter may be able to read what we cannot
        scopes = [scope for resource in data.resource_metrics for scope in resource.scope_metrics]
        return POINT_BYTES * sum(len(metric.data.data_points) for scope in scopes for metric in scope.metrics)
    return POINT_BYTES


class _MetricsHandle(DivertingHandle):
    """A handle that lets a drain collect from the readers that feed its *owner*."""

    def __init__(self, owner: MetricExporter, given: Any, options: Options, meter_provider: Any) -> None:
        self.owner: weakref.ref[object] = weakref.ref(owner)
        super().__init__(Signal.METRICS, given, options, Hooks(), meter_provider)

    def collectors(self) -> list[exit_hooks.Collect]:
        if (owner := self.owner()) is None or self.closed:
            return []
        # A forked child inherits its parent's uncollected deltas, and every child would report them again.
        delta = export.AggregationTemporality.DELTA in readers.preferences(owner)[0].values()
        if delta and not (self._built_here.get() or self.started):
            return []
        try:
            return [partial(_collect, one) for one in readers.all_readers() if readers.holds(one, owner)]
        except AttributeError:
            diagnostics.warn(
                "cannot find this SDK's metric readers, so the latest metrics are not sent; "
                "call MeterProvider.shutdown() before the process ends"
            )
            return []


def _collect(reader: Any, deadline: float) -> None:
    try:
        reader.collect(timeout_millis=max(deadline - clock.monotonic(), 0.0) * 1000)
    except Exception as error:
        diagnostics.warn(diagnostics.printable(f"collecting the last metrics raised {error!r}"))


def _watch_for_measurements() -> None:
    """A forked child has metrics of its own to drain once it has recorded one."""
    with suppress(AttributeError):
        for reader in readers.all_readers():
            readers.on_next_measurement(reader, exit_hooks.activate_metrics)


on_fork(after_in_child=_watch_for_measurements)
