"""The callers that wait for their records to be settled."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from batchproc.host import clock
from batchproc.host.threads import Mutex
from batchproc.otlp.sender import Target
from batchproc.pipeline.builder import Builder
from batchproc.pipeline.giving_up import Flush, Rule, Wait, earlier_wait, note_given_up
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.decisions import Status
from batchproc.pipeline.result_handler import Demand
from batchproc.pipeline.workers import Pool
from batchproc.wal.contract import Storage

RECOVERED_SECONDS = 0.4
"""How long all of a pipeline's callers together wait for data that was recovered from other processes."""
IN_TRANSIT_SECONDS = 1.0


@dataclass(eq=False, repr=False)
class Flushes:
    """`request` and `has_requests` take no lock. The other methods take `_mutex`, before the builder's."""

    _target: Target
    _storage: Storage
    _ledger: Ledger
    _builder: Builder
    _pool: Pool
    _limits: Limits
    _status: Callable[[], Status]
    _rule: Rule

    def __post_init__(self) -> None:
        self._store, self._wal = self._storage
        self._mutex = Mutex()
        self._requests: deque[Flush] = deque()
        self._waiting: list[Flush] = []
        self._pending_since = -math.inf
        self._recovered_until = math.inf

    def request(self, flush: Flush) -> None:
        self._requests.append(flush)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def admit(self) -> int:
        """Take up new requests. Returns the sequence number below which callers wait for records."""
        with self._mutex:
            while self._requests:
                self._waiting.append(flush := self._requests.popleft())
                if flush.final:
                    flush.continues = earlier_wait(self._target, flush.started)
                self._shorten_backoff(flush.started)
            for flush in self._waiting:
                if flush.sequence is None:
                    flush.sequence = self._builder.next_sequence()
                if flush.sequence is None and clock.monotonic() > flush.started + IN_TRANSIT_SECONDS:
                    # The caller may be a signal handler, which has interrupted the encoding of that record.
                    flush.sequence, flush.complete = self._builder.state().next, False
            return max([flush.sequence or 0 for flush in self._waiting], default=0)

    def resolve(self) -> float:
        """Wake the callers that are done. Returns when to look again."""
        with self._mutex:
            if not self._waiting:
                return math.inf
            now, settled_below = clock.monotonic(), self._builder.settled_below()
            recovered_until = self._waits_for_recovered_until(now)
            soonest, waiting, own_first = math.inf, [], False
            for flush in self._waiting:
                if flush.sequence is None:
                    end, soonest = flush.deadline, now + 0.001
                elif settled_below >= flush.sequence:
                    flush.drained = flush.complete
                    end = min(flush.deadline, recovered_until)
                else:
                    end = self._gives_up_at(flush, flush.sequence, now)
                    if self._limits.oldest_first and now < recovered_until:  # recovered data goes first
                        soonest = min(soonest, recovered_until)
                    else:
                        own_first = self._ledger.orphaned > 0
                if end > now:
                    soonest = min(soonest, end)
                    waiting.append(flush)
                    continue
                if flush.final:  # here, or a worker could lease another batch before the builder wakes
                    self._pool.halt()
                flush.done.set()
            self._waiting = waiting
            self._pool.demand = Demand(self._pending_since, own_first) if waiting else Demand()
            return soonest

    def fail_all(self) -> None:
        with self._mutex:
            while self._requests or self._waiting:
                (self._requests or self._waiting).pop().done.set()

    def _shorten_backoff(self, since: float) -> None:
        self._pending_since = max(self._pending_since, since)
        self._pool.demand = self._pool.demand._replace(flush_pending_since=self._pending_since)
        if self._builder.usage.batches:
            self._pool.wake()

    def _waits_for_recovered_until(self, now: float) -> float:
        """Without this wait, a backlog that only short scripts recover would never be sent."""
        if not (self._wal.recovering or self._ledger.orphaned) or self._status().backing_off:
            return now
        if self._ledger.orphaned:
            self._recovered_until = min(self._recovered_until, now + RECOVERED_SECONDS)
        return min(self._recovered_until, self._waiting[0].started + RECOVERED_SECONDS)

    def _gives_up_at(self, flush: Flush, sequence: int, now: float) -> float:
        unsealed = self._builder.state().first < sequence
        wait = Wait(
            flush,
            safe=not flush.final or (self._store.location is not None and not self._wal.lacks_segments),
            newest_data_at=flush.started if unsealed else min(self._builder.sealed_at, flush.started),
            oldest_attempt=self._pool.oldest_attempt if self._pool.sending else None,
            timeout=self._target.timeout,
            status=self._status(),
        )
        until, attempt_at = self._rule(wait, now)
        if attempt_at is not None and self._pending_since < attempt_at:
            self._shorten_backoff(attempt_at)
        if (end := min(flush.deadline, until)) <= now and flush.final:
            note_given_up(self._target, min(flush.started, flush.continues), now)
        return end
