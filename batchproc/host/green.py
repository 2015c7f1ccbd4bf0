"""Runs the application's code on its hub, once gevent or eventlet has patched `threading`.

Their locks and sockets belong to one OS thread. A log handler or an exporter that uses them from one of our
threads can leave a greenlet waiting for ever. So our threads queue such calls, and a dispatcher greenlet
gives each a greenlet of its own, which is where the stock processor would make it.

The dispatcher polls: eventlet has no thread-safe way to wake a hub, and the application could close a pipe.
"""

import contextlib
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from batchproc import _native
from batchproc.host import clock
from batchproc.host.forks import per_process
from batchproc.host.lockfree import TryLock
from batchproc.internals.runtime import current_hub, green_library, suppress_instrumentation

T = TypeVar("T")

_BUSY_POLL_SECONDS = 0.002
_IDLE_POLL_SECONDS = 0.1
_STALLED_SECONDS = 0.25  # a hub that has not run the dispatcher for this long is taken to be blocked
_RESTART_SECONDS = 1.0


def _on_native_thread() -> bool:
    return _native.on_own_thread() and not _native.own_greenlet.get(False)


class _Call:
    def __init__(self, function: Callable[[], object], exports: bool) -> None:
        self.function = function
        self.exports = exports
        self.notifier = _native.Notifier()
        self.outcome: list[tuple[Any, BaseException | None]] = []
        self._claim = TryLock()

    def run(self) -> None:
        """Only the first caller runs the function."""
        if not self._claim.try_acquire():
            return
        try:
            self.outcome.append((self.function(), None))
        except BaseException as error:
            self.outcome.append((None, error))
        self.notifier.notify()


class _Dispatcher:
    """One process's queue of calls, and the greenlet that serves it while we have threads.

    It has no lock: any thread adds to the containers atomically, and the other fields are only hints.
    """

    def __init__(self) -> None:
        self.threads: set[object] = set()
        self.queue: deque[_Call] = deque()
        self.awaited: set[_Call] = set()
        self.blockers: set[object] = set()
        """The application's waits that may keep the hub from running, such as a drain's."""
        self.exports = False  # whether the hub has run an exporter, a session or a header function
        self.hub: Any = None
        self._greenlet: object = None
        self._polled_at = self._requested_at = self._dispatched_at = -math.inf

    def ensure_running(self) -> None:
        """Any thread may call it. It also replaces a dispatcher that the application has killed."""
        if (now := clock.monotonic()) <= self._polled_at + _RESTART_SECONDS:
            return
        hub = None if _native.on_own_thread() else current_hub()[1]
        if hub not in (None, self.hub) or now > self._requested_at + _RESTART_SECONDS:
            self._requested_at = now
            # The application's hub need not be on the main thread.
            _native.call_on_main_thread(self._start) if hub is None else self._start()

    def _start(self) -> None:
        self._greenlet = token = object()
        with contextlib.suppress(Exception):  # it would be raised in whatever the main thread is doing
            green_library().spawn(self._serve, token)
            self.hub = current_hub()[1]

    def _serve(self, token: object) -> None:
        # Greenlets survive a fork, but the child has a dispatcher of its own.
        while self._greenlet is token and self is _dispatcher():
            if not self.threads and not self.queue:
                self._polled_at = self._requested_at = -math.inf
                return
            self.dispatch()
            idle = self._polled_at - self._dispatched_at
            green_library().sleep(min(max(idle / 4, _BUSY_POLL_SECONDS), _IDLE_POLL_SECONDS))

    def dispatch(self) -> None:
        self._polled_at = clock.monotonic()
        with contextlib.suppress(IndexError):
            while True:
                green_library().spawn(self._run, self.queue.popleft())
                self._dispatched_at = self._polled_at

    def _run(self, call: _Call) -> None:
        if self is _dispatcher():
            self.exports |= call.exports
            _native.own_greenlet.set(True)
            suppress_instrumentation()
            call.run()

    def is_unavailable(self, waited: float) -> bool:
        """Whether the hub will not run a call, so that the thread that made it must."""
        if self.blockers:
            return not self.exports or min(waited, clock.monotonic() - self._polled_at) > _STALLED_SECONDS
        # The main thread has run no Python since the patch. The application's hub may be on another thread.
        return self._greenlet is None and waited > _RESTART_SECONDS


_dispatcher = per_process(_Dispatcher)


def thread_starting(thread: object) -> None:
    """Start the dispatcher now, since a main thread that is asleep in its hub cannot be asked later."""
    _dispatcher().threads.add(thread)
    if green_library():
        _dispatcher().ensure_running()


def thread_ended(thread: object) -> None:
    _dispatcher().threads.discard(thread)


def call(function: Callable[[], T], *, exports: bool = True) -> T:
    """Call the application's *function* where that is safe, and wait for it.

    *exports* says that delivery depends on it, as on an exporter but not on a log handler.
    """
    if not green_library() or not _on_native_thread():
        return function()
    dispatcher, pending, start = _dispatcher(), _Call(function, exports), clock.monotonic()
    dispatcher.awaited.add(pending)
    dispatcher.queue.append(pending)
    while not pending.outcome:
        dispatcher.ensure_running()
        if dispatcher.is_unavailable(clock.monotonic() - start):
            with contextlib.suppress(ValueError, IndexError, RuntimeError):  # the dispatcher has taken it
                dispatcher.queue.remove(pending)
            pending.run()
        pending.notifier.wait(_IDLE_POLL_SECONDS)
    dispatcher.awaited.discard(pending)
    result: T
    result, error = pending.outcome.pop()
    if error:
        raise error
    return result


def call_soon(function: Callable[[], object]) -> None:
    """As `call`, but it waits for no hub, and ignores what *function* raises."""
    pending = _Call(function, exports=False)
    if green_library() and _on_native_thread():
        _dispatcher().queue.append(pending)
        _dispatcher().ensure_running()
    else:
        pending.run()


def exports_need_hub() -> bool:
    """Whether a drain must let the hub run, since an exporter's sockets or unfinished calls are there."""
    return _dispatcher().exports


@contextlib.contextmanager
def waiting(block: Callable[[float], object], *, exclusive: bool) -> Iterator[Callable[[float], object]]:
    """Gives the function with which this thread should pause: *block*, or one that lets greenlets run.

    In an *exclusive* wait they run only while a call of ours needs the hub.
    """
    if "greenlet" not in sys.modules or _on_native_thread():
        yield block
        return
    dispatcher = _dispatcher()
    if green_library():
        dispatcher.ensure_running()
    hub = current_hub()[1]
    in_hub = hub is not None and hub is sys.modules["greenlet"].getcurrent()

    def pause(seconds: float) -> None:
        owner, hub = current_hub()
        if owner is None or in_hub or (exclusive and not dispatcher.exports):
            block(min(seconds, _IDLE_POLL_SECONDS) if green_library() else seconds)
        elif exclusive and not dispatcher.awaited:
            block(min(seconds, _BUSY_POLL_SECONDS))
        else:
            if hub is dispatcher.hub:  # a flush need not wait for the next poll
                dispatcher.dispatch()
            owner.sleep(min(seconds, _BUSY_POLL_SECONDS))

    try:
        if exclusive or in_hub:
            dispatcher.blockers.add(pause)
            for pending in dispatcher.awaited.copy():
                pending.notifier.notify()
        yield pause
    finally:
        dispatcher.blockers.discard(pause)
