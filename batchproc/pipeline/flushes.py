"""Callers that wait for what they handed us, and when they stop waiting."""

import math
from collections import deque

from batchproc.host import clock
from batchproc.host.threads import Latch
from batchproc.otlp.sender import Target
from batchproc.pipeline.builder import Builder
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.patience import Patience, earlier_wait, note_given_up, retry_seconds
from batchproc.pipeline.policy.decisions import Policy
from batchproc.pipeline.workers import Pool
from batchproc.stores.contract import Store

ADOPTED_SECONDS = 0.4
"""How long all of a pipeline's callers together wait for other processes' data."""
ANSWER_SECONDS = 1.0
"""The least that a caller waits for an answer that the stock processor would not wait for."""
ANSWER_SHARE = 0.4
"""The part of a drain that it waits for such an answer."""
PROBE_SECONDS = 0.2
"""The wait for an answer from a destination that is known to be failing."""
EXPORTER_SECONDS = 7.0
"""The least that a shutdown waits for another exporter, whose retries we cannot see."""
IN_TRANSIT_SECONDS = 1.0


class Flush:
    def __init__(self, deadline: float, patience: Patience = Patience.STOCK, *, final: bool = False) -> None:
        self.deadline = deadline
        self.patience = patience
        self.final = final
        self.started = clock.monotonic()
        self.earlier_wait = math.inf
        """When another pipeline's shutdown began the wait for this server that this one continues."""
        self.mark: int | None = None
        self.complete = True
        """The mark covers every record that was received before the start."""
        self.done = Latch()
        self.drained = False
        """All of this process's records that were pending at the start are settled, one way or another."""


class Flushes:
    """Any thread may append to `requests`. The pipeline's mutex guards the rest."""

    def __init__(
        self,
        builder: Builder,
        ledger: Ledger,
        store: Store,
        pool: Pool,
        policy: Policy,
        target: Target,
        limits: Limits,
    ) -> None:
        self._builder = builder
        self._ledger = ledger
        self._store = store
        self._pool = pool
        self._policy = policy
        self._target = target
        self._limits = limits
        self._waiting: list[Flush] = []
        self._adopted_until = math.inf
        self.requests: deque[Flush] = deque()

    def admit(self) -> int:
        """Take up new requests. Returns the number below which someone waits for the ring's records."""
        if self.requests:
            while self.requests:
                self._waiting.append(flush := self.requests.popleft())
                if flush.final:
                    flush.earlier_wait = earlier_wait(self._target, flush.started)
            self._pool.hurried_since = self._waiting[-1].started
            if self._builder.usage.batches:
                self._pool.wake()
        for flush in self._waiting:
            if flush.mark is None:
                flush.mark = self._builder.mark()
            if flush.mark is None and clock.monotonic() > flush.started + IN_TRANSIT_SECONDS:
                # The caller may be a signal handler, which has interrupted the encoding of that record.
                flush.mark, flush.complete = self._builder.state().next, False
        return max([flush.mark or 0 for flush in self._waiting], default=0)

    def resolve(self) -> float:
        """Wake the callers that are done. Returns when to look again."""
        if not self._waiting:
            return math.inf
        now = clock.monotonic()
        settled_below = min(self._builder.state().first, self._ledger.oldest_ticket())
        adopted_until = self._waits_for_adopted_until(now)
        soonest, waiting, own_first = math.inf, [], False
        for flush in self._waiting:
            if flush.mark is None:
                end, soonest = flush.deadline, now + 0.001
            elif settled_below >= flush.mark:
                flush.drained = flush.complete
                end = min(flush.deadline, adopted_until)
            else:
                end = min(flush.deadline, self._gives_up_at(flush, now))
                if self._limits.oldest_first and now < adopted_until:  # order is kept while that is cheap
                    soonest = min(soonest, adopted_until)
                else:
                    own_first = self._ledger.adopted > 0 and not self._store.shared
                if end <= now and flush.final and self._limits.encodes:
                    note_given_up(self._target, min(flush.started, flush.earlier_wait), now)
            if end > now:
                soonest = min(soonest, end)
                waiting.append(flush)
                continue
            if flush.final:
                self._pool.halt()
            flush.done.set()
        self._waiting, self._pool.own_first = waiting, own_first
        if not waiting:
            self._pool.hurried_since = None
        return soonest

    def _waits_for_adopted_until(self, now: float) -> float:
        """Without this wait, a backlog that only short scripts inherit would never be sent."""
        # A shared backlog is the fleet's to drain: we only finish the attempts that we have begun.
        adopted = self._store.adopting or (self._ledger.adopted > 0 and not self._store.shared)
        if not adopted or self._policy.destination.pauses:
            return now
        if self._ledger.adopted:
            self._adopted_until = min(self._adopted_until, now + ADOPTED_SECONDS)
        return min(self._adopted_until, self._waiting[0].started + ADOPTED_SECONDS)

    def _gives_up_at(self, flush: Flush, now: float) -> float:
        """When the caller stops waiting, or when that must be decided again."""
        policy, pool = self._policy, self._pool
        if not self._limits.encodes:
            if pool.sending:  # giving up costs a flush nothing, but costs a shutdown the data
                return pool.oldest_attempt + max(self._target.timeout, EXPORTER_SECONDS * flush.final)
            return policy.hopeless_at(flush.started, EXPORTER_SECONDS)
        safe = not flush.final or (self._store.location is not None and not self._store.exposed)
        continued = (
            flush.earlier_wait if safe and policy.destination.accepted_at < flush.started else math.inf
        )
        if pool.sending:
            return self._abandons_attempt_at(flush, continued) if safe else math.inf
        if (began := policy.failing_since) is None:
            return math.inf
        seconds = retry_seconds(
            flush.patience,
            self._target.timeout,
            policy.last_failure,
            safe=safe,
            paused=policy.destination.pauses > 0,
        )
        # At a shutdown the newest data gets all its retries, unless it is stored and the outage is long.
        if flush.final and not (safe and began + seconds < flush.started):
            began = max(began, self._newest_data_at(flush))
        last_attempt = max(min(began, continued) + seconds, flush.started)
        if policy.destination.held_until > max(last_attempt, flush.started + seconds):
            return now
        if now < last_attempt:
            return last_attempt
        if policy.failed_at >= last_attempt:
            return now
        if (pool.hurried_since or 0.0) < last_attempt:
            pool.hurried_since = last_attempt
            pool.wake()
        return math.inf if policy.destination.failing else last_attempt + ANSWER_SECONDS

    def _abandons_attempt_at(self, flush: Flush, continued: float) -> float:
        """The stock exporters give each batch one timeout, however many attempts it takes."""
        failing_since, timeout = self._policy.failing_since, self._target.timeout
        attempt = max(self._pool.oldest_attempt, flush.started)
        if flush.patience is Patience.NONE:
            if self._policy.destination.pauses:
                return attempt + PROBE_SECONDS
            return attempt + max(ANSWER_SECONDS, (flush.deadline - flush.started) * ANSWER_SHARE)
        began = math.inf if failing_since is None else max(failing_since, self._newest_data_at(flush))
        return max(min(began, continued) + timeout, attempt + PROBE_SECONDS)

    def _newest_data_at(self, flush: Flush) -> float:
        """When the stock processor would have begun to export the last of the caller's records."""
        unsealed = self._builder.state().first < (flush.mark or 0)
        return flush.started if unsealed else min(self._builder.sealed_at, flush.started)

    def fail_all(self) -> None:
        while self.requests:
            self._waiting.append(self.requests.popleft())
        for flush in self._waiting:
            flush.done.set()
        self._waiting = []
