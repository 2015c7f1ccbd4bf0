"""The one place that rebuilds state after a fork."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from batchproc._native import fork_generation

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value that a forked child does not inherit, even from a fork that skips Python's hooks.

    The parent's value stays referenced in the child, since freeing it could close the parent's connections.
    No method takes a lock.
    """

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self) -> T | None:
        return self._values.get(fork_generation())

    def set(self, value: T) -> T:
        """Returns the value that was set first in this process, which may be another thread's."""
        return self._values.setdefault(fork_generation(), value)

    def get_or_make(self, make: Callable[[], T]) -> T:
        """Threads that race may each call *make*, but all get the same value."""
        return self.set(make()) if (value := self.get()) is None else value


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """A function that returns this process's value, which *make* builds at the first call."""
    return partial(PerProcess[T]().get_or_make, make)


def on_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, for work that cannot wait until the child first uses a `PerProcess`."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
