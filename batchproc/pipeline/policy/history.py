"""What has happened to a batch, and to the batches that it was split from."""

import math

from batchproc.otlp.sender import ExportResult, Outcome

REFUSALS = (Outcome.REFUSED, Outcome.TOO_LARGE)  # the answers that claim a fault in the request itself
MOST_SAMPLES = 3  # if this many fail while other data passes, the whole batch is taken to be bad
MOST_SAMPLES_IN_ORDER = 2  # samples from the front are neighbours, so more of them would say little
SAMPLE_POSITIONS = (0, 1, 1 / 2, 3 / 4, 1 / 4, 7 / 8, 5 / 8, 3 / 8, 1 / 8)
MEMORY_SECONDS = 600.0  # how long the policy acts on what it has seen of a backend's habits


class Family:
    """What all the parts of one request share."""

    def __init__(self, first_failed_at: float = math.inf) -> None:
        self.first_failed_at = first_failed_at
        self.accepted = False  # the backend has taken one of its records, so splitting the rest may save more
        self.failures = 0
        self.samples = 0  # records that were split off to be sent alone
        self.positions = 0  # those of the samples that took the next of SAMPLE_POSITIONS
        self.sample_position = 0.0
        self.sampled_at = -math.inf  # when the latest sample was split off, until it is answered
        self.has_strike = self.has_dead_letter = False

    @property
    def passes_at_end(self) -> bool:
        """Then its parts are sent last to first, or a run of refused ones could hide the good."""
        return self.accepted and self.sample_position > 1 / 2

    @property
    def seems_all_bad(self) -> bool:
        return not self.accepted and self.positions >= MOST_SAMPLES


class Split:
    """A failed request that was split. If all its records then pass, its size was to blame."""

    def __init__(self, size: int, count: int, parts: int, result: ExportResult) -> None:
        self.size = size
        self.count = self.undelivered = count
        self.parts = parts
        self.result = result


class History:
    """The failures of one batch, which may be part of a request that was split.

    A failure says nothing of the data until the backend has gone straight on to accept something else.
    Until then it is *unconfirmed*. If that comes to pass, it is a *strike*.
    """

    def __init__(self, parent: "History | None" = None) -> None:
        self.family: Family = parent.family if parent else Family()
        self.split: Split | None = parent.split if parent else None
        self.rounds: int = parent.rounds if parent else 0
        """How many times it has been split in search of bad records."""
        self.failed_at: float = parent.failed_at if parent else math.inf
        """When it last failed, or else the batch that it was part of."""
        self.was_dead_letter: bool = parent.was_dead_letter if parent else False
        """The batch is a dead letter being replayed, so a refusal needs no more evidence."""
        self.breaker: object = parent.breaker if parent else None
        """The one that its last failure counted against."""
        self.tried_at = -math.inf  # when it last failed by itself, or gave a sample
        self.result = ExportResult(Outcome.DELIVERED)
        self.failures = self.pauses = self.strikes = self._other_strikes = 0
        self.earlier_strikes = 0
        """The strikes from before a sample last left it, which may have been the sample's fault."""
        self.failed_size: tuple[int, int] | None = None
        """The batch's bytes and records when it last failed, if a sample has left it since."""
        self.unconfirmed = self.stepped_aside = self.sought_control = self.is_sample = False

    @property
    def refused(self) -> bool:
        return self.result.outcome in REFUSALS

    def confirm(self) -> None:
        self.unconfirmed, self.family.has_strike = False, True
        self.strikes += 1

    def clear(self) -> None:
        """Forget the evidence, which has turned out to concern its tenant or resource."""
        self.failures = self.strikes = self.earlier_strikes = self._other_strikes = 0
        self.unconfirmed = self.family.has_strike = False

    def fail(self, result: ExportResult, now: float) -> None:
        if (result.outcome in REFUSALS) != self.refused:  # a refusal and any other failure are judged apart
            self.strikes, self._other_strikes = self._other_strikes, self.strikes
            self.failures = self.earlier_strikes = 0
        self.result, self.failed_at, self.failed_size = result, now, None
        self.failures, self.tried_at = self.failures + 1, now
        self.unconfirmed = self.stepped_aside = self.sought_control = False
        family = self.family
        family.first_failed_at = min(family.first_failed_at, now)
        family.failures += 1
        if self.is_sample:
            family.sampled_at = -math.inf
