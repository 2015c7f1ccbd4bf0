"""Leasing batches from the store, and carrying out the policy's decisions on them."""

from collections.abc import Callable

from batchproc.host import diagnostics
from batchproc.host.threads import Mutex
from batchproc.otlp.sender import ALL_BLOCKED, Answer, Target, Verdict
from batchproc.otlp.signals import Signal
from batchproc.pipeline.ledger import DEAD_LETTERED, Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.clock import SYSTEM_CLOCK, Clock
from batchproc.pipeline.policy.decisions import Policy
from batchproc.pipeline.policy.steps import Attempt, GiveUp, Requeue
from batchproc.stores.contract import Batch, Store, StoreError

# An innocent batch loses a lease to each crash or store outage that it happens to be in flight for.
EXPIRIES_TO_BURY = 5
BLOCKED_SECONDS = 5.0


class Settler:
    def __init__(
        self,
        signal: Signal,
        target: Target,
        store: Store,
        ledger: Ledger,
        limits: Limits,
        clock: Clock = SYSTEM_CLOCK,
        warn: Callable[[str], None] = diagnostics.warn,
    ) -> None:
        self._target = target
        self._store = store
        self._ledger = ledger
        self._limits = limits
        self._clock = clock
        self._opened = clock.wall_ns()
        self._log = diagnostics.Throttle()
        self.mutex = Mutex()
        """It guards the policy, and is never held while the store is called."""
        self.policy = Policy(signal, target, limits, clock, warn, shared=store.shared)

    def lease(self, *, closing: bool, own_first: bool = False) -> Batch | None:
        with self.mutex:
            pick, sizes = self.policy.pick(closing=closing), self.policy.sizes
            if self._store.shared:
                pick = pick._replace(most_bytes=sizes.bytes.value, most_items=sizes.records.value)
            elif own_first and not self.policy.destination.control.pending:
                pick = pick._replace(since=max(pick.since, self._opened), any_lane=True)
        batch = self._store.lease(pick)
        if batch and self._store.shared:
            self._ledger.recovered(batch.count)
        return batch

    def prepare(self, batch: Batch) -> Attempt | None:
        """None if the leased batch is not to be sent as it is. It has then been settled or released."""
        if batch.expiries >= EXPIRIES_TO_BURY:
            self._give_up(batch, f"{batch.expiries} daemons in a row died or stalled while sending it")
        elif not self._store.shared and self._clock.wall_ns() - batch.created > self._limits.age * 1e9:
            self._store.acknowledge(batch)
            self._ledger.dropped(batch, "expired")
        else:
            more_waiting = self._store.usage().batches > 0
            with self.mutex:
                step = self.policy.prepare(batch)
                if isinstance(step, Attempt):
                    self.policy.order.taken(batch, more_waiting=more_waiting)
                    return step
            self._carry_out(batch, step)
        return None

    def settle(self, attempt: Attempt, answer: Answer) -> None:
        batch, attempts = attempt.batch, attempt.batch.attempts
        if answer.rejected == ALL_BLOCKED and batch.ticket is None:  # the block is not meant for adopted data
            self.release(batch, BLOCKED_SECONDS)
            return
        with self.mutex:
            step = self.policy.settle(attempt, answer)
        if not isinstance(step, Requeue | GiveUp):
            self._deliver(batch, answer)
            return
        if answer.verdict is not Verdict.DELIVERED and not attempt.empty:
            self._ledger.last_error = answer.detail
        if isinstance(step, Requeue) and batch.attempts > attempts:
            self._ledger.add(retried=batch.count)
        self._carry_out(batch, step)

    def release(self, batch: Batch, delay: float = 0.0, parts: tuple[Batch, ...] = ()) -> None:
        try:
            self._store.release(batch, delay, parts)
        finally:  # if that failed, the lease runs out
            if self._store.shared:
                self._ledger.handed_over(batch)

    def _carry_out(self, batch: Batch, step: Requeue | GiveUp) -> None:
        if isinstance(step, GiveUp):
            self._give_up(batch, step.reason)
        else:
            self.release(batch, step.delay, step.parts)

    def _deliver(self, batch: Batch, answer: Answer) -> None:
        try:
            self._store.acknowledge(batch)
        finally:
            rejected = min(max(answer.rejected, 0), batch.count)
            if rejected:
                self._ledger.dropped(batch, "rejected", answer.detail, rejected)
            elif answer.detail:
                self._log.warn("advice", f"{self._target.name} accepted the data, and said: {answer.detail}")
            if rejected < batch.count:
                self._ledger.settled(batch, "exported", count=batch.count - rejected)

    def _give_up(self, batch: Batch, reason: str) -> None:
        if not self._limits.encodes:
            self._store.acknowledge(batch)
            self._ledger.dropped(batch, "export_failed", reason)
            return
        try:
            self._store.bury(batch, reason)
        except StoreError:
            self._ledger.handed_over(batch)
            raise
        self._ledger.settled(batch, DEAD_LETTERED, reason)
