"""Real threads and locks, whatever gevent or eventlet has patched, and waits that let greenlets run."""

from _thread import RLock  # the one lock type that gevent and eventlet do not patch
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from batchproc import _native
from batchproc._native import Notifier
from batchproc.host import clock, green
from batchproc.host.lockfree import Once, TryLock
from batchproc.internals import runtime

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


calling_exporter: ContextVar[Any] = ContextVar("batchproc.calling_exporter", default=None)
"""The target whose exporter this thread is calling, if it is one of ours and is in such a call."""


class Latch:
    """An event that is set once. It takes no lock, so signal handlers and finalizers may use it."""

    __slots__ = ("_notifiers", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._notifiers: list[Notifier] = []

    def set(self) -> None:
        self.is_set = True
        for notifier in self._notifiers[:]:
            notifier.notify()

    def wait(self, deadline: float, *, exclusive: bool = False) -> bool:
        """Wait until set, or until *deadline* on the monotonic clock.

        Under gevent or eventlet the thread's other greenlets keep running, unless *exclusive*.
        """
        if self.is_set:
            return True
        notifier = Notifier()
        self._notifiers.append(notifier)
        try:
            with green.waiting(notifier.wait, exclusive=exclusive) as pause:
                while not self.is_set and (remaining := deadline - clock.monotonic()) > 0:
                    pause(remaining)
        finally:
            self._notifiers.remove(notifier)
        return self.is_set


def spawn(name: str, function: Callable[[], object]) -> Latch:
    """Run *function* on a new thread with instrumentation suppressed. The latch is set when it ends."""
    ended = Latch()

    def run() -> None:
        try:
            runtime.suppress_instrumentation()
            function()
        finally:
            runtime.forget_this_thread()
            green.thread_ended(ended)
            ended.set()

    green.thread_starting(ended)
    try:
        _native.start_thread(run, name)
    except RuntimeError:
        green.thread_ended(ended)
        raise
    return ended


class OnDemandThread:
    """At most one thread, which runs *work* until *has_work* is false. Starting it takes no lock."""

    def __init__(self, name: str, work: Callable[[], object], has_work: Callable[[], object]) -> None:
        self._name, self._work, self._has_work = name, work, has_work
        self._current: Once[TryLock] = Once()

    def start(self) -> bool:
        """False if no thread can be had. The next call tries again."""
        turn = TryLock()  # the new thread takes it, unless this call fails before that thread runs
        try:
            if self._current.set(turn) is turn:
                spawn(self._name, lambda: self._run() if turn.try_acquire() else None)
        except BaseException as error:  # a signal handler may raise on either side of the thread's start
            if self._current.get() is turn and turn.try_acquire():
                self._current = Once()
            if _native.is_interrupt(error) or not isinstance(error, RuntimeError):
                raise
            return False
        return True

    def _run(self) -> None:
        while self._has_work():
            self._work()
        self._current = Once()
        if self._has_work():  # it came too late for the loop, and too early to start a thread
            self.start()
