"""Which waiting batch goes next."""

from batchproc.otlp.signals import Signal
from batchproc.pipeline.policy.clock import Clock
from batchproc.stores.contract import Batch, Pick


class Order:
    """Logs and metrics go oldest first, since backends refuse what falls behind its stream or series.

    Under a backlog of spans, errors go first, fresh data gets every other turn, and the oldest every eighth.
    """

    def __init__(self, signal: Signal, clock: Clock, *, oldest_first: bool) -> None:
        self._clock = clock
        self.oldest_first = oldest_first
        self._drains_serially = signal is Signal.LOGS
        self.one_at_a_time = self._drains_serially
        """Concurrent requests overtake each other, and a backlog's can be hours apart."""
        self._turn = 0
        self._fresh_since = clock.wall_ns()

    def failed(self) -> None:
        """All that waits now is backlog."""
        self._fresh_since, self.one_at_a_time = self._clock.wall_ns(), self._drains_serially

    def pick(self, *, probing: bool, closing: bool) -> Pick:
        if self.oldest_first or (self._turn % 8 == 7 and not closing and not probing):
            return Pick(any_lane=True)
        return Pick(since=self._fresh_since if self._turn % 2 and not probing else 0)

    def taken(self, batch: Batch, *, more_waiting: bool) -> None:
        self._turn = self._turn + 1 if more_waiting else 0
        self.one_at_a_time = self._drains_serially and batch.created <= self._fresh_since
