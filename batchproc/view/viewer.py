"""Takes requests, and writes each trace when it is due."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

from batchproc.signals import Signal
from batchproc.view import notes, reading
from batchproc.view.choice import Choice
from batchproc.view.held import Held, Part
from batchproc.view.screen import Screen
from batchproc.view.waterfall import Waterfall

TICK_SECONDS = 0.1
_LINES_PER_WRITE = 100


class Viewer:
    """One thread at a time may use it. *now* is in seconds, on any clock. `Held` explains the limit."""

    def __init__(
        self, screen: Screen, write: Callable[[str], None], choice: Choice, max_bytes: float, *, spills: bool
    ) -> None:
        self._screen, self._write, self._choice = screen, write, choice
        self._held = Held(max_bytes, spills=spills, errors=choice.errors, slow_nanos=choice.slow_nanos)
        self._next_tick = -math.inf
        self._after_logs = False
        self.has_drawn = False

    @property
    def is_waiting(self) -> bool:
        return self._held.is_waiting

    def add(self, signal: Signal, payload: bytes, now: float) -> None:
        """Raises ValueError if the request is invalid, and `AmbiguousId`."""
        for found in reading.read(signal, payload, self._choice):
            if None in found:
                loose = self._choice.outside_traces(found.pop(None))
                found |= {None: loose} if loose.logs or loose.metrics else {}
            self._held.add(found, now)

    def tick(self, now: float) -> None:
        """Draw what is due. Call it every `TICK_SECONDS` while `is_waiting`."""
        if not self.is_waiting or (now < self._next_tick and not self._held.needs_trimming):
            return
        self._screen.measure()
        for part in self._held.release(now):
            lines = self._lines(part)
            while some := list(islice(lines, _LINES_PER_WRITE)):
                self._write("\n".join(some) + "\n")
        self._next_tick = now + TICK_SECONDS / 2

    def make_room(self, now: float) -> None:
        """Draw what the size limit requires. Call it after each request, unless `tick` is called then."""
        if self._held.needs_trimming:
            self.tick(now)

    def finish(self) -> None:
        """Draw all that is held. Later calls do nothing."""
        if self._next_tick != math.inf:
            self.tick(math.inf)

    def close(self) -> None:
        self._held.close()

    def _lines(self, part: Part) -> Iterator[str]:
        """A blank line comes between any two things, except logs."""
        are_logs = part.trace_id is None and not part.records.metrics
        if part.trace_id is not None:
            lines = Waterfall(self._screen, part).lines()
        elif are_logs:
            lines = notes.logs(self._screen, part.records.logs)
        else:
            lines = notes.metrics(self._screen, part.records.metrics)
        if (first := next(lines, None)) is None:
            return
        if self.has_drawn and not (are_logs and self._after_logs):
            yield ""
        self.has_drawn, self._after_logs = True, are_logs
        yield first
        yield from lines
