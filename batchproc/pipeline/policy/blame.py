"""Finding the records that make a request fail, within a budget, and judging when the evidence suffices."""

import math

from batchproc.host.clock import Clock
from batchproc.otlp.requests import describe
from batchproc.otlp.sender import ExportResult, Outcome
from batchproc.pipeline import splitting
from batchproc.pipeline.policy.history import MEMORY_SECONDS, SAMPLE_POSITIONS, Family, History, Split
from batchproc.pipeline.policy.sizes import SizeLimits
from batchproc.pipeline.splitting import Parts
from batchproc.stores.contract import Batch

STOCK_BATCH = 512  # A batch that we grew past the stock processor's size is never given up whole
MOST_ROUNDS = 3
FAILURES_TO_SPLIT = 4
BUDGET, BUDGET_PER_SECOND = 100.0, 1.0
"""The requests that may be spent on finding bad records within what one client sent."""
REFUSAL_STRIKES, FAILURE_STRIKES = 2, 6
SECONDS_PER_SUSPECT = 10.0


class Blame:
    """A failing batch is first sampled, a record at a time. Once the backend takes one of them, it is split
    in at most three rounds, down to single records: so a backend that keeps the valid part of a refused
    request sees most records twice, and few more often.
    """

    def __init__(self, sizes: SizeLimits, clock: Clock) -> None:
        self._sizes = sizes
        self._clock = clock
        self._tolerance = Tolerance()
        self._budget, self._budget_at = BUDGET, clock.monotonic()
        self._dead_letter_at = -math.inf
        self._near_limit = False
        self._suspects: dict[int, float] = {}
        """When each batch last failed, other than by a refusal, while others passed. By creation time."""

    def tolerated_strikes(self, history: History) -> int:
        return self._tolerance.of(history.result, self._clock.monotonic())

    def is_suspect(self, history: History) -> bool:
        """Whether there is so much evidence against a batch that its failing is no sign of an outage."""
        strikes = history.strikes or int(history.family.has_strike and history.family.seems_all_bad)
        return strikes > self.tolerated_strikes(history)

    def is_in_doubt(self, batch: Batch, history: History) -> bool:
        """Whether a refusal may be a rate limit's: its like have passed, in this batch or on a later try."""
        return (batch.count > 1 and history.family.accepted) or self.tolerated_strikes(history) > 0

    def accepted(self, batch: Batch, history: History) -> None:
        history.family.accepted = True
        self._tolerance.note_accepted(history, self._clock.monotonic())
        if history.strikes:
            self._suspects.pop(batch.created, None)
        if history.failed_size and not self._sizes.have_accepted(*history.failed_size):
            # Either an outage has ended, or the batch was one record over a limit. Twice, it is the limit.
            self._near_limit = not self._near_limit
            if not self._near_limit:
                self._sizes.lower(*history.failed_size)
        if split := history.split:
            split.undelivered -= batch.count
            if split.undelivered == 0:
                self._budget += split.parts
                flaky = self._tolerance.of(split.result, self._clock.monotonic()) > 0
                if not (flaky and self._sizes.have_accepted(split.size, split.count)):
                    self._sizes.lower(split.size, split.count)

    def suspect(self, batch: Batch) -> None:
        self._suspects[batch.created] = now = self._clock.monotonic()
        self._suspects = {created: at for created, at in self._suspects.items() if now - at < 60}

    def sample(self, batch: Batch, *, in_order: bool = False) -> Parts:
        """Split one record off. Neighbours often share a fault, so samples spread out until one passes.

        With *in_order* it is always the first record, which says little about the others.
        """
        history: History = batch.history or History()
        family = history.family
        if not (family.accepted or (in_order and family.positions)):  # the first position is the first record
            family.sample_position = SAMPLE_POSITIONS[family.positions % len(SAMPLE_POSITIONS)]
            family.positions += 1
        index = 0 if in_order else round(family.sample_position * (batch.count - 1))
        sample, rest = parts = splitting.off_record(batch, index)
        sample.history, rest.history = History(history), history
        sample.history.is_sample = True
        if history.failures:
            history.failed_size = (batch.size, batch.count)
        history.earlier_strikes = history.strikes + history.unconfirmed
        family.samples += 1
        family.sampled_at = history.tried_at = self._clock.monotonic()
        return parts

    def investigate(self, batch: Batch, history: History, usual_pauses: int) -> Parts:
        """The parts to send instead of a batch that fails while others pass, if they may show the cause."""
        family = history.family
        tolerated = self.tolerated_strikes(history)
        failures = FAILURES_TO_SPLIT + 2 * usual_pauses
        if self._sizes.have_accepted(batch.size, batch.count):
            failures *= 3 + tolerated
        else:
            tolerated = min(tolerated, 2)
        # A tight rate limit refuses every control, so there the batch earns no strikes.
        only_samples_pass = family.accepted and history.failures >= failures
        if batch.count == 1 or (history.strikes <= tolerated and not only_samples_pass):
            return ()
        if parts := self.unmerge(batch, history):
            return parts
        if family.accepted:
            count = _fan_out(batch.count, MOST_ROUNDS - history.rounds)
            if self._spend(count) or self._may_be_too_large(batch):
                history.rounds += 1
                parts = splitting.evenly(batch, count, backwards=family.passes_at_end)
                return self._split(batch, history, parts)
        elif not family.seems_all_bad:
            if not family.samples or self._spend(1) or self._may_be_too_large(batch):
                return self.sample(batch)
        elif batch.count > STOCK_BATCH:
            count = min(math.ceil(batch.count / STOCK_BATCH), splitting.MOST_PARTS)
            return self._split(batch, history, splitting.evenly(batch, count))
        return ()

    def unmerge(self, batch: Batch, history: History) -> Parts:
        """The requests that were merged into the batch, each to be judged as if it had come by itself."""
        parts = splitting.unmerged(batch, backwards=history.family.passes_at_end)
        if len(parts) < 2:
            return ()
        for part in self._split(batch, history, parts):
            part.history.family = Family(history.family.first_failed_at)
        return parts

    def conviction(self, batch: Batch, history: History, *, rate_limited: bool) -> str | None:
        """The reason to dead-letter a batch that `investigate` has left whole, if there is one."""
        result, family, now = history.result, history.family, self._clock.monotonic()
        strikes = self.tolerated_strikes(history)
        oversize = batch.size > self._sizes.bytes.accepted
        if history.refused:
            like_sibling = family.has_dead_letter and not self.is_in_doubt(batch, history)
            known = history.was_dead_letter or like_sibling
            needed, seconds = 1 if known else REFUSAL_STRIKES, 0.0
        elif result.outcome is Outcome.THROTTLED and (rate_limited or not oversize):
            needed, seconds = FAILURE_STRIKES, MEMORY_SECONDS
        else:  # many suspects at once point to a partial outage, such as one shard's
            needed = FAILURE_STRIKES
            seconds = min(SECONDS_PER_SUSPECT * max(len(self._suspects), 1), MEMORY_SECONDS)
        if history.failed_size:  # the fault may have left with the sample
            return None
        if history.strikes < needed + 2 * strikes or now - family.first_failed_at < seconds:
            return None
        family.has_dead_letter, self._dead_letter_at = True, now
        if batch.count == 1 and result.outcome is Outcome.TOO_LARGE:
            record = describe(batch.request.signal, batch.request.data)
            return f"{record} is too large by itself, at {batch.size} bytes: {result.detail}"
        return result.detail if history.refused else f"{result.detail}, again and again while others passed"

    def _may_be_too_large(self, batch: Batch) -> bool:
        """Splitting for size is outside the budget, unless bad data has lately been the likelier cause."""
        if batch.count > STOCK_BATCH:
            return True
        data_is_bad = self._clock.monotonic() - self._dead_letter_at < MEMORY_SECONDS
        return not data_is_bad and not self._sizes.have_accepted(batch.size, batch.count)

    def _spend(self, requests: int) -> bool:
        now = self._clock.monotonic()
        self._budget = min(self._budget + (now - self._budget_at) * BUDGET_PER_SECOND, BUDGET)
        self._budget_at = now
        if self._budget < requests:
            return False
        self._budget -= requests
        return True

    def _split(self, batch: Batch, history: History, parts: Parts) -> Parts:
        history.split = Split(batch.size, batch.count, len(parts), history.result)
        for part in parts:
            part.history = History(history)
        return parts


def can_sample(batch: Batch, history: History) -> bool:
    """Whether one of a failed batch's own records can serve as its control."""
    return batch.count > 1 and not history.family.seems_all_bad


def _fan_out(count: int, most_rounds: int) -> int:
    """How many parts bring this many records down to single ones in one, two or three rounds."""
    rounds = max(min(1 if count <= 16 else 2 if count <= 256 else 3, most_rounds), 1)
    return min(math.ceil(count ** (1 / rounds)), splitting.MOST_PARTS)


class Tolerance:
    """By answer, the most strikes that a request has lately had and then been accepted unchanged.

    One broken server among several fails innocent requests again and again. The more that is seen, the more
    it takes to blame a request.
    """

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, float]] = {}

    def note_accepted(self, history: History, now: float) -> None:
        if (strikes := history.strikes - history.earlier_strikes) > 0 and not history.failed_size:
            most = max(strikes, self.of(history.result, now))
            self._seen[history.result.code] = (most, now + MEMORY_SECONDS)

    def of(self, result: ExportResult, now: float) -> int:
        strikes, until = self._seen.get(result.code, (0, 0.0))
        return strikes if now < until else 0
