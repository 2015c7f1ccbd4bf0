"""Makes the same measurements on stock code and on the fast path, and compares what is collected."""

import contextvars
import threading
import weakref
from collections.abc import Iterator
from random import Random
from typing import Any

from opentelemetry import trace

from batchproc._native import Snapshot
from batchproc.internals.accelerator import instruments
from batchproc.internals.accelerator.api import KEY, Api
from batchproc.internals.accelerator.probing import describe, require_same, with_globals
from batchproc.internals.inspection import Inspection

# The first few only teach the fast path its series. The rest lie on, between and beyond the boundaries.
_AMOUNTS = (1, 1, 1, 1, 5, 5.5, 0, 0.1, 20_000, 7, 7.5, 1)


def probe(api: Api) -> None:
    """Raises if the fast path would differ."""
    require_same(*(contextvars.Context().run(lambda one=one: dict(_program(one))) for one in (None, api)))


def _program(api: Api | None) -> Iterator[tuple[str, object]]:
    """It runs on stock code unless it is given the *api*."""
    from opentelemetry.sdk import metrics
    from opentelemetry.sdk.metrics import export, view
    from opentelemetry.sdk.resources import Resource

    random, simple = Random(0), metrics.SimpleFixedSizeExemplarReservoir
    own_draws = {"_find_bucket_index": with_globals(simple._find_bucket_index, randrange=random.randrange)}
    uniform = type("Uniform", (simple,), own_draws)
    delta: Any = dict.fromkeys(instruments.METHODS, export.AggregationTemporality.DELTA)
    readers = [export.InMemoryMetricReader(), export.InMemoryMetricReader(delta)]
    sums = view.View(
        instrument_name="sum*", attribute_keys={"a"}, exemplar_reservoir_factory=lambda _: uniform
    )
    # The SDK may be logging under its class's lock, and a handler may be making the measurement.
    unshared = {"_all_metric_readers_lock": threading.Lock(), "_all_metric_readers": weakref.WeakSet[Any]()}
    provider = type("Private", (metrics.MeterProvider,), unshared)(
        readers,
        Resource.get_empty(),
        metrics.TraceBasedExemplarFilter(),
        shutdown_on_exit=False,
        views=[sums],
    )
    meter = provider.get_meter("probe")
    calls = [meter.create_counter("sum").add, meter.create_histogram("histogram").record]
    calls.append(meter.create_up_down_counter("sum_or_difference").add)
    for call in calls:
        instrument = call.__self__
        vars(instrument)[KEY] = Snapshot()
        call(0)  # which gives it its views, on which a plan depends
        if api:
            details = instruments.details_of(inspection := Inspection(), instrument, uniform)
            details = details._replace(sightings_to_learn=2)
            own = api._replace(getrandbits=random.getrandbits)
            vars(instrument)[KEY] = instruments.plan_of(inspection, instrument, own, details)

    for number, amount in enumerate(_AMOUNTS, 1):
        span = trace.NonRecordingSpan(trace.SpanContext(1, number, False, trace.TraceFlags(number % 5 > 0)))
        with trace.use_span(span):
            for call, sign in zip(calls, (1, 1, -1), strict=True):
                call(sign * amount, {"a": 1, "b": "filtered"})
    for name, reader in zip(("cumulative", "delta"), readers, strict=True):
        data: Any = reader.get_metrics_data()
        ours = [one.metrics for one in data.resource_metrics[0].scope_metrics if one.scope.name == "probe"]
        yield f"what a {name} reader collects", describe(ours)
    provider.shutdown()
