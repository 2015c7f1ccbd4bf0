"""Hooks at the very end of an orderly exit, when the application has nothing more to say."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

_PROCESS_MODULES = ("multiprocessing.process", "billiard.process")
_ENDS_WORKERS = {
    "multiprocessing.popen_fork",
    "multiprocessing.forkserver",
    "billiard.popen_fork",
    "billiard.forkserver",
    "billiard.pool",
}


class _LastHandler:
    """`atexit` lets go of its handlers when all have run, and while threads still work.

    So this one acts as it is freed, and comes last whatever the order of registration.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._called = False

    def __call__(self) -> None:
        self._called = True

    def __del__(self, too_late: Callable[[], bool] = sys.is_finalizing) -> None:
        # One that was registered during the exit is never called. One that Python code clears away,
        # as multiprocessing does in a new child, is not seeing an exit.
        if not too_late() and (self._called or sys._getframe().f_back is None):
            self._function()


_registered: "weakref.WeakValueDictionary[object, _LastHandler]" = weakref.WeakValueDictionary()


def after_exit_handlers(function: Callable[[], None]) -> None:
    """Call *function* after non-daemon threads and all `atexit` handlers. Asking again changes nothing."""
    if function not in _registered:
        _registered[function] = handler = _LastHandler(function)
        atexit.register(handler)


class _WorkerExit:
    """Stands in for `os._exit`, which stays immediate when the application itself calls it."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._exit = os._exit

    def __call__(self, status: int) -> NoReturn:
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__") in _ENDS_WORKERS:
            try:
                self._function()
            finally:
                self._exit(status)
        self._exit(status)


class _PoolExit:
    """Follows a billiard worker's `on_exit`. Next the worker reports its death, and the pool signals it."""

    def __init__(self, function: Callable[[], None], theirs: Callable[..., object] | None) -> None:
        self._function = function
        self._theirs = theirs

    def __call__(self, *args: object) -> None:
        if self._theirs:
            self._theirs(*args)
        self._function()


_wrapped_exit = False


def worker_processes() -> list[Any]:
    """This process as multiprocessing and billiard know it, if it is a child of theirs."""
    current = [getattr(sys.modules.get(name), "_current_process", None) for name in _PROCESS_MODULES]
    # A child is "inheriting" while it imports the main module, before it knows its parent.
    return [one for one in current if getattr(one, "_parent_pid", None) or getattr(one, "_inheriting", False)]


def before_worker_exit(function: Callable[[], None]) -> None:
    """In a child of multiprocessing or billiard, which may skip `atexit`, call *function* before it leaves.

    Their own finalizers would not do: those run before the child's threads are joined, or not at all.
    """
    global _wrapped_exit
    for process in worker_processes():
        if not _wrapped_exit:
            _wrapped_exit, os._exit = True, _WorkerExit(function)
        worker: Any = getattr(process, "_target", None)
        is_pool_worker = isinstance(worker, getattr(sys.modules.get("billiard.pool"), "Worker", ()))
        if is_pool_worker and not isinstance(worker.on_exit, _PoolExit):
            worker.on_exit = _PoolExit(function, worker.on_exit)
