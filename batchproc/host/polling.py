"""One thread for all of a process's periodic checks on other processes. It runs only while there are any."""

import contextlib
from collections.abc import Callable

from batchproc import _native
from batchproc.host import diagnostics
from batchproc.host.threads import spawn

PERIOD_SECONDS = 1.0


class _Poller:
    def __init__(self) -> None:
        self.checks: dict[Callable[[], None], None] = {}
        self.bell = _native.Bell()
        self._idle = [True]  # whoever pops the token runs the thread
        self._log = diagnostics.Throttle()

    def start(self) -> None:
        with contextlib.suppress(IndexError):
            self._idle.pop()
            try:
                spawn("batchproc-poll", self._run)
            except RuntimeError:  # the next `add` tries again
                self._idle.append(True)

    def _run(self) -> None:
        while self.checks:
            self.bell.wait(PERIOD_SECONDS)
            self._check_all()
        self._idle.append(True)
        if self.checks:
            self.start()

    def _check_all(self) -> None:
        for check in self.checks.copy():
            try:
                check()
            except Exception as error:
                self._log.warn("fault", f"cannot check the spool: {diagnostics.printable(repr(error))}")


_pollers: dict[int, _Poller] = {}


def add(check: Callable[[], None]) -> None:
    """Call *check* every `PERIOD_SECONDS` until it is removed. Neither function takes a lock."""
    generation = _native.fork_generation()
    poller = _pollers.get(generation) or _pollers.setdefault(generation, _Poller())
    poller.checks[check] = None
    poller.start()


def remove(check: Callable[[], None]) -> None:
    if poller := _pollers.get(_native.fork_generation()):
        poller.checks.pop(check, None)
        if not poller.checks:
            poller.bell.ring()
