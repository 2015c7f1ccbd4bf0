"""A flush, and when it stops waiting for a failing destination: when the stock exporters would."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from batchproc.host import clock
from batchproc.host.threads import Latch
from batchproc.otlp.sender import Outcome, Target
from batchproc.pipeline.policy.decisions import Status

STOCK_RETRIES = (1.0, 3.0, 7.0, 15.0, 31.0)
"""When the stock exporters retry, in seconds after the first attempt, if that is within their timeout."""
STOCK_JITTER = 0.2
DENIED_SECONDS = 0.25
"""The stock exporters do not retry 401 and the like, but they do go on to their next batch."""
SAME_WAIT_SECONDS = 2.0
"""A shutdown that begins this soon after another gave up on the same server continues that one's wait."""
ANSWER_SECONDS, ANSWER_SHARE = 1.0, 0.4
"""Where the stock processor would not wait for an answer, we wait this long, or this part of the drain."""
PROBE_SECONDS = 0.2  # the wait for an answer from a destination that is known to be failing
EXPORTER_SECONDS = 7.0  # the least that a shutdown waits for another exporter, whose retries we cannot see


class GiveUpAfter(Enum):
    """How long a caller retries data that stays safe if it gives up."""

    STOCK_RETRIES = auto()
    ONE_SECOND = auto()  # the spool is known to last, or the caller is an `export`
    ONE_ATTEMPT = auto()  # the stock processor would not wait here at all


class Flush:
    """One flush, or a shutdown's drain. `Flushes` owns it until `done`, but a caller may lower `deadline`."""

    def __init__(self, deadline: float, give_up_after: GiveUpAfter, *, final: bool = False) -> None:
        self.deadline = deadline
        self.give_up_after = give_up_after
        self.final = final
        self.started = clock.monotonic()
        self.continues = math.inf  # when an earlier wait for this server began, if this one continues it
        self.sequence: int | None = None  # it waits for the records numbered below this
        self.complete = True  # that number covers every record that was received before the start
        self.drained = False  # all those records are settled, one way or another
        self.done = Latch()


class Wait(NamedTuple):
    """One caller's wait, as it stands now."""

    flush: Flush
    safe: bool  # giving up loses nothing
    newest_data_at: float
    """When the stock processor would have begun to export the last of the caller's records."""
    oldest_attempt: float | None  # when the oldest attempt in flight began, if there is one
    timeout: float
    status: Status


class Decision(NamedTuple):
    until: float  # when the caller gives up, or when that must be decided again
    attempt_at: float | None = None
    """The workers should make one last attempt, as if a flush had begun at this time."""


Rule = Callable[[Wait, float], Decision]


def for_exporter(wait: Wait, now: float) -> Decision:
    """The caller gets one attempt, if one can be made."""
    flush, status = wait.flush, wait.status
    if wait.oldest_attempt is not None:  # giving up costs a flush nothing, but costs a shutdown the data
        return Decision(wait.oldest_attempt + max(wait.timeout, EXPORTER_SECONDS * flush.final))
    if status.failing_since is None:
        return Decision(math.inf)
    if status.failed_at >= flush.started or status.held_until > flush.started + EXPORTER_SECONDS:
        return Decision(status.failing_since + EXPORTER_SECONDS)
    return Decision(math.inf if status.breaker_open else flush.started + EXPORTER_SECONDS)


def for_otlp(wait: Wait, now: float) -> Decision:
    flush, status = wait.flush, wait.status
    continued = flush.continues if wait.safe and status.accepted_at < flush.started else math.inf
    if wait.oldest_attempt is not None:
        attempt = max(wait.oldest_attempt, flush.started)
        return Decision(_abandons_attempt_at(wait, attempt, continued) if wait.safe else math.inf)
    if (began := status.failing_since) is None:
        return Decision(math.inf)
    seconds = _retry_seconds(wait)
    # At a shutdown the newest data gets all its retries, unless it is stored and the outage is long.
    if flush.final and not (wait.safe and began + seconds < flush.started):
        began = max(began, wait.newest_data_at)
    last_attempt = max(min(began, continued) + seconds, flush.started)
    if status.held_until > max(last_attempt, flush.started + seconds):
        return Decision(now)
    if now < last_attempt or status.failed_at >= last_attempt:
        return Decision(last_attempt)
    return Decision(math.inf if status.breaker_open else last_attempt + ANSWER_SECONDS, last_attempt)


def _abandons_attempt_at(wait: Wait, attempt: float, continued: float) -> float:
    """The stock exporters give each batch one timeout, however many attempts it takes."""
    flush, status = wait.flush, wait.status
    if flush.give_up_after is GiveUpAfter.ONE_ATTEMPT:
        share = (flush.deadline - flush.started) * ANSWER_SHARE
        return attempt + (PROBE_SECONDS if status.backing_off else max(ANSWER_SECONDS, share))
    began = math.inf if status.failing_since is None else max(status.failing_since, wait.newest_data_at)
    return max(min(began, continued) + wait.timeout, attempt + PROBE_SECONDS)


def _retry_seconds(wait: Wait) -> float:
    flush, failure, earliest = wait.flush, wait.status.last_failure, 1 - STOCK_JITTER
    last_retry = max([at for at in STOCK_RETRIES if at * earliest < wait.timeout], default=0.0)
    seconds = last_retry * earliest if wait.safe else min(last_retry, wait.timeout)
    if failure.retry_after:
        seconds = min(max(failure.retry_after, 1.0) * (len(STOCK_RETRIES) + 0.5), wait.timeout)
    if not wait.status.backing_off:  # the data may yet be the cause, and finding that out takes a moment
        seconds = max(seconds, 1.0)
    elif wait.safe and flush.give_up_after is GiveUpAfter.ONE_ATTEMPT:
        return 0.0
    elif wait.safe and failure.outcome in (Outcome.DENIED, Outcome.REFUSED):
        return DENIED_SECONDS
    return min(seconds, 1.0) if wait.safe and flush.give_up_after is GiveUpAfter.ONE_SECOND else seconds


_given_up: dict[str, tuple[float, float]] = {}
"""By server, when the last vain wait began and ended. The SDK shuts its providers down one after another."""


def server_of(target: Target) -> str:
    return target.name.split("://")[-1].partition("/")[0]


def note_given_up(target: Target, began: float, now: float) -> None:
    _given_up[server_of(target)] = began, now


def earlier_wait(target: Target, now: float) -> float:
    """The value of `Flush.continues` for a shutdown that starts *now*."""
    began, ended = _given_up.get(server_of(target), (math.inf, -math.inf))
    return began if now < ended + SAME_WAIT_SECONDS else math.inf
