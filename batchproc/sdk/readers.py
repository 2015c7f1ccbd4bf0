"""Finding the SDK's metric readers that feed one of our exporters, so that a drain can collect from them."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality

from batchproc import _native
from batchproc.host import clock, diagnostics

if TYPE_CHECKING:
    from batchproc.sdk.metrics import MetricExporter

Collect = Callable[[float], None]
"""Collects from one reader into its exporter, by a deadline. It never raises."""

WRAPPER_DEPTH = 3


def feeding(ref: "weakref.ref[MetricExporter]", made_in_generation: int) -> list[Collect]:
    if (exporter := ref()) is None:
        return []
    # A forked child inherits its parent's uncollected deltas, and every child would report them again.
    delta = AggregationTemporality.DELTA in (exporter._preferred_temporality or {}).values()
    if delta and made_in_generation != _native.fork_generation() and not exporter._delivery.pipeline:
        return []
    try:
        # Copying the set inside the WeakSet is atomic, so the SDK's lock is not needed.
        registered: Any = MeterProvider._all_metric_readers
        readers = [reader for weak in registered.data.copy() if (reader := weak())]
    except AttributeError:
        diagnostics.warn(
            "cannot find this SDK's metric readers, so the latest metrics are not sent; "
            "call MeterProvider.shutdown() before the process ends"
        )
        return []
    return [partial(_collect, reader) for reader in readers if _holds(reader, exporter, WRAPPER_DEPTH)]


def _holds(holder: object, exporter: object, depth: int) -> bool:
    """Whether the exporter is an attribute of the holder, or of an exporter that wraps it there."""
    parts = list(getattr(holder, "__dict__", {}).values())
    return any(
        part is exporter or (depth and hasattr(type(part), "export") and _holds(part, exporter, depth - 1))
        for part in parts
    )


def _collect(reader: Any, deadline: float) -> None:
    try:
        reader.collect(timeout_millis=max(deadline - clock.monotonic(), 0.0) * 1000)
    except Exception as error:
        diagnostics.warn(diagnostics.printable(f"collecting the last metrics raised {error!r}"))
