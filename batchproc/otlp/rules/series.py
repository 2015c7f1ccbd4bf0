"""Merging the data points that a rule has made identical."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from batchproc import _native
from batchproc.otlp.requests import parse
from batchproc.signals import Signal

NO_RECORDED_VALUE = 1
MOST_BUCKETS = 320  # of an exponential histogram that a merge makes, as twice the SDKs' default


def repeats_series(request: bytes) -> bool:
    """It may also be true of one series under two resources or scopes."""
    return len(set(hashes := _native.series(request))) < len(hashes)


def without_copies(request: bytes) -> tuple[bytes, int, bool]:
    """The request with only the last point of each series and time, as when it holds a retry.

    Also how many points went, and whether a series still has several.
    """
    message = parse(Signal.METRICS, request)
    groups = _groups(message, by_time=True)
    several = len({series for series, _ in groups}) < len(groups)
    return *_keep_one_of_each(message, groups, lambda _, points: points[-1]), several


def merged(request: bytes, *, by_time: bool) -> tuple[bytes, int]:
    """The request with one point for each series, or each series and time, and how many went into others."""
    message = parse(Signal.METRICS, request)
    return _keep_one_of_each(message, _groups(message, by_time=by_time), _merge)


class _Member(NamedTuple):
    kind: str
    siblings: Any  # its metric's points
    position: int


def _groups(message: Any, *, by_time: bool) -> dict[tuple[object, int], list[_Member]]:
    groups: dict[tuple[object, int], list[_Member]] = {}
    for identity, kind, points in _metrics_of(message):
        for index, point in enumerate(points):
            key = (identity, _set_of(point.attributes)), point.time_unix_nano * by_time
            groups.setdefault(key, []).append(_Member(kind, points, index))
    return groups


def _keep_one_of_each(
    message: Any, groups: dict[Any, list[_Member]], choose: Callable[[str, list[Any]], Any]
) -> tuple[bytes, int]:
    gone: dict[int, tuple[Any, set[int]]] = {}
    for first, *others in (members for members in groups.values() if len(members) > 1):
        points = [one.siblings[one.position] for one in (first, *others)]
        points[0].CopyFrom(choose(first.kind, points))
        for other in others:
            gone.setdefault(id(other.siblings), (other.siblings, set()))[1].add(other.position)
    for siblings, positions in gone.values():
        _keep(siblings, [index not in positions for index in range(len(siblings))])
    for resource in message.resource_metrics:
        for scope in resource.scope_metrics:
            kinds = [(metric, metric.WhichOneof("data")) for metric in scope.metrics]
            _keep(scope.metrics, [not kind or getattr(metric, kind).data_points for metric, kind in kinds])
        _keep(resource.scope_metrics, [scope.metrics for scope in resource.scope_metrics])
    _keep(message.resource_metrics, [resource.scope_metrics for resource in message.resource_metrics])
    return message.SerializeToString(), sum(len(positions) for _, positions in gone.values())


def _keep(items: Any, wanted: list[Any]) -> None:
    if not all(wanted):
        kept = [item for item, stays in zip(items, wanted, strict=True) if stays]
        del items[:]
        items.extend(kept)


def _set_of(attributes: Any) -> frozenset[bytes]:
    return frozenset(pair.SerializeToString() for pair in attributes)


def _metrics_of(message: Any) -> Iterator[tuple[int, str, Any]]:
    """Each metric's identity as a number, which is quick to compare, its kind and its points."""
    known: dict[object, int] = {}

    def number(*parts: object) -> int:
        return known.setdefault(parts, len(known))

    for resource in message.resource_metrics:
        origin = number(_set_of(resource.resource.attributes))
        for scope in resource.scope_metrics:
            source = number(origin, scope.scope.name, scope.scope.version, _set_of(scope.scope.attributes))
            for metric in scope.metrics:
                if kind := metric.WhichOneof("data"):
                    data = getattr(metric, kind)
                    how = getattr(data, "aggregation_temporality", 0), getattr(data, "is_monotonic", False)
                    yield number(source, metric.name, metric.unit, kind, how), kind, data.data_points


def _merge(kind: str, points: list[Any]) -> Any:
    recorded = [point for point in points if not point.flags & NO_RECORDED_VALUE]
    latest = max(reversed(recorded or points), key=lambda point: point.time_unix_nano)
    if kind == "gauge" or len(recorded) < 2:  # the last value stands, as in an SDK's view
        return latest
    total = type(latest)(attributes=latest.attributes, time_unix_nano=latest.time_unix_nano)
    total.start_time_unix_nano = min(filter(None, (one.start_time_unix_nano for one in recorded)), default=0)
    if kind == "summary":  # quantiles cannot be added
        total.count, total.sum = _count(one.count for one in recorded), sum(one.sum for one in recorded)
        return total
    total.exemplars.extend(exemplar for one in recorded for exemplar in one.exemplars)
    if kind == "sum":
        value = sum(one.as_double if one.HasField("as_double") else one.as_int for one in recorded)
        setattr(
            total,
            "as_int" if isinstance(value, int) and -(1 << 63) <= value < 1 << 63 else "as_double",
            value,
        )
        return total
    total.count = _count(one.count for one in recorded)
    measured = [one for one in recorded if one.count]
    for name, combine in (("sum", sum), ("min", min), ("max", max)):
        if measured and all(one.HasField(name) for one in measured):
            setattr(total, name, combine(getattr(one, name) for one in measured))
    (_add_buckets if kind == "histogram" else _add_exponential_buckets)(total, recorded)
    return total


def _count(counts: Iterable[int]) -> int:
    return min(sum(counts), (1 << 64) - 1)


def _add_buckets(total: Any, points: list[Any]) -> None:
    """Only the bounds that all have are kept, so the counts stay exact."""
    bounds = sorted(set.intersection(*({*point.explicit_bounds} for point in points)))
    counts = [0] * (len(bounds) + 1)
    for point in points:
        for upper, count in zip([*point.explicit_bounds, float("inf")], point.bucket_counts, strict=False):
            counts[bisect_left(bounds, upper)] += count
    if sum(counts) == total.count:
        total.explicit_bounds[:], total.bucket_counts[:] = bounds, counts


def _add_exponential_buckets(total: Any, points: list[Any]) -> None:
    scale, coarser = min(point.scale for point in points), 0
    sides: dict[str, Counter[int]] = {"positive": Counter(), "negative": Counter()}
    for point, name in product(points, sides):
        buckets = getattr(point, name)
        for index, count in enumerate(buckets.bucket_counts, buckets.offset):
            sides[name][index >> point.scale - scale] += count
    ranges = {name: (min(side), max(side)) for name, side in sides.items() if side}
    for low, high in ranges.values():
        while (high >> coarser) - (low >> coarser) >= MOST_BUCKETS or high >> coarser >= 1 << 31:
            coarser += 1
    for name, (low, high) in ranges.items():
        counts = [0] * ((high >> coarser) - (low >> coarser) + 1)
        for index, count in sides[name].items():
            counts[(index >> coarser) - (low >> coarser)] += count
        buckets = getattr(total, name)
        buckets.offset, buckets.bucket_counts[:] = low >> coarser, [_count([count]) for count in counts]
    total.scale, total.zero_count = max(scale - coarser, -(1 << 31)), _count(one.zero_count for one in points)
    total.zero_threshold = max(one.zero_threshold for one in points)
