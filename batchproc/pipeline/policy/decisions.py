"""The policy as the workers see it: when to lease, and what to do before and after each attempt."""

import math
from collections.abc import Callable

from batchproc.otlp.sender import Answer, Target, Verdict
from batchproc.otlp.signals import Signal
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.blame import Blame
from batchproc.pipeline.policy.breaker import Breaker
from batchproc.pipeline.policy.clock import Clock
from batchproc.pipeline.policy.control import EmptyControl
from batchproc.pipeline.policy.failures import Failures
from batchproc.pipeline.policy.history import History
from batchproc.pipeline.policy.order import Order
from batchproc.pipeline.policy.outages import OutageLog
from batchproc.pipeline.policy.preparing import Preparer
from batchproc.pipeline.policy.sizes import SizeLimits
from batchproc.pipeline.policy.sources import Sources, governing
from batchproc.pipeline.policy.steps import Attempt, Delivered, GiveUp, Requeue
from batchproc.stores.contract import Batch, Pick

UNRELATED_SECONDS = 10.0
"""Another exporter's failures are not retried, so two that are this far apart are not one outage."""


class Policy:
    """One pipeline's. The worker pool's mutex guards it."""

    def __init__(
        self,
        signal: Signal,
        target: Target,
        limits: Limits,
        clock: Clock,
        warn: Callable[[str], None],
        *,
        shared: bool,
    ) -> None:
        self._target = target
        self._limits = limits
        self._clock = clock
        self.destination = Breaker(signal, clock)
        self.sources = Sources(signal, clock, self.destination, shared=shared)
        self.sizes = SizeLimits(limits.batch_bytes, limits.batch_items)
        self.order = Order(signal, clock, oldest_first=limits.oldest_first)
        self._blame = Blame(signal, self.sizes, clock)
        self._log = OutageLog(target.name, clock, warn)
        self._empty = EmptyControl(clock)
        self._preparer = Preparer(signal, clock, self.sources, self.sizes, self._blame, self._empty)
        self._failures = Failures(clock, self.sources, self.sizes, self._blame, self.order, self._log)
        self.failing_since: float | None = None
        """When the first attempt began of those that have failed since data was last accepted."""
        self.last_failure = Answer(Verdict.DELIVERED)
        self.failed_at = -math.inf
        self._knows_several = False

    # When and what to lease

    @property
    def one_at_a_time(self) -> bool:
        if self.failing_since is not None or self.order.one_at_a_time:
            return True
        return self.order.oldest_first and self.sources.is_probe_due()

    def opens_at(self, hurried_since: float | None) -> float:
        destination = self.destination
        if self.sources.several and not self._knows_several:
            self._knows_several = True  # the throttling so far may have been the first source's alone
            if destination.failing and destination.answer.verdict is Verdict.THROTTLED:
                destination.control.request(by_source=True)
        return max(destination.opens_at(hurried_since), self.sources.settled_at())

    def pick(self, *, closing: bool) -> Pick:
        if self.destination.control.pending:
            return Pick(since=self.destination.control.since, any_lane=True)
        return self.order.pick(probing=self.destination.failing, closing=closing)

    def hopeless_at(self, since: float, patience: float) -> float:
        """When someone who has waited *since* should give up. They get one attempt, if it can be made."""
        if self.failing_since is None:
            return math.inf
        if self.failed_at >= since or self.destination.held_until > since + patience:
            return self.failing_since + patience
        return math.inf if self.destination.failing else since + max(patience, 1.0)

    # Before an attempt

    def prepare(self, batch: Batch) -> Attempt | Requeue | GiveUp:
        if not self._limits.encodes:
            step: Attempt | Requeue | GiveUp = Attempt(batch, [self.destination], self._clock.now())
        elif batch.history and (reason := self._exhausted(batch)):
            step = GiveUp(reason)
        else:
            step = self._preparer.prepare(batch)
        if isinstance(step, Attempt):
            for breaker in step.breakers:
                breaker.in_flight += 1
        elif isinstance(step, GiveUp) and not self.destination.failing:
            self.failing_since = None  # the failures were the batch's own
        return step

    def _exhausted(self, batch: Batch) -> str | None:
        """Until one of a batch's records is accepted, the attempts of its samples count as its own."""
        attempts, history = batch.attempts, batch.history
        if history and not history.family.accepted:
            attempts = max(attempts, history.family.failures)
        if attempts < self._limits.attempts:
            return None
        return f"{self.last_failure.detail} (attempt {attempts} of {attempts})"

    # After an attempt

    def settle(self, attempt: Attempt, answer: Answer) -> Delivered | Requeue | GiveUp:
        for breaker in attempt.breakers:
            breaker.in_flight -= 1
        if attempt.empty:
            return self._settle_empty(attempt, answer)
        if answer.verdict is Verdict.DELIVERED:
            self._accept(attempt)
            return Delivered.DELIVERED
        batch, now = attempt.batch, self._clock.now()
        if self.failing_since is None or (
            now - self.failed_at > UNRELATED_SECONDS and not self._limits.encodes
        ):
            self.failing_since = attempt.started
        self.last_failure, self.failed_at = answer, now
        if answer.verdict is not Verdict.TOO_LARGE or batch.count == 1:
            batch.attempts += 1
        if self._limits.encodes and answer.verdict is not Verdict.UNREACHABLE:
            step = self._failures.weigh(attempt, answer)
        else:
            step = Requeue()
            if self._limits.attempts > 1 or self._limits.encodes:  # or else the exporter backs off by itself
                self._failures.pause(self.destination, attempt, answer)
        reason = self._exhausted(batch)
        return GiveUp(reason) if reason else step

    def _accept(self, attempt: Attempt) -> None:
        batch = attempt.batch
        self._reset(attempt)
        for breaker in attempt.breakers:
            breaker.new_failures.clear()
        self.failing_since = None
        self._empty.note_accepted(batch)
        quickly = self._clock.now() - attempt.started < self._target.timeout / 4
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

    def _settle_empty(self, attempt: Attempt, answer: Answer) -> Requeue:
        history: History = attempt.batch.history
        if answer.verdict is Verdict.DELIVERED:
            self._reset(attempt)
        else:  # some backends refuse an empty request, so this is no sign of an outage either
            self._empty.note_refused()
            governing(attempt.breakers).forget_unconfirmed()
            history.unconfirmed = False
        return Requeue()
