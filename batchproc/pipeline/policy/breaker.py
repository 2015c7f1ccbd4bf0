"""The circuit breaker of a destination, or of one tenant or resource within it."""

import math

from batchproc.host.clock import Clock
from batchproc.otlp.sender import ExportResult, Outcome
from batchproc.pipeline.policy.control import Control
from batchproc.pipeline.policy.history import REFUSALS, Family, History
from batchproc.signals import Signal

FIRST_BACKOFF, FLUSH_BACKOFF = 0.1, 1.0
USUAL_BACKOFF, LONGEST_BACKOFF = 5.0, 30.0
MAX_RETRY_AFTER = 3600.0
RATE_LIMITS = (Outcome.THROTTLED, Outcome.RETRY)  # some gateways answer 503 for a rate limit
RATE_LIMIT_SECONDS = 60.0
"""A failure that waiting ends within this time is taken for a rate limit, and remembered as long."""


def backoff(clock: Clock, failures: int, failing_since: float) -> float:
    """The pause doubles up to 5 s. From there it is a twentieth of the failure's age, up to 30 s."""
    most = min(max((clock.monotonic() - failing_since) / 20, USUAL_BACKOFF), LONGEST_BACKOFF)
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 16), most) * (0.8 + 0.4 * clock.random())


class CircuitBreaker:
    """Once it has paused, requests are probes: small, and sent one at a time, each after a longer pause."""

    def __init__(self, signal: Signal, clock: Clock) -> None:
        self._signal = signal
        self._clock = clock
        self.control = Control(signal, clock)
        self.failing = False
        self.failing_since = self.failed_at = self.accepted_at = -math.inf
        self.held_until = -math.inf  # the end of the wait that the backend asked for
        self.result = ExportResult(Outcome.DELIVERED)  # to the latest failed attempt
        self.pauses = self.refusals = 0  # counted since the last success
        self.in_flight = 0
        self.sends_bad_data = False  # of a tenant or resource: its data has been refused while others passed
        self.new_failures: set[int] = set()
        """The creation times of up to two batches that first failed after data was last accepted."""
        self._paused_at = self._retry_at = -math.inf
        self._rate_limit = ("", 0, -math.inf)
        self._unconfirmed: set[History] = set()

    def opens_at(self, flush_pending_since: float | None = None) -> float:
        """When the next attempt may start. A waiting flush shortens our backoff, but not the backend's."""
        if self.control.pending and not self.control.waits:
            return -math.inf
        retry_at = self._retry_at
        if flush_pending_since is not None:
            pause = FIRST_BACKOFF if self._paused_at < flush_pending_since else FLUSH_BACKOFF
            retry_at = min(retry_at, self._paused_at + pause)
        return max(retry_at, self.held_until, self.control.skipped_until)

    def end_pause(self) -> None:
        self._retry_at = self.held_until = -math.inf

    def usual_pauses(self, result: ExportResult) -> int:
        """If this answer has lately been a rate limit's, how many pauses it took to get past. Otherwise 0."""
        code, pauses, until = self._rate_limit
        return pauses if code == result.code and self._clock.monotonic() < until else 0

    def accept(self, started: float, *, failed_before: bool) -> None:
        """The backend has accepted a request, which confirms the failures that came just before it."""
        if self.control.pending:
            self.held_until = -math.inf
            self.control.passed()
        elif self.pauses:  # the probe has passed, so its data was not to blame
            self.control.restart()
            self._learn_rate_limit(waiting_sufficed=failed_before)
        self.control.forget_sources()
        self.failing, self.pauses, self.refusals, self._retry_at = False, 0, 0, -math.inf
        self.accepted_at = max(self.accepted_at, started)
        for history in [one for one in self._unconfirmed if one.failed_at <= started]:
            self._unconfirmed.remove(history)
            if history.unconfirmed:
                history.confirm()

    def _learn_rate_limit(self, *, waiting_sufficed: bool) -> None:
        now, usual = self._clock.monotonic(), self.usual_pauses(self.result)
        if self.result.outcome not in RATE_LIMITS:
            return
        if waiting_sufficed and now - self.failing_since < RATE_LIMIT_SECONDS:
            self._rate_limit = (self.result.code, max(self.pauses, usual - 1), now + RATE_LIMIT_SECONDS)
        elif self.pauses > usual:
            self._rate_limit = ("", 0, now)

    def fail(self, result: ExportResult, started: float) -> None:
        if not self.failing:
            self.failing, self.failing_since = True, started
        self.result, self.failed_at = result, self._clock.monotonic()

    def pause(self, started: float) -> bool:
        """Back off after `fail`. False if the attempt was in flight with one that has caused a pause."""
        now, result = self._clock.monotonic(), self.result
        if result.retry_after:
            self.held_until = max(self.held_until, now + min(result.retry_after, MAX_RETRY_AFTER))
        if self.pauses and started < self._paused_at:
            return False
        self.pauses += 1
        self._paused_at = now
        # The controls of refused metrics advance by one collection a pause, so those pauses stay short.
        searching = self._signal is Signal.METRICS and result.outcome in REFUSALS and self.control.since
        self._retry_at = now + backoff(self._clock, self.pauses, now if searching else self.failing_since)
        unexplained = [history for history in self._unconfirmed if not _explains(result, history)]
        control_waits = bool(unexplained) and self.control.pending and not self.control.waits
        self.forget_unconfirmed()
        for history in unexplained:
            self.await_confirmation(history)
            history.stepped_aside = False
        self.control.pending = self.control.waits = control_waits
        return True

    def note_new_failure(self, created: int) -> None:
        if len(self.new_failures) < 2:
            self.new_failures.add(created)

    def await_confirmation(self, history: History) -> None:
        history.unconfirmed = True
        self._unconfirmed.add(history)

    def doubts(self, family: Family) -> bool:
        return any(history.family is family for history in self._unconfirmed)

    def forget_unconfirmed(self) -> None:
        self.control.cancel()
        while self._unconfirmed:
            self._unconfirmed.pop().unconfirmed = False


def _explains(result: ExportResult, history: History) -> bool:
    """Whether an outage with this answer may be why the batch failed. A rate limit is no outage."""
    rate_limit = result.outcome is Outcome.THROTTLED or (result.outcome in RATE_LIMITS and history.refused)
    return not rate_limit or result.code == history.result.code
