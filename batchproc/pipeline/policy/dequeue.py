"""Which waiting batch goes next."""

from batchproc.host.clock import Clock
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, Pick

SERIAL_TURNS = 3
"""A backlog is over after this many newer batches in a row: one source's gets only every other turn."""
UNSEALED_NS = 2 * 10**9
"""The end of a backlog is still in the ring at recovery, and is sealed within this time."""


class DequeuePolicy:
    """Logs and metrics go oldest first, since backends refuse what falls behind its stream or series.

    Under a backlog of spans, errors go first, fresh data gets every other turn, and the oldest every eighth.
    """

    def __init__(self, signal: Signal, clock: Clock, *, oldest_first: bool) -> None:
        self._clock = clock
        self.oldest_first = oldest_first
        self._drains_serially = signal is Signal.LOGS
        self._turn = 0
        self._fresh_since = self._backlog_until = clock.time_ns()
        self._serial_turns = SERIAL_TURNS

    @property
    def one_at_a_time(self) -> bool:
        """Concurrent requests overtake each other, and those of a backlog of logs can be hours apart."""
        return self._drains_serially and self._serial_turns > 0

    def failed(self) -> None:
        self._fresh_since = self._clock.time_ns()

    def recovered(self) -> None:
        self._backlog_until, self._serial_turns = self._clock.time_ns() + UNSEALED_NS, SERIAL_TURNS

    def pick(self, *, probing: bool, closing: bool) -> Pick:
        if self.oldest_first or (self._turn % 8 == 7 and not closing and not probing):
            return Pick(any_priority=True)
        return Pick(since=self._fresh_since if self._turn % 2 and not probing else 0)

    def taken(self, batch: Batch, *, more_waiting: bool) -> None:
        self._turn = self._turn + 1 if more_waiting else 0
        self._serial_turns = SERIAL_TURNS if batch.created <= self._backlog_until else self._serial_turns - 1
