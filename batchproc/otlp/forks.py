"""Keeps our channels out of gRPC's core while the process forks.

The core's threads and descriptors belong to the whole process. A fork during a call can crash or hang
either side, and even an idle channel aborts a child that closes descriptors. The core stops its threads
soon after its last channel closes, and a fork is safe from then on.
"""

import contextlib
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Protocol

from batchproc import _native
from batchproc.host import clock
from batchproc.host.forks import on_fork
from batchproc.host.threads import Latch
from batchproc.internals.grpcio import CORE_THREAD

_BRIEF_SECONDS = 0.05  # how long a fork waits for calls in flight before it cancels them
_LONGER_SECONDS = 1.0  # the same, if that was recently too short and a longer wait has not recently failed
_RECENT_SECONDS = 10.0
_PAUSE_FACTOR = 4  # so frequent forks wait for us a fifth of the time at most
_CORE_SECONDS = 1.0  # if the core still idles this long after our channels closed, someone else is using it
_LONGEST_SECONDS = 5.0  # for any step on an overloaded machine
_SETTLE_SECONDS = 0.01  # for a core that will not stop
_UNWATCHED_SECONDS = 0.1  # with no /proc. The core stops in 1 ms, or up to 40 ms on an overloaded machine.
_LEASE_SECONDS = 0.25  # the gate reopens if a forking thread stalls this long, as in a signal handler
_TASKS = "/proc/self/task" if _native.USES_LINUX else ""  # no folder has the empty name

_Wait = Callable[[Callable[[], bool], float], bool]


class _LeaseExpired(Exception):
    """The forking thread's lease expired and the gate reopened, so the channels must be closed again."""


class Holder(Protocol):
    """A transport that has a channel, or is about to open one."""

    idle: Latch

    def release(self) -> Latch:
        """Start to close the channel, which cancels its call. The latch is set once both are gone."""


class Gate:
    """Stops new calls during a fork. It has no lock, since a signal handler may fork or flush at any point.

    Each forking thread writes its own key of the dicts, and holders add and remove themselves. The other
    fields only tune the waits, and any thread may replace them.
    """

    def __init__(self) -> None:
        self.holders: set[Holder] = set()
        self._shut_until: dict[int, float] = {}  # by forking thread
        self._raised: dict[int, BaseException] = {}
        self._forked_at = self._closed_at = self._paused_until = -math.inf
        self._slow_at = self._long_wait_failed_at = -math.inf
        self._other_threads: set[str] = set()  # threads known not to be the core's
        self._shared = False  # the core has another user, so it will not stop

    @property
    def is_open(self) -> bool:
        """Join `holders` and clear `idle` before asking, so that no fork slips in between."""
        return clock.monotonic() >= max([self._paused_until, *self._shut_until.copy().values()])

    def opening(self, holder: Holder) -> None:
        if self.holders == {holder} and clock.monotonic() > self._closed_at + _LONGEST_SECONDS:
            self._shared = bool(self._core_threads())

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Wait until a new core's threads have named themselves, so that a fork can find them after this."""

        def named() -> bool:
            return any(thread[1] == b"lifeguard" for thread in self._core_threads().values())

        if os.path.isdir(_TASKS):
            poll(named, clock.monotonic() + 0.1)
        yield
        self._closed_at = clock.monotonic()

    def before_fork(self) -> None:
        """The application's signal handlers run while this waits. They may flush, fork or raise."""
        me, start = threading.get_ident(), clock.monotonic()
        for lease in (_LEASE_SECONDS, math.inf):
            try:
                self._shut_until[me] = clock.monotonic() + lease
                self._close_channels(start, partial(self._hold, me, lease))
                self._renew(me, math.inf)
                break
            except _LeaseExpired:
                pass
            except BaseException as error:  # Python would swallow it here
                self._raised[me] = error
        now = clock.monotonic()
        if start < self._forked_at + _RECENT_SECONDS:
            pause = _PAUSE_FACTOR * min(now - start, _LONGER_SECONDS)
            self._paused_until = max(self._paused_until, now + pause)
        self._forked_at = now

    def after_fork(self) -> None:
        self._shut_until.pop(me := threading.get_ident(), None)
        if (error := self._raised.pop(me, None)) is not None and (caller := sys._getframe().f_back):
            _native.call_on_main_thread(partial(_raise_in, caller, caller.f_lasti, me, error))

    def _renew(self, thread: int, lease: float) -> None:
        until = self._shut_until.get(thread, -math.inf)
        self._shut_until[thread] = clock.monotonic() + lease
        if clock.monotonic() >= until:
            raise _LeaseExpired

    def _hold(self, thread: int, lease: float, condition: Callable[[], bool], deadline: float) -> bool:
        """As `poll`, and keeps the gate shut meanwhile."""

        def check() -> bool:
            met = condition()
            self._renew(thread, lease)
            return met

        return poll(check, deadline)

    def _close_channels(self, start: float, wait: _Wait) -> None:
        holders = list(self.holders)
        waits_longer = self._long_wait_failed_at + _RECENT_SECONDS < start < self._slow_at + _RECENT_SECONDS
        deadline = start + (_LONGER_SECONDS if waits_longer else _BRIEF_SECONDS)
        if not wait(lambda: all(holder.idle.is_set for holder in holders), deadline) and waits_longer:
            self._long_wait_failed_at = start
        if holders and clock.monotonic() >= start + _BRIEF_SECONDS:
            self._slow_at = start
        releases = [holder.release() for holder in holders]
        wait(lambda: all(released.is_set for released in releases), clock.monotonic() + _LONGEST_SECONDS)
        self._await_core(wait)

    def _await_core(self, wait: _Wait) -> None:
        closed_at = self._closed_at
        if clock.monotonic() > closed_at + _LONGEST_SECONDS:
            return
        if not os.path.isdir(_TASKS):  # macOS could list the core's threads, but they have no names there
            wait(lambda: False, closed_at + _UNWATCHED_SECONDS)
            return
        if self._shared:
            wait(lambda: False, closed_at + _SETTLE_SECONDS)
            self._shared = bool(self._core_threads())
            return

        def settled() -> bool:
            threads = self._core_threads()
            overdue = clock.monotonic() > closed_at + _CORE_SECONDS
            return not threads or (overdue and all(thread[2] == b"S" for thread in threads.values()))

        wait(settled, closed_at + _LONGEST_SECONDS)
        tasks = _tasks()
        self._shared = bool(self._core_threads())
        if not self._shared:
            self._other_threads = tasks

    def _core_threads(self) -> dict[str, re.Match[bytes]]:
        """Name and state by thread id. Each read gives up the GIL, so threads that we know are skipped."""
        threads = {}
        for task in _tasks() - self._other_threads:
            with contextlib.suppress(OSError), open(f"{_TASKS}/{task}/stat", "rb", 0) as file:
                if thread := CORE_THREAD.search(file.read(64)):
                    threads[task] = thread
        return threads


def _tasks() -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(_TASKS))
    return set()


def _raise_in(caller: FrameType, instruction: int, thread: int, error: BaseException) -> None:
    """Raise *error* in the code that forked, once the other fork hooks have returned."""
    if sys._getframe().f_back is not caller and caller.f_lasti == instruction:
        _native.call_on_main_thread(partial(_raise_in, caller, instruction, thread, error))
    elif threading.get_ident() == thread:
        raise error


def poll(condition: Callable[[], bool], deadline: float) -> bool:
    while not (met := condition()) and clock.monotonic() < deadline:
        _native.Notifier().wait(0.001)  # unlike `time.sleep`, it never runs a greenlet
    return met


gate = Gate()
on_fork(before=gate.before_fork, after_in_parent=gate.after_fork, after_in_child=gate.__init__)  # type: ignore[misc]
