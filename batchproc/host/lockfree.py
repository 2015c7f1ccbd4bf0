"""Synchronisation for code that a signal handler or finalizer may re-enter, where a mutex would deadlock.

Each operation is one call on a built-in container, which is atomic with or without the GIL.
"""

from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """A value that is set at most once."""

    def __init__(self) -> None:
        self._cell: dict[None, T] = {}

    def get(self) -> T | None:
        return self._cell.get(None)

    def set(self, value: T) -> T:
        """Returns the value that was set first, which may be another thread's."""
        return self._cell.setdefault(None, value)


class TryLock:
    """A lock that nobody waits for. Any thread may release it."""

    def __init__(self) -> None:
        self._free = [True]

    @property
    def locked(self) -> bool:
        return not self._free

    def try_acquire(self) -> bool:
        try:
            return self._free.pop()
        except IndexError:
            return False

    def release(self) -> None:
        self._free.append(True)
