"""Before an attempt: whether a leased batch is sent as it is, split, put back or given up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from batchproc.host.clock import Clock
from batchproc.otlp.sender import Outcome
from batchproc.pipeline import splitting
from batchproc.pipeline.policy.blame import Blame, can_sample
from batchproc.pipeline.policy.breaker import LONGEST_BACKOFF, RATE_LIMITS, CircuitBreaker
from batchproc.pipeline.policy.control import STEP_ASIDE_SECONDS, EmptyControl
from batchproc.pipeline.policy.history import MOST_SAMPLES_IN_ORDER, REFUSALS, SAMPLE_POSITIONS, History
from batchproc.pipeline.policy.sizes import SizeLimits
from batchproc.pipeline.policy.sources import SourceBreaker, Sources, by_failure, count_against, governing
from batchproc.pipeline.splitting import Parts
from batchproc.signals import Signal
from batchproc.stores.contract import Batch

SAMPLE_POLL_SECONDS, SAMPLE_WAIT_SECONDS = 0.01, 1.0
DOUBTED_REFUSAL_SECONDS = 3.0
IN_ORDER_SECONDS = 600.0


class Attempt(NamedTuple):
    """Send the batch."""

    batch: Batch
    breakers: list[CircuitBreaker]  # the destination's, and then any of its tenant's and resource's
    started: float
    empty: bool = False  # send a request with no records instead, as the control when there is no other data


class Requeue(NamedTuple):
    """Put the batch, or the parts that replace it, back in the store."""

    delay: float = 0.0
    parts: Parts = ()


class GiveUp(NamedTuple):
    """Make the batch a dead letter or, if it cannot be kept as one, drop it."""

    reason: str
    keep: bool = True


Step = Attempt | Requeue | GiveUp


@dataclass(eq=False, repr=False)
class Preparer:
    _signal: Signal
    _clock: Clock
    _sources: Sources
    _sizes: SizeLimits
    _blame: Blame
    _empty: EmptyControl

    def prepare(self, batch: Batch) -> Step:
        """Each stage either decides, or leaves the batch to the next."""
        sources = self._sources
        sources.seen.note(batch.tenant, batch.request.data)
        if sources.isolated and (parts := sources.separate(batch)):
            return self._repack(batch, parts)
        own = sources.breakers_of(batch.tenant, batch.request.data)
        if (wait := sources.wait(batch, own)) is not None:
            return Requeue(wait)
        breakers = [sources.destination, *own]
        breaker, history = governing(breakers), batch.history
        if step := self._arrange_control(batch, breakers):
            return step
        if self._signal is Signal.METRICS and (parts := splitting.without_repeated_series(batch)):
            return self._repack(batch, parts)  # before any sample, which could overtake its own series
        if batch.count > 1 and self._wants_small_probe(breaker, history):
            return self._sample(batch, breaker)
        if not self._sizes.allow(batch.size, batch.count):
            most_bytes, most_records = self._sizes.bytes.value, self._sizes.records.value
            return self._repack(batch, splitting.to_fit(batch, most_bytes, most_records))
        if history and history.failures and (judgement := self._judge(batch, history, breaker)):
            return judgement
        return Attempt(batch, breakers, self._clock.monotonic())

    def _arrange_control(self, batch: Batch, breakers: list[CircuitBreaker]) -> Step | None:
        """See that a failed batch is followed by other data, before it is sent again."""
        breaker, history = governing(breakers), batch.history
        if history and breaker.pauses:
            if history.failures and not history.refused:
                count_against(history, breaker, batch)
            if self._blame.is_suspect(history) and not (history.stepped_aside or can_sample(batch, history)):
                history.stepped_aside, batch.group = True, None
                return Requeue(STEP_ASIDE_SECONDS)  # other data makes a better probe
        if history and history.unconfirmed:
            return self._seek_control(batch, history, breakers)
        return self._vet_control(batch, breaker) if breaker.control.pending else None

    def _sample(self, batch: Batch, breaker: CircuitBreaker) -> Requeue:
        return Requeue(parts=self._blame.sample(batch, in_order=self._samples_in_order(batch, breaker)))

    def _samples_in_order(self, batch: Batch, breaker: CircuitBreaker) -> bool:
        """A sample stays ahead of its batch, so logs and metrics give their first record in an outage.

        If no other batch comes to show that those records are bad, the rest get their turn in the end.
        """
        seems_bad = breaker.result.outcome in REFUSALS or (batch.history and batch.history.family.has_strike)
        long_alone = (
            breaker.new_failures <= {batch.created}
            and breaker.failing
            and self._clock.monotonic() > breaker.failing_since + IN_ORDER_SECONDS
        )
        return self._signal is not Signal.TRACES and not (seems_bad or long_alone)

    def _repack(self, batch: Batch, parts: Parts) -> Requeue:
        for part in parts if batch.history else ():
            part.history = History(batch.history)
        return Requeue(parts=parts)

    def _judge(self, batch: Batch, history: History, breaker: CircuitBreaker) -> Requeue | GiveUp | None:
        """Act on a batch's strikes. None if it should be sent again."""
        if history.strikes and self._awaits_sample(batch, history):
            return Requeue(SAMPLE_POLL_SECONDS)
        usual_pauses = breaker.usual_pauses(history.result)
        if parts := self._blame.investigate(batch, history, usual_pauses):
            return Requeue(parts=parts)
        if reason := self._blame.conviction(batch, history, rate_limited=usual_pauses > 0):
            return GiveUp(reason)
        refusal_stands = history.refused and history.strikes and not history.failed_size
        if refusal_stands and self._blame.is_in_doubt(batch, history):
            # Some backends answer 400 for a rate limit. The wait also earns budget for splitting it.
            wait = history.failed_at + DOUBTED_REFUSAL_SECONDS - self._clock.monotonic()
            if wait > 0:
                batch.group = None
                return Requeue(wait)
        return None

    def _awaits_sample(self, batch: Batch, history: History) -> bool:
        return batch.count > 1 and self._clock.monotonic() < history.family.sampled_at + SAMPLE_WAIT_SECONDS

    def _seek_control(self, batch: Batch, history: History, breakers: list[CircuitBreaker]) -> Step | None:
        """Get another request accepted, to confirm the batch's failure. None if it should be sent again."""
        breaker = governing(breakers)
        if self._awaits_sample(batch, history):
            return Requeue(SAMPLE_POLL_SECONDS)
        if can_sample(batch, history) and batch.created >= breaker.control.since:
            return self._sample(batch, breaker)
        batch.group = None  # or it would hold up the rest of its source, which the control may come from
        if not history.stepped_aside or breaker.in_flight:
            history.stepped_aside = True
            return Requeue(STEP_ASIDE_SECONDS)
        if not (history.sought_control or breaker.control.pending or breaker.pauses):
            history.sought_control = True
            breaker.control.request()
            return Requeue(STEP_ASIDE_SECONDS)
        return self._without_control(batch, history, breakers)

    def _without_control(self, batch: Batch, history: History, breakers: list[CircuitBreaker]) -> Step | None:
        """The store has no other data to confirm the batch's failure with."""
        breaker, now = governing(breakers), self._clock.monotonic()
        source = breaker if isinstance(breaker, SourceBreaker) else None
        alone = breaker.new_failures <= {batch.created} and not (source and source.has_others_than(batch))
        large = batch.size > self._sizes.bytes.accepted
        if alone and self._empty.can_confirm(batch, history, large=large):
            return Attempt(batch, breakers, now, empty=True)
        breaker.control.find_none()
        if self._blame.is_suspect(history) or (history.refused and breakers[-1].sends_bad_data):
            # The backend may keep the valid part of a refused request, so waiting is better than resending.
            return Requeue(1.0) if history.refused and now < history.failed_at + LONGEST_BACKOFF else None
        if not breaker.pauses:
            breaker.fail(history.result, history.failed_at)
            breaker.pause(now)
        breaker.forget_unconfirmed()
        history.unconfirmed = False
        return Requeue()

    def _vet_control(self, batch: Batch, breaker: CircuitBreaker) -> Requeue | None:
        """None if the batch may be the control, which should differ from all that has failed."""
        control = breaker.control
        if batch.created >= control.since and not self._has_been_tried(batch, breaker):
            untried, tried = by_failure(batch, control.failed_sources) if control.by_source else ([], [])
            if not tried:
                return None
            if untried:
                return self._repack(batch, splitting.from_entries(batch, [untried, tried]))
        control.skip(batch)
        if not control.pending and breaker.pauses:
            breaker.forget_unconfirmed()
        if breaker is not self._sources.destination:
            batch.group = None
        return Requeue(STEP_ASIDE_SECONDS)

    def _has_been_tried(self, batch: Batch, breaker: CircuitBreaker) -> bool:
        """Whether the batch has nothing new to offer as a control."""
        history: History | None = batch.history
        if history is None or not (breaker.doubts(history.family) or breaker.result.outcome in REFUSALS):
            return False
        if breaker.control.waits and not history.unconfirmed:  # a rate limit cut its try short
            return False
        if batch.count > 1 and not history.family.accepted:
            most = MOST_SAMPLES_IN_ORDER if self._samples_in_order(batch, breaker) else len(SAMPLE_POSITIONS)
            return history.family.samples >= most
        last_change = max(breaker.accepted_at, breaker.control.probe_changed_at)
        return math.isfinite(history.tried_at) and history.tried_at >= last_change

    def _wants_small_probe(self, breaker: CircuitBreaker, history: History | None) -> bool:
        """A rate limit counts requests, and a small probe would use up its turn. So it gets whole retries."""
        outcome = breaker.result.outcome
        probing = (breaker.pauses or breaker.control.pending) and outcome is not Outcome.UNREACHABLE
        if not probing or (history and self._blame.is_suspect(history)):
            return False
        if outcome in RATE_LIMITS and not breaker.control.pending:
            usual = breaker.usual_pauses(breaker.result)
            return breaker.pauses > (usual + 2 if usual else 1)
        return True
