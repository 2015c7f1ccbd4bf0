"""The clocks. They are read in C, so that a test's frozen time stops none of our timers or deadlines."""

from typing import NamedTuple

from batchproc._native import monotonic, time_ns

__all__ = ["Offsets", "expiry_cutoff", "monotonic", "time_ns"]

SMALLEST_STEP_NS = 10**9


class Offsets(NamedTuple):
    """The wall clock minus the monotonic clock, in nanoseconds. It changes when the wall clock is stepped."""

    earlier: int
    """The offset before the recent forward steps, which data from that time is dated by."""
    latest: int
    stepped_at: int
    """When the latest step was noticed, on the monotonic clock."""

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
