"""Draining when the process ends without shutting us down: on SIGTERM, or by any orderly exit.

Nothing here takes a lock, since all of it can run inside a signal handler or a finalizer.
"""

import contextlib
import math
import signal
import sys
import weakref
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import FrameType
from typing import Any, Protocol

from batchproc import _native
from batchproc.host import clock, diagnostics, green
from batchproc.host.forks import on_fork, per_process
from batchproc.host.lockfree import Once, TryLock
from batchproc.host.threads import Latch, spawn
from batchproc.internals import exits, runtime
from batchproc.pipeline.shutdown import HARD_STOP_SECONDS
from batchproc.sdk.exporters import in_background
from batchproc.sdk.interrupting import end_as_interrupted
from batchproc.settings.options import Options

GRACE_SHARE = 0.8
COLLECT_SHARE = 0.5  # the part of a drain that collecting metrics may take, and then ending spans
COLLECT_PAUSE_SECONDS = 0.1
INTERRUPTED_SECONDS = 0.5  # what is left for all shutdowns together, once Ctrl-C has interrupted one

Collect = Callable[[float], None]
"""Collects from one metric reader into its exporter, by a deadline. It never raises."""
Ending = Enum("Ending", "SIGTERM EXIT CHILD_EXIT")


class Drainable(Protocol):
    """A `PipelineHandle`."""

    fed_by_export: bool

    @property
    def started(self) -> bool: ...
    def collectors(self) -> list[Collect]: ...
    def take_open_spans(self) -> list[_native.OpenSpan]: ...
    def feeds(self) -> list[object]: ...
    def begin_flush(self, deadline: float) -> Callable[..., bool]: ...
    def begin_drain(self, deadline: float, ending: Ending) -> Callable[..., object]: ...


_Ref = weakref.ref[Drainable]


class _Process:
    def __init__(self) -> None:
        self.active: dict[float, set[_Ref]] = {}
        """The handles that may have something to drain, by the drain's length in seconds."""
        self.last_collection: Once[Latch] = Once()
        self.spans_ended: Once[Latch] = Once()
        self.at_normal_exit: dict[Callable[[], None], None] = {}
        self.main_thread_draining = TryLock()
        self.drain: tuple[float, Ending] | None = None  # the deadline and cause, once a drain has begun


_process = per_process(_Process)
_guarded: dict[_Ref, float] = {}  # each handle's drain, in seconds
_with_metrics: "weakref.WeakSet[Drainable]" = weakref.WeakSet()
_interrupt = (math.inf, -math.inf)  # the deadline that Ctrl-C has set, and until when it applies
_their_handler: object = None


def drain_seconds(options: Options) -> float:
    most = options.grace_millis * GRACE_SHARE
    # The default is cut to fit without a word. A value that was given is another object, even if equal.
    if options.drain_millis > most and options.drain_millis is not Options.drain_millis:
        diagnostics.warn(
            f"drain_millis={options.drain_millis:.0f} is over {GRACE_SHARE:.0%} of "
            f"grace_millis={options.grace_millis:.0f}; using {most:.0f}"
        )
    return min(options.drain_millis, most, 1e12) / 1000


def guard(handle: Drainable, options: Options) -> None:
    """Drain *handle* however this process or a fork of it ends, until it is released."""
    if seconds := drain_seconds(options):
        _guarded[weakref.ref(handle, _forget)] = seconds
        refresh()


def activate(handle: Drainable) -> None:
    """From now on *handle* may have something to drain in this process."""
    if seconds := _guarded.get(ref := weakref.ref(handle, _forget)):
        _process().active.setdefault(seconds, set()).add(ref)
        if ref not in _guarded:  # another thread has released it meanwhile
            _forget(ref)
    refresh()


def collect_before_draining(handle: Drainable) -> None:
    """Metrics wait in the SDK, so there is something to drain even before *handle* has had a record."""
    _with_metrics.add(handle)
    activate(handle)


def activate_metrics() -> None:
    for handle in _alive():
        if handle in _with_metrics:
            activate(handle)


def on_normal_exit(function: Callable[[], None]) -> None:
    """For a processor that wants no drain, but must hear of this process's exit."""
    _process().at_normal_exit[function] = None
    exits.after_exit_handlers(_on_exit)
    exits.before_worker_exit(_on_exit)


def release(handle: Drainable) -> None:
    if _forget(weakref.ref(handle)):
        refresh()


def _forget(ref: _Ref) -> bool:
    guarded = _guarded.pop(ref, None) is not None
    for refs in _process().active.copy().values():
        refs.discard(ref)
    return guarded


def note_interrupt() -> None:
    """Ctrl-C has interrupted a shutdown. It ends the exit, but not an application that catches it."""
    global _interrupt
    deadline = cut_short(clock.monotonic() + INTERRUPTED_SECONDS)
    exiting = runtime.is_exiting()
    _interrupt = deadline, math.inf if exiting else deadline + INTERRUPTED_SECONDS


def current_drain() -> tuple[float, Ending] | None:
    return _process().drain


def cut_short(deadline: float) -> float:
    cut, applies_until = _interrupt
    return min(deadline, cut) if clock.monotonic() < applies_until else deadline


def refresh() -> None:
    """Put the hooks in, or take them out. Call it again whenever the application may have displaced one."""
    if sys.is_finalizing():
        return
    settled = None
    while settled != (wanted := (bool(_guarded), _shared_drain())):  # another thread may be doing the same
        guarding, seconds = settled = wanted
        _native.sigterm_watch(_respond, seconds)
        if (_native.sigterm_take if guarding else _native.sigterm_give_back)(_on_sigterm):
            _native.call_on_main_thread(refresh)
        if guarding:
            _follow_their_handler()
            exits.after_exit_handlers(_on_exit)
        if seconds:
            exits.before_worker_exit(_on_exit)


def _follow_their_handler() -> None:
    """Step in at the moment that the application's handler is withdrawn, if that frees it.

    Uvicorn may load the application with its own handler in place. When it has stopped it restores
    the default, and raises the signal again in the next statement.
    """
    global _their_handler
    with contextlib.suppress(TypeError):
        _their_handler = weakref.ref(signal.getsignal(signal.SIGTERM), lambda _: refresh())


def _shared_drain() -> float:
    """The longest drain, in seconds, of those that may have something to drain in this process."""
    return max([seconds for seconds, refs in _process().active.copy().items() if refs], default=0.0)


def _alive() -> list[Drainable]:
    return [handle for ref in _guarded.copy() if (handle := ref())]


def _start_collecting(deadline: float, done: Latch) -> Latch:
    """Have the metric readers export, on other threads, since a callback or one of their locks may block."""
    finders = [handle.collectors for handle in _alive() if handle in _with_metrics]

    def collect_all() -> None:
        try:
            collects = [partial(collect, deadline) for find in finders for collect in find()]
            for ended in [in_background(collect) for collect in collects]:
                ended.wait(deadline)
        finally:
            done.set()

    with contextlib.suppress(RuntimeError):
        if finders and _shared_drain():
            spawn("batchproc-call", collect_all)
            return done
    done.set()
    return done


def _collect_once(seconds: float, most: float = math.inf) -> bool:
    """Wait for the last collection of a drain of *seconds*, but for at *most* that long. False if cut off."""
    now, ours = clock.monotonic(), Latch()
    deadline = cut_short(now + seconds * COLLECT_SHARE)
    if (done := _process().last_collection.set(ours)) is ours:
        _start_collecting(deadline, done)
    return done.wait(min(deadline, now + most), exclusive=True) or deadline <= now + most


def _end_spans_once(deadline: float) -> Latch:
    """End the open spans on another thread, since the application's processors may block."""
    if (done := _process().spans_ended.set(ours := Latch())) is not ours:
        return done
    entries = [entry for handle in _alive() for entry in handle.take_open_spans()]

    def end_all() -> None:
        try:
            end_as_interrupted(entries, deadline)
        finally:
            done.set()

    in_background(end_all) if entries else done.set()
    return done


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # Python passes the frame that it interrupted. A handler that chains to us stands in between.
    if signal.getsignal(signal.SIGTERM) is _on_sigterm and frame is sys._getframe().f_back:
        _native.sigterm_start_clock()
    _respond_on_main_thread()


def _respond_on_main_thread() -> None:
    if green.exports_need_hub() and _native.sigterm_seconds_left() is not None:
        return  # a signal handler cannot yield to the hub, so the native layer's thread drains alone
    draining = _process().main_thread_draining
    if draining.try_acquire():  # a repeated signal leaves the first to finish
        try:
            # The signal may have interrupted code that holds a lock which collecting needs. Then that code
            # must run on, and the native layer's thread brings us back here.
            left = _native.sigterm_seconds_left()
            if left is None or _collect_once(left, COLLECT_PAUSE_SECONDS):
                _respond(main_thread=True)
        finally:
            draining.release()


def _respond(*, main_thread: bool = False) -> None:
    """The main thread and a thread of the native layer both come here, since either may be held up."""
    if _native.sigterm_seconds_left() is None:
        _flush()
    if (left := _native.sigterm_seconds_left()) is not None:
        try:
            end = clock.monotonic() + left
            _collect_once(left)
            if not main_thread:  # stop the application, even where Python has no handler of ours
                _native.call_on_main_thread(_respond_on_main_thread)
            ended_by = end - (end - clock.monotonic()) * (1 - COLLECT_SHARE)
            _end_spans_once(ended_by).wait(ended_by, exclusive=True)
            _shut_down(end, Ending.SIGTERM)
        finally:
            _native.sigterm_die()


def _on_exit() -> None:
    for function in _process().at_normal_exit.copy():
        function()
    seconds = _shared_drain()
    end = clock.monotonic() + seconds
    _collect_once(seconds)
    _shut_down(end, Ending.CHILD_EXIT if exits.worker_processes() else Ending.EXIT)
    if _native.sigterm_seconds_left() is not None:  # the exit must not outrun the signal
        _respond(main_thread=True)
    diagnostics.wait_until_written(clock.monotonic() + HARD_STOP_SECONDS, exclusive=True)


def _flush() -> None:
    now, seconds = clock.monotonic(), _shared_drain()
    collected_by = now + seconds * COLLECT_SHARE
    _start_collecting(collected_by, Latch()).wait(collected_by, exclusive=True)
    for finish in [handle.begin_flush(now + seconds) for handle in _alive() if handle.started]:
        finish(exclusive=True)


def _shut_down(end: float, ending: Ending) -> None:
    """Stop them all by the *end*, hard stop included. Those that others may feed come after the rest."""
    deadline = cut_short(end - min(HARD_STOP_SECONDS, (end - clock.monotonic()) / 2))
    _process().drain = deadline, ending
    stopped: set[Drainable] = set()
    while handles := [handle for handle in _alive() if handle.started and handle not in stopped]:
        fed = {one for handle in handles for one in handle.feeds()}
        late = clock.monotonic() >= deadline
        may_be_fed = {one for one in handles if one.fed_by_export or one in fed}
        choices: list[set[Any]] = [may_be_fed, fed.intersection(handles)]
        later: set[Any] = next((some for some in choices if len(some) < len(handles) and not late), set())
        for handle in later:
            handle.begin_flush(deadline)
        stopped.update(first := [handle for handle in handles if handle not in later])
        for finish in [handle.begin_drain(deadline, ending) for handle in first]:
            finish(exclusive=True)
        if late:
            return


# A child that inherits Python's handler without the native layer would miss a signal sent as it starts.
on_fork(before=refresh)
