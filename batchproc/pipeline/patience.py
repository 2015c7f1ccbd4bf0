"""How long a flush or shutdown waits for a failing destination: as long as the stock exporters would."""

import math
from enum import Enum, auto
from typing import NamedTuple

from batchproc.otlp.sender import Answer, Target, Verdict

STOCK_RETRIES = (1.0, 3.0, 7.0, 15.0, 31.0)
"""When the stock exporters retry, in seconds after the first attempt, if that is within their timeout."""
STOCK_JITTER = 0.2
DENIED_SECONDS = 0.25
"""The stock exporters do not retry 401 and the like, but they do go on to their next batch."""
SAME_WAIT_SECONDS = 2.0
"""A shutdown that begins this soon after another gave up on the same server continues that one's wait."""


class Patience(Enum):
    """How long a caller retries data that stays safe if it gives up."""

    STOCK = auto()
    SHORT = auto()
    """For a second, since the spool is known to last."""
    NONE = auto()
    """The stock processor would not wait here at all."""


def retry_seconds(patience: Patience, timeout: float, failure: Answer, *, safe: bool, paused: bool) -> float:
    """How long to retry after *failure*. Until the destination is *paused*, the data may be the cause."""
    earliest = 1 - STOCK_JITTER
    last_retry = max([at for at in STOCK_RETRIES if at * earliest < timeout], default=0.0)
    seconds = last_retry * earliest if safe else min(last_retry, timeout)
    if failure.retry_after:
        seconds = min(max(failure.retry_after, 1.0) * (len(STOCK_RETRIES) + 0.5), timeout)
    if not paused:
        seconds = max(seconds, 1.0)
    elif safe and patience is Patience.NONE:
        return 0.0
    elif safe and failure.verdict in (Verdict.DENIED, Verdict.REFUSED):
        return DENIED_SECONDS
    return min(seconds, 1.0) if safe and patience is Patience.SHORT else seconds


class _Wait(NamedTuple):
    began: float
    ended: float


_given_up: dict[str, _Wait] = {}
"""By server. The SDK shuts its providers down one after another, and they should wait once between them."""


def server_of(target: Target) -> str:
    return target.name.split("://")[-1].partition("/")[0]


def note_given_up(target: Target, began: float, now: float) -> None:
    _given_up[server_of(target)] = _Wait(began, now)


def earlier_wait(target: Target, now: float) -> float:
    """When the wait began that a shutdown starting *now* continues. Infinite if there is none."""
    wait = _given_up.get(server_of(target))
    return wait.began if wait and now < wait.ended + SAME_WAIT_SECONDS else math.inf
