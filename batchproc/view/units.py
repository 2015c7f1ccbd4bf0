"""Durations, times and numbers as people read them."""

import time

from batchproc.host import clock

_UNITS = (("ns", 1, 999.5), ("µs", 1e3, 999.5), ("ms", 1e6, 999.5), ("s", 1e9, 120), ("min", 60e9, 120))
_LONG_UNITS = (("h", 3600e9, 48), ("d", 86400e9, 999.5))


def duration(nanos: int) -> str:
    """Three significant digits, in at most eight characters if it is not negative."""
    for unit, length, below in _UNITS + _LONG_UNITS:
        if abs(count := nanos / length) < below:
            return f"{count:.3g} {unit}"
    return f"{nanos / (365.25 * 86400e9):.3g} y"


def time_of(nanos: int) -> str:
    """Local time, with the date unless that is today."""
    if not nanos:
        return "no time"
    local, today = time.localtime(nanos // 10**9), time.localtime(clock.time_ns() // 10**9)
    shown = time.strftime("%H:%M:%S" if local[:3] == today[:3] else "%Y-%m-%d %H:%M:%S", local)
    return f"{shown}.{nanos // 10**6 % 1000:03}"


def number(value: float) -> str:
    return (
        f"{value:,}"
        if isinstance(value, int)
        else f"{value:,.0f}"
        if 1e3 <= abs(value) < 1e15
        else f"{value:.4g}"
    )
