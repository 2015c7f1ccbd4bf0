"""Leasing batches from the store, and carrying out the policy's decisions on them."""

from typing import NamedTuple

from batchproc.host import diagnostics
from batchproc.host.clock import Clock
from batchproc.host.threads import Mutex
from batchproc.otlp.sender import ALL_BLOCKED, EXPORTER, ExportResult, Outcome, Target
from batchproc.pipeline.ledger import DEAD_LETTERED, Ledger
from batchproc.pipeline.policy.decisions import Policy
from batchproc.pipeline.policy.preparing import Attempt, GiveUp, Requeue
from batchproc.stores.contract import Batch, Store

MOST_EXPIRIES = 5  # crashes and store outages also expire the leases of good batches, so allow several
BLOCKED_SECONDS = 5.0


class Demand(NamedTuple):
    """What the callers that wait for a flush need from the workers."""

    flush_pending_since: float | None = None
    own_first: bool = False  # this process's batches go ahead of recovered ones


class ResultHandler:
    """`_mutex` guards the policy, and is never held while the store is called. `status` needs no lock."""

    def __init__(self, target: Target, store: Store, ledger: Ledger, policy: Policy, clock: Clock) -> None:
        self._target = target
        self._store = store
        self._ledger = ledger
        self._policy = policy
        self._opened = clock.time_ns()
        self._log = diagnostics.Throttle()
        self._mutex = Mutex()
        self.status = policy.status()

    def one_at_a_time(self) -> bool:
        with self._mutex:
            return self._policy.one_at_a_time

    def opens_at(self, flush_pending_since: float | None) -> float:
        """When the next batch may be leased."""
        with self._mutex:
            return self._policy.opens_at(flush_pending_since)

    def end_pause(self) -> None:
        with self._mutex:
            self._policy.destination.end_pause()
            self.status = self._policy.status()

    def describe_failure(self) -> str:
        """Why the destination is failing. Empty if it is not."""
        with self._mutex:
            return "" if self._policy.failing_since is None else self._policy.describe_failure()

    def lease(self, demand: Demand, *, closing: bool = False) -> Batch | None:
        with self._mutex:
            pick = self._policy.pick(closing=closing, prefer_since=self._opened if demand.own_first else 0)
        return self._store.lease(pick._replace(flush_pending=demand.flush_pending_since is not None))

    def prepare(self, batch: Batch) -> Attempt | None:
        """None if the leased batch is not to be sent as it is. It has then been settled or released."""
        if batch.expiries >= MOST_EXPIRIES:
            reason = f"{batch.expiries} daemons in a row died or stalled while sending it"
            self._carry_out(batch, GiveUp(reason))
            return None
        more_waiting = self._store.usage().batches > 0
        with self._mutex:
            step = self._policy.prepare(batch, more_waiting=more_waiting)
            if isinstance(step, Attempt):
                return step
            self.status = self._policy.status()
        self._carry_out(batch, step)
        return None

    def settle(self, attempt: Attempt, result: ExportResult) -> None:
        batch, attempts = attempt.batch, attempt.batch.attempts
        keep = result.rejected == ALL_BLOCKED and batch.sequence is None  # a mock must not drop others' data
        with self._mutex:
            step = self._policy.withdraw(attempt) if keep else self._policy.settle(attempt, result)
            self.status = self._policy.status()
        if keep:
            self._store.release(batch, BLOCKED_SECONDS)
        elif step:
            if result.outcome is not Outcome.DELIVERED and not attempt.empty:
                self._ledger.last_error = result.detail
            if isinstance(step, Requeue) and batch.attempts > attempts:
                self._ledger.add(retried=batch.count)
            self._carry_out(batch, step)
        else:
            self._deliver(batch, result)

    def _carry_out(self, batch: Batch, step: Requeue | GiveUp) -> None:
        if isinstance(step, Requeue):
            self._store.release(batch, step.delay, step.parts)
        elif step.keep:
            self._store.dead_letter(batch, step.reason)
            self._ledger.settled(batch, DEAD_LETTERED, step.reason)
        else:
            self._store.acknowledge(batch)
            self._ledger.dropped(batch, "export_failed", step.reason)

    def _deliver(self, batch: Batch, result: ExportResult) -> None:
        try:
            self._store.acknowledge(batch)
        finally:
            rejected = min(max(result.rejected, 0), batch.count)
            if rejected:
                reason = "export_failed" if self._target.protocol == EXPORTER else "rejected"
                self._ledger.dropped(batch, reason, result.detail, rejected)
            elif result.detail:
                self._log.warn("advice", f"{self._target.name} accepted the data, and said: {result.detail}")
            if rejected < batch.count:
                self._ledger.settled(batch, "exported", count=batch.count - rejected)
