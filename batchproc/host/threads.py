"""Real threads and locks, whatever gevent or eventlet has patched, and waits that let greenlets run."""

import sys
import threading
from _thread import RLock  # the one lock type that gevent and eventlet do not patch
from collections.abc import Callable
from typing import TYPE_CHECKING

from batchproc import _native
from batchproc._native import Bell
from batchproc.host import clock, green

__all__ = ["Latch", "Mutex", "spawn"]

if TYPE_CHECKING:
    Mutex = RLock
else:

    class Mutex:
        """An `RLock` kept in slots, where `eventlet.monkey_patch` cannot swap it for a green lock."""

        __slots__ = ("__enter__", "__exit__", "_is_owned", "acquire", "release")

        def __init__(self):
            lock = RLock()
            for name in self.__slots__:
                setattr(self, name, getattr(lock, name))


class Latch:
    """An event that is set once. It takes no lock, so signal handlers and finalizers may use it."""

    __slots__ = ("_bells", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._bells: list[Bell] = []

    def set(self) -> None:
        self.is_set = True
        for bell in self._bells[:]:
            bell.ring()

    def wait(self, deadline: float, *, exclusive: bool = False) -> bool:
        """Wait until set, or until *deadline* on the monotonic clock.

        Under gevent or eventlet the thread's other greenlets keep running, unless *exclusive*.
        """
        if self.is_set:
            return True
        bell = Bell()
        self._bells.append(bell)
        try:
            with green.waiting(bell.wait, exclusive=exclusive) as pause:
                while not self.is_set and (remaining := deadline - clock.monotonic()) > 0:
                    pause(remaining)
        finally:
            self._bells.remove(bell)
        return self.is_set


def spawn(name: str, function: Callable[[], object]) -> Latch:
    """Run *function* on a new thread with instrumentation suppressed. The latch is set when it ends."""
    ended = Latch()

    def run() -> None:
        try:
            green.suppress_instrumentation()
            function()
        finally:
            # Logging registers a stand-in for a foreign thread, which Python 3.12 and older never forget.
            if sys.version_info < (3, 13):
                threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]
            green.thread_ended(ended)
            ended.set()

    green.thread_starting(ended)
    try:
        _native.start_thread(run, name)
    except RuntimeError:
        green.thread_ended(ended)
        raise
    return ended
