"""Callers that wait for what they handed us, and when they stop waiting."""

import math
from collections import deque

from batchproc.host import clock
from batchproc.host.threads import Latch
from batchproc.otlp.sender import Verdict
from batchproc.pipeline.builder import Builder
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.policy.decisions import Policy
from batchproc.pipeline.workers import Pool
from batchproc.stores.contract import Store

PATIENCE = 7.0
"""Seconds of failure after which a flush gives up, as the stock exporters do."""
DENIED_PATIENCE = 0.5
"""The same, after an answer that the stock exporters do not retry, if giving up loses nothing."""
ADOPTED_PATIENCE = 1.0


class Flush:
    def __init__(self, deadline: float, patience: float = PATIENCE, *, final: bool = False) -> None:
        self.deadline = deadline
        self.patience = patience
        self.final = final
        self.started = clock.monotonic()
        self.mark: int | None = None
        self.done = Latch()
        self.drained = False
        """All that was pending at the start has been settled, one way or another."""


class Flushes:
    """Any thread may append to `requests`. The pipeline's mutex guards the rest."""

    def __init__(
        self, builder: Builder, ledger: Ledger, store: Store, pool: Pool, policy: Policy, overdue: float
    ) -> None:
        """An attempt that we cannot time out is *overdue* after that many seconds."""
        self._builder = builder
        self._ledger = ledger
        self._store = store
        self._pool = pool
        self._policy = policy
        self._overdue = overdue
        self._waiting: list[Flush] = []
        self.requests: deque[Flush] = deque()

    def admit(self) -> int:
        """Take up new requests. Returns the number below which someone waits for the ring's records."""
        if self.requests:
            while self.requests:
                self._waiting.append(self.requests.popleft())
            self._pool.hurried_since = self._waiting[-1].started
            if self._builder.usage.batches:
                self._pool.wake()
        for flush in self._waiting:
            if flush.mark is None:
                flush.mark = self._builder.mark()
        return max([flush.mark or 0 for flush in self._waiting], default=0)

    def resolve(self) -> float:
        """Wake the callers that are done. Returns when to look again."""
        if not self._waiting:
            return math.inf
        now = clock.monotonic()
        settled_below = min(self._builder.state().first, self._ledger.oldest_ticket())
        # A shared backlog is the fleet's to drain: we only finish the attempts that we have begun.
        adopted = self._store.adopting or (self._ledger.adopted > 0 and not self._store.shared)
        soonest, waiting = math.inf, []
        for flush in self._waiting:
            if flush.mark is None:
                end, soonest = flush.deadline, now + 0.001
            elif settled_below >= flush.mark:
                flush.drained = not adopted
                end = min(flush.deadline, flush.started + ADOPTED_PATIENCE) if adopted else now
            else:
                end = min(flush.deadline, self._gives_up_at(flush))
            if end > now:
                soonest = min(soonest, end)
                waiting.append(flush)
                continue
            if flush.final:
                self._pool.halt()
            flush.done.set()
        self._waiting = waiting
        if not waiting:
            self._pool.hurried_since = None
        return soonest

    def _gives_up_at(self, flush: Flush) -> float:
        if not self._pool.sending:
            denied = self._policy.last_failure.verdict in (Verdict.DENIED, Verdict.REFUSED)
            stays = not flush.final or self._store.location is not None
            brief = denied and stays and self._policy.destination.pauses > 0
            return self._policy.hopeless_at(flush.started, DENIED_PATIENCE if brief else flush.patience)
        # Giving up costs a flush nothing, but costs a shutdown the data.
        return self._pool.oldest_attempt + max(self._overdue, PATIENCE if flush.final else 0.0)

    def fail_all(self) -> None:
        while self.requests:
            self._waiting.append(self.requests.popleft())
        for flush in self._waiting:
            flush.done.set()
        self._waiting = []
