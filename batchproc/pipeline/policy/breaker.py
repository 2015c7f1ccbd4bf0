"""The circuit breaker of a destination, or of one tenant or resource within it."""

import math

from batchproc.otlp.sender import Answer, Verdict
from batchproc.otlp.signals import Signal
from batchproc.pipeline.policy.clock import Clock
from batchproc.pipeline.policy.control import Control
from batchproc.pipeline.policy.history import REFUSALS, Family, History

FIRST_BACKOFF, HURRIED_BACKOFF = 0.1, 1.0
USUAL_BACKOFF, LONGEST_BACKOFF = 5.0, 30.0
MAX_RETRY_AFTER = 3600.0
RATE_LIMITS = (Verdict.THROTTLED, Verdict.RETRY)
"""Some gateways answer 503 for a rate limit."""
RATE_LIMIT_SECONDS = 60.0
"""A failure that waiting ends within this time is taken for a rate limit, and remembered as long."""


def backoff(clock: Clock, failures: int, failing_since: float) -> float:
    """It doubles up to 5 s. From there it is a twentieth of the failure's age, up to 30 s."""
    most = min(max((clock.now() - failing_since) / 20, USUAL_BACKOFF), LONGEST_BACKOFF)
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 16), most) * (0.8 + 0.4 * clock.random())


class Breaker:
    """Once it has paused, requests are probes: small, and sent one at a time, each after a longer pause."""

    def __init__(self, signal: Signal, clock: Clock) -> None:
        self._signal = signal
        self._clock = clock
        self.control = Control(signal, clock)
        self.failing = False
        self.failing_since = self.failed_at = self.accepted_at = -math.inf
        self.held_until = -math.inf
        """The end of the wait that the backend asked for."""
        self.answer = Answer(Verdict.DELIVERED)
        """To the latest failed attempt."""
        self.pauses = self.refusals = 0
        """Counted since the last success."""
        self.in_flight = 0
        self.sends_bad_data = False
        """Of a tenant or resource: its data has been refused while others passed."""
        self.new_failures: set[int] = set()
        """The creation times of up to two batches that first failed after data was last accepted."""
        self._paused_at = self._retry_at = -math.inf
        self._rate_limit = ("", 0, -math.inf)
        self._unconfirmed: set[History] = set()

    def opens_at(self, hurried_since: float | None = None) -> float:
        """When the next attempt may start. A waiting flush shortens our backoff, but not the backend's."""
        if self.control.pending and not self.control.waits:
            return -math.inf
        retry_at = self._retry_at
        if hurried_since is not None:
            pause = FIRST_BACKOFF if self._paused_at < hurried_since else HURRIED_BACKOFF
            retry_at = min(retry_at, self._paused_at + pause)
        return max(retry_at, self.held_until, self.control.skipped_until)

    def usual_pauses(self, answer: Answer) -> int:
        """If this answer has lately been a rate limit's, how many pauses it took to get past. Otherwise 0."""
        code, pauses, until = self._rate_limit
        return pauses if code == answer.code and self._clock.now() < until else 0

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
        now, usual = self._clock.now(), self.usual_pauses(self.answer)
        if self.answer.verdict not in RATE_LIMITS:
            return
        if waiting_sufficed and now - self.failing_since < RATE_LIMIT_SECONDS:
            self._rate_limit = (self.answer.code, max(self.pauses, usual - 1), now + RATE_LIMIT_SECONDS)
        elif self.pauses > usual:
            self._rate_limit = ("", 0, now)

    def fail(self, answer: Answer, started: float) -> None:
        if not self.failing:
            self.failing, self.failing_since = True, started
        self.answer, self.failed_at = answer, self._clock.now()

    def pause(self, started: float) -> bool:
        """Back off after `fail`. False if the attempt was in flight with one that has caused a pause."""
        now, answer = self._clock.now(), self.answer
        if answer.retry_after:
            self.held_until = max(self.held_until, now + min(answer.retry_after, MAX_RETRY_AFTER))
        if self.pauses and started < self._paused_at:
            return False
        self.pauses += 1
        self._paused_at = now
        # The controls of refused metrics advance by one collection a pause, so those pauses stay short.
        searching = self._signal is Signal.METRICS and answer.verdict in REFUSALS and self.control.since
        self._retry_at = now + backoff(self._clock, self.pauses, now if searching else self.failing_since)
        unexplained = [history for history in self._unconfirmed if not _explains(answer, history)]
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


def _explains(answer: Answer, history: History) -> bool:
    """Whether an outage with this answer may be why the batch failed. A rate limit is no outage."""
    rate_limit = answer.verdict is Verdict.THROTTLED or (answer.verdict in RATE_LIMITS and history.refused)
    return not rate_limit or answer.code == history.answer.code
