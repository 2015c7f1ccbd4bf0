"""What the policy can decide for a leased batch."""

from enum import Enum, auto
from typing import NamedTuple

from batchproc.pipeline.policy.breaker import CircuitBreaker
from batchproc.pipeline.splitting import Parts
from batchproc.stores.contract import Batch


class Attempt(NamedTuple):
    """Send it."""

    batch: Batch
    breakers: list[CircuitBreaker]
    """The destination's, and then any of its tenant's and resource's."""
    started: float
    empty: bool = False
    """Send a request with no records instead, as the control when there is no other data."""


class Requeue(NamedTuple):
    """Put it, or the parts that replace it, back in the store."""

    delay: float = 0.0
    parts: Parts = ()


class GiveUp(NamedTuple):
    """Make it a dead letter or, if it cannot be kept as one, drop it."""

    reason: str
    keep: bool = True


class Delivered(Enum):
    DELIVERED = auto()
