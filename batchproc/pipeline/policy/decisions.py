"""The decisions themselves: what to do with a leased batch, before an attempt and after it."""

import math
from collections.abc import Callable

from batchproc.otlp.sender import Answer, Target, Verdict
from batchproc.otlp.signals import Signal
from batchproc.pipeline import splitting
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.blame import Blame
from batchproc.pipeline.policy.breaker import LONGEST_BACKOFF, RATE_LIMITS, Breaker, backoff
from batchproc.pipeline.policy.clock import Clock
from batchproc.pipeline.policy.control import STEP_ASIDE_SECONDS
from batchproc.pipeline.policy.history import REFUSALS, History
from batchproc.pipeline.policy.order import Order
from batchproc.pipeline.policy.outages import OutageLog
from batchproc.pipeline.policy.sizes import SizeLimits
from batchproc.pipeline.policy.sources import SourceBreaker, Sources, by_failure, governing, sole_source
from batchproc.pipeline.policy.steps import Attempt, Delivered, GiveUp, Requeue
from batchproc.pipeline.splitting import Parts
from batchproc.stores.contract import Batch, Pick

SAMPLE_POLL_SECONDS, SAMPLE_WAIT_SECONDS = 0.01, 1.0
REFUSALS_TO_CONTROL = 4
"""A refused batch and its samples. If the control is refused too, it is an outage."""
EMPTY_REFUSED_SECONDS = 60.0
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
        self._signal = signal
        self._target = target
        self._limits = limits
        self._clock = clock
        self.destination = Breaker(signal, clock)
        self.sources = Sources(signal, clock, self.destination, shared=shared)
        self.sizes = SizeLimits(limits.batch_bytes, limits.batch_items)
        self.order = Order(signal, clock, oldest_first=limits.oldest_first)
        self._blame = Blame(signal, self.sizes, clock)
        self._log = OutageLog(target.name, clock, warn)
        self.failing_since: float | None = None
        """When the first attempt began of those that have failed since data was last accepted."""
        self.last_failure = Answer(Verdict.DELIVERED)
        self.failed_at = self._empty_after = -math.inf
        self._newest_accepted = 0
        """The creation time of the newest batch that the backend has taken."""
        self._knows_several = False

    # When and what to lease

    @property
    def one_at_a_time(self) -> bool:
        return self.failing_since is not None or self.order.one_at_a_time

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
            return self._attempt(batch, [self.destination])
        self.sources.notice(batch.tenant, batch.payload)
        if self.sources.isolated and (parts := self.sources.separate(batch)):
            return self._repack(batch, parts)
        breakers: list[Breaker] = [self.destination]
        breakers += (own := self.sources.breakers_of(batch.tenant, batch.payload))
        if (wait := self.sources.wait(batch, own)) is not None:
            return Requeue(wait)
        breaker, history = governing(breakers), batch.history
        if history and history.failures and not history.refused and breaker.pauses:
            _move(history, breaker, batch)
        if history and (reason := self._exhausted(batch, history)):
            return GiveUp(reason)
        if history and breaker.pauses and self._blame.is_suspect(history) and not history.stepped_aside:
            history.stepped_aside, batch.group = True, None
            return Requeue(STEP_ASIDE_SECONDS)  # other data makes a better probe
        step: Attempt | Requeue | GiveUp | None
        if history and history.unconfirmed:
            if step := self._seek_control(batch, history, breakers):
                return step
        elif breaker.control.pending and (step := self._vet_control(batch, breaker)):
            return step
        if batch.count > 1 and self._wants_small_probe(breaker, history):
            return Requeue(parts=self._blame.sample(batch))
        if parts := self._fit(batch):
            return self._repack(batch, parts)
        if history and history.failures and (step := self._judge(batch, history, breaker)):
            return step
        return self._attempt(batch, breakers)

    def _fit(self, batch: Batch) -> Parts:
        if self._signal is Signal.METRICS and (parts := splitting.without_repeated_series(batch)):
            return parts
        if self.sizes.allow(batch.size, batch.count):
            return ()
        return splitting.to_fit(self._signal, batch, self.sizes.bytes.value, self.sizes.records.value)

    def _repack(self, batch: Batch, parts: Parts) -> Requeue:
        for part in parts if batch.history else ():
            part.history = History(batch.history)
        return Requeue(parts=parts)

    def _judge(self, batch: Batch, history: History, breaker: Breaker) -> Requeue | GiveUp | None:
        """Act on a batch's strikes. None if it should be sent again."""
        if history.strikes and self._awaits_sample(batch, history):
            return Requeue(SAMPLE_POLL_SECONDS)
        usual_pauses = breaker.usual_pauses(history.answer)
        if parts := self._blame.investigate(batch, history, usual_pauses):
            return Requeue(parts=parts)
        if reason := self._blame.conviction(batch, history, rate_limited=usual_pauses > 0):
            self.failing_since = self.failing_since if self.destination.failing else None
            return GiveUp(reason)
        return None

    def _awaits_sample(self, batch: Batch, history: History) -> bool:
        return batch.count > 1 and self._clock.now() < history.family.sampled_at + SAMPLE_WAIT_SECONDS

    def _seek_control(
        self, batch: Batch, history: History, breakers: list[Breaker]
    ) -> Attempt | Requeue | None:
        """Get another request accepted, to confirm the batch's failure. None if it should be sent again."""
        breaker = governing(breakers)
        if self._awaits_sample(batch, history):
            return Requeue(SAMPLE_POLL_SECONDS)
        if _can_sample(batch, history) and batch.created >= breaker.control.since:
            return Requeue(parts=self._blame.sample(batch))
        batch.group = None  # or it would hold up the rest of its source, which the control may come from
        if not history.stepped_aside or breaker.in_flight:
            history.stepped_aside = True
            return Requeue(STEP_ASIDE_SECONDS)
        if not (history.sought_control or breaker.control.pending or breaker.pauses):
            history.sought_control = True
            breaker.control.request()
            return Requeue(STEP_ASIDE_SECONDS)
        return self._without_control(batch, history, breakers)

    def _without_control(
        self, batch: Batch, history: History, breakers: list[Breaker]
    ) -> Attempt | Requeue | None:
        """The store has no other data to confirm the batch's failure with."""
        breaker, now = governing(breakers), self._clock.now()
        source = breaker if isinstance(breaker, SourceBreaker) else None
        alone = breaker.new_failures <= {batch.created} and not (source and source.has_others_than(batch))
        if history.refused:
            suspicious = self._newest_accepted > 0
        else:  # an outage behind a gateway also fails data and passes an empty request
            throttled = (
                history.answer.verdict is Verdict.THROTTLED and batch.size <= self.sizes.bytes.accepted
            )
            suspicious = self._newest_accepted >= batch.created and not throttled
        if alone and suspicious and now >= self._empty_after:
            return self._attempt(batch, breakers, empty=True)
        breaker.control.find_none()
        if self._blame.is_suspect(history) or (history.refused and breakers[-1].sends_bad_data):
            # The backend may keep the valid part of a refused request, so waiting is better than resending.
            return Requeue(1.0) if history.refused and now < history.failed_at + LONGEST_BACKOFF else None
        if not breaker.pauses:
            breaker.fail(history.answer, history.failed_at)
            breaker.pause(now)
        breaker.forget_unconfirmed()
        history.unconfirmed = False
        return Requeue()

    def _vet_control(self, batch: Batch, breaker: Breaker) -> Requeue | None:
        """None if the batch may be the control, which should differ from all that has failed."""
        control = breaker.control
        family = batch.history and batch.history.family
        if batch.created >= control.since and not (
            family and family.seems_all_bad and breaker.doubts(family)
        ):
            untried, tried = by_failure(batch, control.failed_sources) if control.by_source else ([], [])
            if not tried:
                return None
            if untried:
                return self._repack(batch, splitting.from_entries(self._signal, batch, [untried, tried]))
        control.skip(batch)
        if not control.pending and breaker.pauses:
            breaker.forget_unconfirmed()
        if breaker is not self.destination:
            batch.group = None
        return Requeue(STEP_ASIDE_SECONDS)

    def _wants_small_probe(self, breaker: Breaker, history: History | None) -> bool:
        """A rate limit counts requests, and a small probe would use up its turn. So it gets whole retries."""
        verdict = breaker.answer.verdict
        if (
            not (breaker.pauses or breaker.control.pending)
            or verdict is Verdict.UNREACHABLE
            or (history and self._blame.is_suspect(history))
        ):
            return False
        if verdict in RATE_LIMITS and not breaker.control.pending:
            usual = breaker.usual_pauses(breaker.answer)
            return breaker.pauses > (usual + 2 if usual else 1)
        return True

    def _attempt(self, batch: Batch, breakers: list[Breaker], *, empty: bool = False) -> Attempt:
        for breaker in breakers:
            breaker.in_flight += 1
        return Attempt(batch, breakers, self._clock.now(), empty)

    def _exhausted(self, batch: Batch, history: History | None) -> str | None:
        """Until one of a batch's records is accepted, the attempts of its samples count as its own."""
        attempts = batch.attempts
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
            step = self._weigh_failure(attempt, answer)
        else:
            step = Requeue()
            if self._limits.attempts > 1 or self._limits.encodes:  # or else the exporter backs off by itself
                self._pause(self.destination, attempt, answer)
        reason = self._exhausted(batch, batch.history)
        return GiveUp(reason) if reason else step

    def _accept(self, attempt: Attempt) -> None:
        batch = attempt.batch
        self._reset(attempt)
        for breaker in attempt.breakers:
            breaker.new_failures.clear()
        self.failing_since, self._newest_accepted = None, max(self._newest_accepted, batch.created)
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
            self._empty_after = self._clock.now() + EMPTY_REFUSED_SECONDS
            governing(attempt.breakers).forget_unconfirmed()
            history.unconfirmed = False
        return Requeue()

    def _weigh_failure(self, attempt: Attempt, answer: Answer) -> Requeue:
        """The backend saw the request and did not take it. Either of them may be at fault."""
        batch = attempt.batch
        history = batch.history = batch.history or History()
        if answer.verdict is Verdict.THROTTLED and history.strikes and answer.code != history.answer.code:
            self._pause(governing(attempt.breakers), attempt, answer)  # it never got as far as its own fault
            return Requeue()
        breaker = self.sources.at_fault(batch, history, answer)
        known_bad = False
        if answer.verdict in REFUSALS:  # any source's success is evidence of bad data, which pauses no source
            breaker.sends_bad_data |= (
                breaker is not self.destination and history.failed_at < self.destination.accepted_at
            )
            known_bad, breaker = breaker.sends_bad_data, self.destination
        _move(history, breaker, batch)
        if history.family.first_failed_at == math.inf:
            breaker.note_new_failure(batch.created)
        # The backend has accepted something since this data last failed, so this failure is no news.
        expected = history.failed_at < breaker.accepted_at and not breaker.pauses
        history.fail(answer, self._clock.now())
        if answer.verdict in (Verdict.TOO_LARGE, Verdict.TIMED_OUT) and batch.count > 1:
            self.sizes.bytes.lower(batch.size, sure=answer.verdict is Verdict.TOO_LARGE)
        if history.refused:
            return self._weigh_refusal(attempt, history, expected=expected or known_bad)
        if parts := self._by_resource(batch, history, breaker):
            return Requeue(parts=parts)
        if self._blame.is_suspect(history):
            return self._retry_later(batch, history, breaker)
        overtakes = self.order.oldest_first and not _can_sample(batch, history)
        control = expected and not overtakes and not breaker.usual_pauses(answer)
        self._back_off(breaker, attempt, history, with_control=control)
        return Requeue()

    def _weigh_refusal(self, attempt: Attempt, history: History, *, expected: bool) -> Requeue:
        """A refusal is looked into with no pause, until so many come together that it is an outage."""
        destination = self.destination
        if history.was_dead_letter:
            history.confirm()
        elif self._blame.is_suspect(history) or (expected and not destination.pauses):
            destination.await_confirmation(history)
        elif not destination.pauses and not destination.control.pending:
            destination.refusals += 1
            destination.fail(history.answer, attempt.started)
            destination.await_confirmation(history)
            if destination.refusals >= REFUSALS_TO_CONTROL:
                destination.control.request()
        else:
            self._back_off(destination, attempt, history, with_control=True)
        return Requeue()

    def _by_resource(self, batch: Batch, history: History, breaker: Breaker) -> Parts:
        """A throttled batch of several resources is taken apart at once, unless waiting has been enough."""
        if history.answer.verdict is not Verdict.THROTTLED or breaker.pauses:
            return ()
        if breaker.usual_pauses(history.answer) or sole_source(batch.tenant, batch.payload):
            return ()
        return self._blame.unmerge(batch, history)

    def _retry_later(self, batch: Batch, history: History, breaker: Breaker) -> Requeue:
        """The batch backs off by itself, and the others go on."""
        self._blame.suspect(batch)
        breaker.await_confirmation(history)
        history.stepped_aside, batch.group = True, None
        own = backoff(self._clock, history.failures, history.family.first_failed_at)
        return Requeue(max(own, min(history.answer.retry_after or 0.0, LONGEST_BACKOFF)))

    def _back_off(self, breaker: Breaker, attempt: Attempt, history: History, *, with_control: bool) -> None:
        control, answer = breaker.control, history.answer
        was_control = control.pending
        throttled = answer.verdict is Verdict.THROTTLED
        if not was_control and (breaker.pauses > 2 or not throttled):
            control.note_probe(answer.code)
        self.sources.note_failure(breaker, attempt.batch)
        if not self._pause(breaker, attempt, answer) or control.waits:
            return
        if was_control:
            control.failed(attempt.batch, answer)
            return
        pauses = breaker.pauses - breaker.usual_pauses(answer) - (4 if answer.retry_after else 0)
        by_source = self.sources.several and bool(control.failed_sources) and pauses >= 2
        if self.order.oldest_first:  # a control of the same source may overtake, so these get few
            due = pauses >= 5 + 3 * self._blame.tolerated_strikes(history) and pauses % 3 == 2
        else:
            due = pauses >= 4 and (control.by_source or not by_source)  # the two kinds take turns
        due |= with_control and not answer.retry_after
        if due or by_source:
            control.request(by_source=not due)
            breaker.await_confirmation(history)

    def _pause(self, breaker: Breaker, attempt: Attempt, answer: Answer) -> bool:
        breaker.fail(answer, attempt.started)
        paused = breaker.pause(attempt.started)
        if breaker is self.destination:
            self.order.failed()
        self._log.failed(breaker)
        return paused


def _move(history: History, breaker: Breaker, batch: Batch) -> None:
    """Strikes that other sources' successes gave a batch are void once its own source is in question."""
    if isinstance(breaker, SourceBreaker) and history.breaker not in (None, breaker):
        history.clear()
        breaker.note_new_failure(batch.created)
    history.breaker = breaker


def _can_sample(batch: Batch, history: History) -> bool:
    """Whether one of a failed batch's own records can serve as its control."""
    return batch.count > 1 and not history.family.seems_all_bad
