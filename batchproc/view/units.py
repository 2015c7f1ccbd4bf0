"""Durations, times and numbers as people read them."""

import time
from functools import lru_cache

from batchproc.host import clock

_UNITS = (  # each has its length in nanoseconds, and the count from which the next is used
    ("ns", 1, 999.5),
    ("µs", 1e3, 999.5),
    ("ms", 1e6, 999.5),
    ("s", 1e9, 120),
    ("min", 60e9, 120),
    ("h", 3600e9, 48),
    ("d", 86400e9, 999.5),
)


def duration(nanos: int) -> str:
    """Three significant digits, in at most eight characters."""
    for unit, length, below in _UNITS:
        if (count := nanos / length) < below:
            return f"{count:.3g} {unit}"
    return f"{nanos / (365.25 * 86400e9):.3g} y"


def time_of(nanos: int) -> str:
    """Local time, with the date unless that is today."""
    if not nanos:
        return "no time"
    return f"{_second(nanos // 10**9, clock.time_ns() // 10**9)}.{nanos // 10**6 % 1000:03}"


@lru_cache(maxsize=64)
def _second(second: int, now: int) -> str:
    local, today = time.localtime(second), time.localtime(now)
    return time.strftime("%H:%M:%S" if local[:3] == today[:3] else "%Y-%m-%d %H:%M:%S", local)


def number(value: float) -> str:
    return (
        f"{value:,}"
        if isinstance(value, int)
        else f"{value:,.0f}"
        if 1e3 <= abs(value) < 1e15
        else f"{value:.4g}"
    )
