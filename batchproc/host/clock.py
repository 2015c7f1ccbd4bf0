"""The one source of time. The clocks are read in C, so a test's frozen time stops none of our timers."""

import random
from collections.abc import Callable
from typing import NamedTuple

from batchproc._native import monotonic, time_ns

__all__ = ["SYSTEM", "Clock", "Offsets", "expiry_cutoff", "monotonic", "time_ns"]

SMALLEST_STEP_NS = 10**9


class Clock(NamedTuple):
    """Time and chance as a value, so that a simulation can replace them."""

    monotonic: Callable[[], float]
    time_ns: Callable[[], int]
    random: Callable[[], float]


# The application may have seeded the shared generator, and forked workers must not retry in step.
SYSTEM = Clock(monotonic, time_ns, random.SystemRandom().random)


class Offsets(NamedTuple):
    """The wall clock minus the monotonic clock, in nanoseconds. It changes when the wall clock is stepped."""

    earlier: int  # the offset before the recent forward steps, which data from that time is dated by
    latest: int
    stepped_at: int  # when the latest step was noticed, on the monotonic clock

    @classmethod
    def now(cls) -> "Offsets":
        offset = time_ns() - int(monotonic() * 1e9)
        return cls(offset, offset, 0)

    def updated(self, max_age: float) -> "Offsets":
        """A step is forgotten once all the data from before it has reached *max_age* seconds."""
        offset, now = self.now().latest, int(monotonic() * 1e9)
        if offset > self.latest + SMALLEST_STEP_NS:
            return Offsets(self.earlier, offset, now)
        if self.stepped_at and now - self.stepped_at < max_age * 1e9:
            return Offsets(min(self.earlier, offset), offset, self.stepped_at)
        return Offsets(offset, offset, 0)

    def cutoff(self, max_age: float) -> int:
        """The wall time before which data is surely older than *max_age* seconds."""
        return self.earlier + int(max(monotonic() - max_age, -1e10) * 1e9)


_at_start = Offsets.now()
_offsets: dict[float, Offsets] = {}


def expiry_cutoff(max_age: float) -> int:
    """`Offsets.cutoff`, allowing for the steps that this process has seen."""
    offsets = _offsets[max_age] = _offsets.get(max_age, _at_start).updated(max_age)
    return offsets.cutoff(max_age)
