"""Draining when the process ends without shutting us down: on SIGTERM, or by any orderly exit.

Nothing here takes a lock, since all of it can run inside a signal handler or a finalizer.
"""

import contextlib
import os
import signal
import sys
import weakref
from types import FrameType
from typing import TYPE_CHECKING

from batchproc import _native
from batchproc.host import clock, diagnostics, exits, green
from batchproc.pipeline.options import Options
from batchproc.pipeline.pipeline import HARD_STOP_SECONDS

if TYPE_CHECKING:
    from batchproc.sdk.delivery import Delivery

GRACE_SHARE = 0.8

_guarded: dict["weakref.ref[Delivery]", float] = {}
"""Each one's drain, in seconds."""
_their_handler: object = None
_main_is_draining: set[int] = set()  # by fork generation


def drain_seconds(options: Options) -> float:
    most = options.grace_millis * GRACE_SHARE
    # The default is cut to fit without a word. A value that was given is another object, even if equal.
    if options.drain_millis > most and options.drain_millis is not Options.drain_millis:
        diagnostics.warn(
            f"drain_millis={options.drain_millis:.0f} is over {GRACE_SHARE:.0%} of "
            f"grace_millis={options.grace_millis:.0f}; using {most:.0f}"
        )
    return min(options.drain_millis, most, 1e12) / 1000


def guard(delivery: "Delivery") -> None:
    """Drain *delivery* however this process or a fork of it ends, until it is released."""
    if seconds := drain_seconds(delivery.options):
        _guarded[weakref.ref(delivery, lambda dead: _guarded.pop(dead, None))] = seconds
        refresh()


def release(delivery: "Delivery") -> None:
    if _guarded.pop(weakref.ref(delivery), None):
        refresh()


def refresh() -> None:
    """Put the hooks in, or take them out. Call it again whenever the application may have displaced one."""
    if sys.is_finalizing():
        return
    settled = None
    while settled != (wanted := (bool(_guarded), _active()[1])):  # another thread may be doing the same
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
        _their_handler = weakref.ref(signal.getsignal(signal.SIGTERM), _on_handler_freed)


def _on_handler_freed(_: object) -> None:
    refresh()


def _active() -> tuple[list["Delivery"], float]:
    """Those that have had a record in this process, and the drain that they share: the longest."""
    found = {one: seconds for ref, seconds in _guarded.copy().items() if (one := ref()) and one.pipeline}
    return list(found), max(found.values(), default=0.0)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # Python passes the frame that it interrupted. A handler that chains to us stands in between.
    if signal.getsignal(signal.SIGTERM) is _on_sigterm and frame is sys._getframe().f_back:
        _native.sigterm_start_clock()
    _respond_on_main_thread()


def _respond_on_main_thread() -> None:
    if green.exports_need_hub() and _native.sigterm_seconds_left() is not None:
        return  # a signal handler cannot yield to the hub, so the native layer's thread drains alone
    generation = _native.fork_generation()
    if generation not in _main_is_draining:  # a repeated signal leaves the first to finish
        try:
            _main_is_draining.add(generation)
            _respond(main_thread=True)
        finally:
            _main_is_draining.discard(generation)


def _respond(*, main_thread: bool = False) -> None:
    """The main thread and a thread of the native layer both come here, since either may be held up."""
    if _native.sigterm_seconds_left() is None:
        _flush()
    if (left := _native.sigterm_seconds_left()) is not None:
        try:
            if not main_thread:  # stop the application, even where Python has no handler of ours
                _native.call_on_main_thread(_respond_on_main_thread)
            _shut_down(left, hurry=True)
        finally:
            _native.sigterm_die()


def _on_exit() -> None:
    _shut_down(_active()[1])
    if _native.sigterm_seconds_left() is not None:  # the exit must not outrun the signal
        _respond(main_thread=True)
    diagnostics.wait_until_written(clock.monotonic() + HARD_STOP_SECONDS, exclusive=True)


def _flush() -> None:
    deliveries, seconds = _active()
    deadline = clock.monotonic() + seconds
    for finish in [delivery.begin_flush(deadline) for delivery in deliveries]:
        finish(exclusive=True)


def _shut_down(seconds: float, *, hurry: bool = False) -> None:
    """Stop them all at once, hard stop included, in *seconds*. In a *hurry*, wait only for records."""
    now, waits = clock.monotonic(), []
    deadline = now + seconds - min(HARD_STOP_SECONDS, seconds / 2)
    for delivery in _active()[0]:
        finish = delivery.begin_shutdown(deadline, shorten=True)
        if hurry and not delivery.stats("").pending:
            finish = delivery.begin_shutdown(now, shorten=True)
        waits.append(finish)
    for finish in waits:
        finish(exclusive=True)


# A child that inherits Python's handler without the native layer would miss a signal sent as it starts.
if sys.platform != "win32":
    os.register_at_fork(before=refresh)
