"""A metric's data points in a few words."""

from typing import Any

from batchproc.view.units import number

_DELTA = 1
_NO_RECORDED_VALUE = 1


def points_of(metric: Any) -> list[Any]:
    """The points that have a value. Of a series' points only the latest counts, unless they are deltas."""
    if not (kind := metric.WhichOneof("data")):
        return []
    data = getattr(metric, kind)
    points = [point for point in data.data_points if not point.flags & _NO_RECORDED_VALUE]
    if len(points) < 2 or getattr(data, "aggregation_temporality", 0) == _DELTA:
        return points
    points.sort(key=lambda point: point.time_unix_nano)
    return list({_series(point): point for point in points}.values())


def _series(point: Any) -> frozenset[bytes]:
    return frozenset(attribute.SerializeToString() for attribute in point.attributes)


def summary(metric: Any, points: list[Any]) -> str:
    """The total of a sum, the range of a gauge, or the count, mean and maximum of a distribution."""
    if not points:
        return "no value"
    unit = "" if metric.unit in ("", "1") or metric.unit.startswith("{") else f" {metric.unit[:20]}"
    kind = metric.WhichOneof("data")
    if kind in ("sum", "gauge"):
        values = [point.as_int if point.HasField("as_int") else point.as_double for point in points]
        shown = [sum(values)] if kind == "sum" else sorted({min(values), max(values)})
        text = " to ".join(map(number, shown)) + unit
    else:
        text = _distribution(points, unit, is_summary=kind == "summary")
    series = len(set(map(_series, points)))
    return f"{text} ({series:,} series)" if series > 1 else text


def _distribution(points: list[Any], unit: str, *, is_summary: bool) -> str:
    count = sum(point.count for point in points)
    parts, filled = [f"count {count:,}"], [point for point in points if point.count]
    if filled and (is_summary or all(point.HasField("sum") for point in filled)):
        parts.append(f"mean {number(sum(point.sum for point in filled) / count)}{unit}")
    if filled and not is_summary and all(point.HasField("max") for point in filled):
        parts.append(f"max {number(max(point.max for point in filled))}{unit}")
    return ", ".join(parts)
