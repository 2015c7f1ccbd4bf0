"""The policy's only sources of time and chance."""

import random
from collections.abc import Callable
from typing import NamedTuple

from batchproc.host import clock


class Clock(NamedTuple):
    now: Callable[[], float]
    """Monotonic seconds."""
    wall_ns: Callable[[], int]
    """Nanoseconds since the epoch, as in `Batch.created`."""
    random: Callable[[], float]
    """From 0 to 1."""


# The application may have seeded the shared generator, and forked workers must not retry in step.
SYSTEM_CLOCK = Clock(clock.monotonic, clock.time_ns, random.SystemRandom().random)
