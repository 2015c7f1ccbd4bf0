"""Merging the data points that a rule has made identical."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import Any

from batchproc import _native
from batchproc.otlp.requests import parse
from batchproc.signals import Signal

NO_RECORDED_VALUE = 1
MOST_BUCKETS = 320  # of an exponential histogram that a merge makes, as twice the SDKs' default


def merge_repeated_series(request: bytes) -> tuple[bytes, int]:
    """The request with one point for each series and time, and how many points went into others."""
    hashes = _native.series(request)
    if len(set(hashes)) == len(hashes):
        return request, 0
    message, merged = parse(Signal.METRICS, request), 0
    first: dict[object, Any] = {}
    for identity, kind, points in _metrics_of(message):
        repeats = []
        for index, point in enumerate(points):
            key = identity, _set_of(point.attributes), point.time_unix_nano
            if key in first:
                _merge(kind, first[key], point)
                repeats.append(index)
            else:
                first[key] = point
        merged += len(repeats)
        for index in reversed(repeats):
            del points[index]
    if not merged:
        return request, 0
    _prune(message)
    return message.SerializeToString(), merged


def _set_of(attributes: Any) -> frozenset[bytes]:
    return frozenset(pair.SerializeToString() for pair in attributes)


def _metrics_of(message: Any) -> Iterator[tuple[object, str, Any]]:
    for resource in message.resource_metrics:
        for scope in resource.scope_metrics:
            about = scope.scope
            source = (
                _set_of(resource.resource.attributes),
                about.name,
                about.version,
                _set_of(about.attributes),
            )
            for metric in scope.metrics:
                if kind := metric.WhichOneof("data"):
                    data = getattr(metric, kind)
                    how = getattr(data, "aggregation_temporality", 0), getattr(data, "is_monotonic", False)
                    yield (source, metric.name, metric.unit, kind, how), kind, data.data_points


def _prune(message: Any) -> None:
    def has_points(metric: Any) -> bool:
        return not (kind := metric.WhichOneof("data")) or bool(getattr(metric, kind).data_points)

    def keep(items: Any, wanted: Any) -> bool:
        for index in reversed([index for index, item in enumerate(items) if not wanted(item)]):
            del items[index]
        return bool(items)

    keep(message.resource_metrics, lambda one: keep(one.scope_metrics, lambda s: keep(s.metrics, has_points)))


def _merge(kind: str, into: Any, other: Any) -> None:
    if other.flags & NO_RECORDED_VALUE:
        return
    if kind == "gauge" or into.flags & NO_RECORDED_VALUE:  # the last value stands, as in an SDK's view
        into.CopyFrom(other)
        return
    starts = filter(None, (into.start_time_unix_nano, other.start_time_unix_nano))
    into.start_time_unix_nano = min(starts, default=0)
    if kind == "sum":
        total = sum(
            point.as_double if point.HasField("as_double") else point.as_int for point in (into, other)
        )
        fits = isinstance(total, int) and -(1 << 63) <= total < 1 << 63
        setattr(into, "as_int" if fits else "as_double", total)
    elif kind == "summary":  # quantiles cannot be added
        into.count, into.sum = _add(into.count, other.count), into.sum + other.sum
        into.ClearField("quantile_values")
    else:
        _merge_totals(into, other)
        (_merge_buckets if kind == "histogram" else _merge_exponential)(into, other)
    if kind != "summary":
        into.exemplars.extend(other.exemplars)


def _add(one: int, other: int) -> int:
    return min(one + other, (1 << 64) - 1)


def _merge_totals(into: Any, other: Any) -> None:
    measured = [point for point in (into, other) if point.count]
    for name, combine in (("sum", sum), ("min", min), ("max", max)):
        if measured and all(point.HasField(name) for point in measured):
            setattr(into, name, combine(getattr(point, name) for point in measured))
        elif measured:
            into.ClearField(name)
    into.count = _add(into.count, other.count)


def _merge_buckets(into: Any, other: Any) -> None:
    """Only the bounds that both have are kept, so the counts stay exact."""
    bounds = sorted({*into.explicit_bounds} & {*other.explicit_bounds})
    counts = [0] * (len(bounds) + 1)
    for point in (into, other):
        for upper, count in zip([*point.explicit_bounds, float("inf")], point.bucket_counts, strict=False):
            index = bisect_left(bounds, upper)
            counts[index] = _add(counts[index], count)
    into.explicit_bounds[:] = bounds
    into.bucket_counts[:] = counts if bounds or sum(counts) == into.count else []


def _merge_exponential(into: Any, other: Any) -> None:
    scale, sides = min(into.scale, other.scale), []
    for name in ("positive", "negative"):
        counts: Counter[int] = Counter()
        for point in (into, other):
            buckets = getattr(point, name)
            for index, count in enumerate(buckets.bucket_counts, buckets.offset):
                counts[index >> point.scale - scale] += count
        sides.append(+counts)
    coarser = 0
    while any(side and (max(side) >> coarser) - (min(side) >> coarser) >= MOST_BUCKETS for side in sides):
        coarser += 1
    for buckets, side in zip((into.positive, into.negative), sides, strict=True):
        buckets.offset = first = min(side, default=0) >> coarser
        totals = [0] * ((max(side) >> coarser) - first + 1 if side else 0)
        for index, count in side.items():
            totals[(index >> coarser) - first] = _add(totals[(index >> coarser) - first], count)
        buckets.bucket_counts[:] = totals
    into.scale, into.zero_count = max(scale - coarser, -(1 << 31)), _add(into.zero_count, other.zero_count)
    into.zero_threshold = max(into.zero_threshold, other.zero_threshold)
