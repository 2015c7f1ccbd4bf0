"""The policy as the workers see it: when to lease, and what to do before and after each attempt."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from batchproc.host.clock import Clock
from batchproc.otlp.sender import ExportResult, Outcome, Target
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.blame import Blame
from batchproc.pipeline.policy.breaker import CircuitBreaker
from batchproc.pipeline.policy.control import EmptyControl
from batchproc.pipeline.policy.dequeue import DequeuePolicy
from batchproc.pipeline.policy.failures import Failures
from batchproc.pipeline.policy.history import History
from batchproc.pipeline.policy.outages import OutageLog, explain
from batchproc.pipeline.policy.preparing import Attempt, GiveUp, Preparer, Requeue, Step
from batchproc.pipeline.policy.sizes import SizeLimits
from batchproc.pipeline.policy.sources import SeenSources, Source, Sources, governing
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, Pick

UNRELATED_SECONDS = 10.0
"""Another exporter's failures are not retried, so two that are this far apart are not one outage."""


class Status(NamedTuple):
    """How the destination is doing. It is immutable, so any thread may read the latest one."""

    failing_since: float | None
    """When the first attempt began of those that have failed since data was last accepted."""
    last_failure: ExportResult
    failed_at: float
    accepted_at: float
    last_attempt_failed: bool
    breaker_open: bool
    backing_off: bool
    held_until: float  # the end of the wait that the backend asked for
    most_bytes: int  # the largest request that is worth sending
    failing_alone: frozenset[Source]


@dataclass(eq=False, repr=False)
class Policy:
    """For an OTLP destination. It is not thread-safe: only the `ResultHandler` calls it, under its mutex."""

    _signal: Signal
    _target: Target
    _limits: Limits
    _clock: Clock
    _warn: Callable[[str], None]
    _seen: SeenSources

    def __post_init__(self) -> None:
        self.destination = CircuitBreaker(self._signal, self._clock)
        self.sources = Sources(self._signal, self._clock, self.destination, self._seen)
        self.sizes = SizeLimits(self._limits.batch_bytes, self._limits.batch_items)
        self.order = DequeuePolicy(self._signal, self._clock, oldest_first=self._limits.oldest_first)
        self._blame = Blame(self.sizes, self._clock)
        self._log = OutageLog(self._target, self._clock, self._warn)
        self._empty = EmptyControl(self._clock)
        self._preparer = Preparer(
            self._signal, self._clock, self.sources, self.sizes, self._blame, self._empty
        )
        self._failures = Failures(self._clock, self.sources, self.sizes, self._blame, self.order, self._log)
        self.failing_since: float | None = None
        self.last_failure = ExportResult(Outcome.DELIVERED)
        self.failed_at = -math.inf
        self._last_attempt_failed = self._knows_several = False

    def status(self) -> Status:
        destination, isolated = self.destination, self.sources.isolated
        return Status(
            self.failing_since,
            self.last_failure,
            self.failed_at,
            destination.accepted_at,
            self._last_attempt_failed,
            destination.failing,
            destination.pauses > 0,
            destination.held_until,
            self.sizes.bytes.value,
            frozenset([source for source, breaker in isolated.items() if breaker.fails_alone]),
        )

    def describe_failure(self) -> str:
        return explain(self.last_failure)

    # When and what to lease

    @property
    def one_at_a_time(self) -> bool:
        if self.failing_since is not None or self.order.one_at_a_time:
            return True
        return self.order.oldest_first and self.sources.is_probe_due()

    def opens_at(self, flush_pending_since: float | None) -> float:
        destination = self.destination
        if self.sources.seen.several and not self._knows_several:
            self._knows_several = True  # the throttling so far may have been the first source's alone
            if destination.failing and destination.result.outcome is Outcome.THROTTLED:
                destination.control.request(by_source=True)
        return destination.opens_at(flush_pending_since)

    def pick(self, *, closing: bool, prefer_since: int = 0) -> Pick:
        """Batches created since *prefer_since*, if it is given, go ahead of all but a control."""
        if self.destination.control.pending:
            pick = Pick(since=self.destination.control.since, any_priority=True)
        else:
            pick = self.order.pick(probing=self.destination.failing, closing=closing)
            if prefer_since:
                pick = Pick(since=max(pick.since, prefer_since), any_priority=True)
        return Pick(pick.since, pick.any_priority, self.sizes.bytes.value, self.sizes.records.value)

    # Before an attempt

    def prepare(self, batch: Batch, *, more_waiting: bool) -> Step:
        step = self._decide(batch)
        if isinstance(step, Attempt):
            for breaker in step.breakers:
                breaker.in_flight += 1
            self.order.taken(batch, more_waiting=more_waiting)
        elif isinstance(step, GiveUp) and not self.destination.failing:
            self.failing_since = None  # the failures were the batch's own
        return step

    def _decide(self, batch: Batch) -> Step:
        if batch.history and (reason := self._exhausted(batch)):
            return GiveUp(reason)
        return self._preparer.prepare(batch)

    def _exhausted(self, batch: Batch) -> str | None:
        """Until one of a batch's records is accepted, the attempts of its samples count as its own."""
        attempts, history = batch.attempts, batch.history
        if history and not history.family.accepted:
            attempts = max(attempts, history.family.failures)
        if attempts < self._limits.attempts:
            return None
        return f"{self.last_failure.detail} (attempt {attempts} of {attempts})"

    # After an attempt

    def withdraw(self, attempt: Attempt) -> Requeue:
        for breaker in attempt.breakers:
            breaker.in_flight -= 1
        return Requeue()

    def settle(self, attempt: Attempt, result: ExportResult) -> Requeue | GiveUp | None:
        """None if the batch was delivered."""
        self.withdraw(attempt)
        if attempt.empty:
            return self._settle_empty(attempt, result)
        self._last_attempt_failed = result.outcome is not Outcome.DELIVERED
        if result.outcome is Outcome.DELIVERED:
            self._accept(attempt)
            return None
        batch, now = attempt.batch, self._clock.monotonic()
        if self.failing_since is None:
            self.failing_since = attempt.started
        self.last_failure, self.failed_at = result, now
        if result.outcome is not Outcome.TOO_LARGE or batch.count == 1:
            batch.attempts += 1
        step = self._weigh(attempt, result)
        reason = self._exhausted(batch)
        return GiveUp(reason) if reason else step

    def _weigh(self, attempt: Attempt, result: ExportResult) -> Requeue:
        if result.outcome is not Outcome.UNREACHABLE:
            return self._failures.weigh(attempt, result)
        self._failures.pause(self.destination, attempt, result)
        return Requeue()

    def _accept(self, attempt: Attempt) -> None:
        batch = attempt.batch
        self._reset(attempt)
        for breaker in attempt.breakers:
            breaker.new_failures.clear()
        self.failing_since = None
        self._empty.note_accepted(batch)
        quickly = self._clock.monotonic() - attempt.started < self._target.timeout / 4
        self.sizes.accept(batch.size, batch.count, quickly=quickly)
        if history := batch.history:
            history.family.sampled_at = -math.inf
            self._blame.accepted(batch, history)

    def _reset(self, attempt: Attempt) -> None:
        history = attempt.batch.history
        failed_before = bool(history and history.failures and not history.failed_size and not attempt.empty)
        for breaker in attempt.breakers:
            if breaker.failing:
                self._log.recovered(breaker)
            if breaker.pauses:
                self.order.recovered()
            breaker.accept(attempt.started, failed_before=failed_before)

    def _settle_empty(self, attempt: Attempt, result: ExportResult) -> Requeue:
        history: History = attempt.batch.history
        if result.outcome is Outcome.DELIVERED:
            self._reset(attempt)
        else:  # some backends refuse an empty request, so this is no sign of an outage either
            self._empty.note_refused()
            governing(attempt.breakers).forget_unconfirmed()
            history.unconfirmed = False
        return Requeue()


class ExporterPolicy(Policy):
    """For another exporter, whose failures say nothing of their cause. A batch is never split or kept."""

    def describe_failure(self) -> str:
        return self.last_failure.detail

    def _decide(self, batch: Batch) -> Attempt:
        return Attempt(batch, [self.destination], self._clock.monotonic())

    def settle(self, attempt: Attempt, result: ExportResult) -> Requeue | GiveUp | None:
        if self._clock.monotonic() - self.failed_at > UNRELATED_SECONDS:
            self.failing_since = None
        step = super().settle(attempt, result)
        return step._replace(keep=False) if isinstance(step, GiveUp) else step

    def _weigh(self, attempt: Attempt, result: ExportResult) -> Requeue:
        if self._limits.attempts > 1:  # with a single attempt, backing off is left to the exporter
            self._failures.pause(self.destination, attempt, result)
        return Requeue()
