"""Real threads and locks, whatever gevent has patched, and waits that let greenlets run."""

import sys
import threading
from _thread import RLock as Mutex  # the one lock type that gevent leaves alone
from collections.abc import Callable

from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY, attach, set_value

from batchproc import _native
from batchproc._native import Bell
from batchproc.host import clock

__all__ = ["Latch", "Mutex", "spawn"]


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

        Under gevent the thread's other greenlets keep running, unless *exclusive*.
        """
        bell = Bell()
        self._bells.append(bell)
        pause = bell.wait if exclusive or not _in_greenlet() else _yield_to_hub
        try:
            while not self.is_set and (remaining := deadline - clock.monotonic()) > 0:
                pause(remaining)
        finally:
            self._bells.remove(bell)
        return self.is_set


def _in_greenlet() -> bool:
    """Whether this thread runs a gevent hub that can be switched to."""
    hubs = sys.modules.get("gevent._hub_local")
    hub = hubs and hubs.get_hub_if_exists()
    return hub is not None and hub is not sys.modules["greenlet"].getcurrent()


def _yield_to_hub(seconds: float) -> None:
    sys.modules["gevent"].sleep(min(seconds, 0.002))


def spawn(name: str, function: Callable[[], object]) -> Latch:
    """Run *function* on a new thread with instrumentation suppressed. The latch is set when it ends."""
    ended = Latch()

    def run() -> None:
        try:
            attach(set_value(_SUPPRESS_INSTRUMENTATION_KEY, True))
            function()
        finally:
            # Logging registers a stand-in for a foreign thread, which Python 3.12 and older never forget.
            if sys.version_info < (3, 13):
                threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]
            ended.set()

    _native.start_thread(run, name)
    return ended
