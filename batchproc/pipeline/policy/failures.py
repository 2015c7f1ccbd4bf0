"""After an attempt that failed: whom the failure counts against, and who backs off."""

import math
from dataclasses import dataclass

from batchproc.host.clock import Clock
from batchproc.otlp.sender import ExportResult, Outcome
from batchproc.pipeline.policy.blame import Blame, can_sample
from batchproc.pipeline.policy.breaker import LONGEST_BACKOFF, CircuitBreaker, backoff
from batchproc.pipeline.policy.dequeue import DequeuePolicy
from batchproc.pipeline.policy.history import REFUSALS, History
from batchproc.pipeline.policy.outages import OutageLog
from batchproc.pipeline.policy.preparing import Attempt, Requeue
from batchproc.pipeline.policy.sizes import SizeLimits
from batchproc.pipeline.policy.sources import Sources, count_against, governing, sole_source
from batchproc.pipeline.splitting import Parts
from batchproc.stores.contract import Batch

REFUSALS_TO_CONTROL = 4  # A refused batch and its samples. If the control is refused too, it is an outage.
# Backoffs before other data is tried: another source's, the same source's spans, and its logs or metrics.
PAUSES_TO_OTHER_SOURCE, PAUSES_TO_CONTROL, PAUSES_TO_OVERTAKE = 2, 4, 5
PAUSES_WITHIN_RETRY_AFTER = 4


@dataclass(eq=False, repr=False)
class Failures:
    _clock: Clock
    _sources: Sources
    _sizes: SizeLimits
    _blame: Blame
    _order: DequeuePolicy
    _log: OutageLog

    def weigh(self, attempt: Attempt, result: ExportResult) -> Requeue:
        """The backend saw the request and did not take it. Either of them may be at fault."""
        batch = attempt.batch
        history = batch.history = batch.history or History()
        if result.outcome is Outcome.THROTTLED and history.strikes and result.code != history.result.code:
            self.pause(governing(attempt.breakers), attempt, result)  # so its data was never read
            return Requeue()
        breaker = self._sources.at_fault(batch, history, result)
        known_bad = False
        if result.outcome in REFUSALS:  # any source's success is evidence of bad data, which pauses no source
            destination = self._sources.destination
            others_passed = breaker is not destination and history.failed_at < destination.accepted_at
            breaker.sends_bad_data |= others_passed
            known_bad, breaker = breaker.sends_bad_data, destination
        count_against(history, breaker, batch)
        if history.family.first_failed_at == math.inf:
            breaker.note_new_failure(batch.created)
        # The backend has accepted something since this data last failed, so this failure is no news.
        expected = history.failed_at < breaker.accepted_at and not breaker.pauses
        history.fail(result, self._clock.monotonic())
        if result.outcome in (Outcome.TOO_LARGE, Outcome.TIMED_OUT) and batch.count > 1:
            self._sizes.bytes.lower(batch.size, sure=result.outcome is Outcome.TOO_LARGE)
        if history.refused:
            return self._weigh_refusal(attempt, history, expected=expected or known_bad)
        if parts := self._by_resource(batch, history, breaker):
            return Requeue(parts=parts)
        if self._blame.is_suspect(history):
            return self._retry_later(batch, history, breaker)
        overtakes = self._order.oldest_first and not can_sample(batch, history)
        control = expected and not overtakes and not breaker.usual_pauses(result)
        self._back_off(breaker, attempt, history, with_control=control)
        return Requeue()

    def _weigh_refusal(self, attempt: Attempt, history: History, *, expected: bool) -> Requeue:
        """A refusal is looked into with no pause, until so many come together that it is an outage."""
        destination = self._sources.destination
        if history.was_dead_letter:
            history.confirm()
        elif self._blame.is_suspect(history) or (expected and not destination.pauses):
            destination.await_confirmation(history)
        elif not destination.pauses and not destination.control.pending:
            destination.refusals += 1
            destination.fail(history.result, attempt.started)
            destination.await_confirmation(history)
            if destination.refusals >= REFUSALS_TO_CONTROL:
                destination.control.request()
        else:
            self._back_off(destination, attempt, history, with_control=True)
        return Requeue()

    def _by_resource(self, batch: Batch, history: History, breaker: CircuitBreaker) -> Parts:
        """A throttled batch of several resources is taken apart at once, unless waiting has been enough."""
        if history.result.outcome is not Outcome.THROTTLED or breaker.pauses:
            return ()
        if breaker.usual_pauses(history.result) or sole_source(batch.tenant, batch.request.data):
            return ()
        return self._blame.unmerge(batch, history)

    def _retry_later(self, batch: Batch, history: History, breaker: CircuitBreaker) -> Requeue:
        """The batch backs off by itself, and the others go on."""
        self._blame.suspect(batch)
        breaker.await_confirmation(history)
        history.stepped_aside, batch.group = True, None
        history.pauses += 1
        own = backoff(self._clock, history.pauses, history.family.first_failed_at)
        return Requeue(max(own, min(history.result.retry_after or 0.0, LONGEST_BACKOFF)))

    def _back_off(
        self, breaker: CircuitBreaker, attempt: Attempt, history: History, *, with_control: bool
    ) -> None:
        control, result = breaker.control, history.result
        was_control = control.pending
        throttled = result.outcome is Outcome.THROTTLED
        if not was_control and (breaker.pauses > 2 or not throttled):
            control.note_probe(result.code)
        for one in {breaker, *attempt.breakers}:  # a source that failed in another way may still be a control
            if one is breaker or not one.failing or one.result.code == result.code:
                self._sources.note_failure(one, attempt.batch)
        fails_alike = was_control and result.code == breaker.result.code
        if fails_alike and control.try_next(partly_accepted=history.refused and history.family.accepted):
            return
        if not self.pause(breaker, attempt, result) or control.waits:
            return
        if was_control:
            control.failed(attempt.batch, result)
            return
        pauses = breaker.pauses - breaker.usual_pauses(result)
        by_source = self._sources.seen.several and bool(control.failed_sources)
        by_source &= pauses >= (1 if throttled else PAUSES_TO_OTHER_SOURCE)
        pauses -= PAUSES_WITHIN_RETRY_AFTER if result.retry_after else 0
        if self._order.oldest_first:  # such a control may reorder data, so it follows every third pause
            first = PAUSES_TO_OVERTAKE + 3 * self._blame.tolerated_strikes(history)
            due = pauses >= first and pauses % 3 == 2
        else:  # the two kinds of control take turns
            due = pauses >= PAUSES_TO_CONTROL and (control.by_source or not by_source)
        due |= with_control and not result.retry_after
        if due or by_source:
            control.request(by_source=not due)
            breaker.await_confirmation(history)

    def pause(self, breaker: CircuitBreaker, attempt: Attempt, result: ExportResult) -> bool:
        breaker.fail(result, attempt.started)
        paused = breaker.pause(attempt.started)
        if breaker is self._sources.destination:
            self._order.failed()
        self._log.failed(breaker)
        return paused
