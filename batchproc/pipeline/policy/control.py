"""Choosing the control: a small request with other data, sent straight after a failed probe.

If the control passes, the destination is up, and the probe's data is suspect. If the outage ends between the
two, the control has overtaken older data. So for logs and metrics it is taken from near the oldest.
"""

import math
from collections.abc import Hashable

from batchproc.host.clock import Clock
from batchproc.otlp.sender import ExportResult, Outcome
from batchproc.pipeline.policy.history import REFUSALS, History
from batchproc.signals import Signal
from batchproc.stores.contract import Batch

STEP_ASIDE_SECONDS = 0.05  # how long a batch is put back for, so that the store offers the next
MOST_SKIPS, SINGLE_SKIP = 16, 1 / 16
"""A skipped batch may have been read from a file, so one search skips few. Single records count for less."""
LONGEST_CHAIN = 32
METRIC_CONTROLS_IN_ORDER = 500
LONGEST_STRIDE_NS = 600 * 10**9
EMPTY_REFUSED_SECONDS, NEXT_BATCH_SECONDS = 60.0, 6.0


class Control:
    """One breaker's search, which moves on through the backlog for as long as the controls fail too."""

    def __init__(self, signal: Signal, clock: Clock) -> None:
        self._signal = signal
        self._clock = clock
        self.pending = False  # the next attempt is to be a control
        self.waits = False  # it has met a rate limit, and so is to be sent again after the pause
        self.by_source = False  # it is to come from a tenant or resource that is not among `failed_sources`
        self.failed_sources: set[Hashable] = set()
        self._since = self._source_since = self._first_created = self._failures = 0
        self._skips = 0.0
        self.skipped_until = -math.inf
        """When all that was skipped is due again. Later data must not overtake it meanwhile."""
        self._has_passed = False
        self._probe_code = ""
        self.probe_changed_at = -math.inf
        self._chain_left = 0
        self._tried_every_source = False

    @property
    def since(self) -> int:
        """The control comes from a batch that was created at or after this time."""
        return self._source_since if self.pending and self.by_source else self._since

    def request(self, *, by_source: bool = False) -> None:
        self.pending, self.by_source, self.waits, self._skips = True, by_source, False, 0
        self._chain_left = 0 if by_source and self._tried_every_source else LONGEST_CHAIN

    def note_probe(self, code: str) -> None:
        """If the probe's answer has changed, the earlier controls failed for a reason that is gone."""
        if code != self._probe_code:
            self._probe_code, self.probe_changed_at = code, self._clock.monotonic()
            self.restart()

    def cancel(self) -> None:
        self.pending = self.waits = False

    def restart(self) -> None:
        self._since = self._failures = 0
        self._has_passed = False

    def forget_sources(self, *, all_tried: bool = False) -> None:
        self.failed_sources.clear()
        self._source_since, self._tried_every_source = 0, all_tried

    def try_next(self, *, partly_accepted: bool) -> bool:
        """Whether another control follows at once: from an untried source, or a *partly_accepted* batch."""
        if not (self.by_source or partly_accepted) or self._chain_left == 0:
            return False
        self._chain_left, self._skips = self._chain_left - 1, 0
        return True

    def skip(self, batch: Batch) -> None:
        """The store has offered a batch that will not do."""
        self._skips += 1 if batch.count > 1 else SINGLE_SKIP
        self.skipped_until = self._clock.monotonic() + STEP_ASIDE_SECONDS
        if batch.created < self.since:  # the store had nothing newer
            if self._skips >= MOST_SKIPS:
                self.find_none()
            return
        if self.by_source:
            self._source_since = batch.created
        elif self._skips >= MOST_SKIPS:
            self._since = batch.created + 1
        self.pending = self._skips < MOST_SKIPS

    def find_none(self) -> None:
        """Nothing newer is waiting. Start again from the oldest, unless only the newer has been passing."""
        if self.pending and self.by_source:
            self.forget_sources(all_tried=True)
        elif not self._has_passed or self._clock.random() < 1 / 16:
            self.restart()
        self.cancel()

    def passed(self) -> None:
        self._has_passed |= not self.by_source
        self.cancel()

    def failed(self, batch: Batch, result: ExportResult) -> None:
        if self.by_source or (result.outcome is Outcome.THROTTLED and result.code != self._probe_code):
            return
        refused = result.outcome in REFUSALS
        if not self._failures:
            self._first_created = batch.created
        self._failures += 1
        self._since = batch.created + 1 + max(self._stride(batch, refused), 0)
        if self._signal is not Signal.TRACES and not refused and self._clock.random() < 0.25:
            self.restart()

    def _stride(self, batch: Batch, refused: bool) -> int:
        if self._signal is Signal.LOGS and not refused:
            return 0
        if self._signal is Signal.METRICS and (not refused or self._failures < METRIC_CONTROLS_IN_ORDER):
            return 0
        # A long backlog may begin with hours of data that the backend finds too old.
        return min((batch.created - self._first_created) // 4, LONGEST_STRIDE_NS)


class EmptyControl:
    """When a request with no records can stand in for other data.

    It tests only the key and the route: a gateway may pass it while the backend behind fails all data.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._newest_accepted = 0
        self._refused_until = -math.inf

    def note_accepted(self, batch: Batch) -> None:
        self._newest_accepted = max(self._newest_accepted, batch.created)

    def note_refused(self) -> None:
        """Some backends refuse every empty request."""
        self._refused_until = self._clock.monotonic() + EMPTY_REFUSED_SECONDS

    def can_confirm(self, batch: Batch, history: History, *, large: bool) -> bool:
        """A refusal needs some data to have passed before, and any other failure some that is no older."""
        if self._clock.monotonic() < self._refused_until:
            return False
        if history.refused and 0 < self._newest_accepted < batch.created:
            # If a whole batch is refused, the next may show that everything is.
            waited = self._clock.monotonic() - history.family.first_failed_at
            return not history.family.samples or waited >= NEXT_BATCH_SECONDS
        rate_limited = history.result.outcome is Outcome.THROTTLED and not large
        return self._newest_accepted >= batch.created and not rate_limited
