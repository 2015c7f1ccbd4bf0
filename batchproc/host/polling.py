"""One thread for all of a process's periodic checks on other processes. It runs only while there are any."""

from collections.abc import Callable

from batchproc import _native
from batchproc.host import diagnostics
from batchproc.host.forks import PerProcess
from batchproc.host.threads import OnDemandThread

PERIOD_SECONDS = 1.0


class _Poller:
    def __init__(self) -> None:
        self.checks: dict[Callable[[], None], None] = {}
        self.notifier = _native.Notifier()
        self.thread = OnDemandThread("batchproc-poll", self._poll, lambda: self.checks)
        self._log = diagnostics.Throttle()

    def _poll(self) -> None:
        self.notifier.wait(PERIOD_SECONDS)
        for check in self.checks.copy():
            try:
                check()
            except Exception as error:
                self._log.warn("fault", f"cannot check the spool: {diagnostics.printable(repr(error))}")


_pollers: PerProcess[_Poller] = PerProcess()


def add(check: Callable[[], None]) -> bool:
    """Call *check* every `PERIOD_SECONDS` until it is removed. Neither function takes a lock.

    False if the thread cannot be started, which the next call tries again.
    """
    poller = _pollers.get_or_make(_Poller)
    poller.checks[check] = None
    return poller.thread.start()


def remove(check: Callable[[], None]) -> None:
    if poller := _pollers.get():
        poller.checks.pop(check, None)
        if not poller.checks:
            poller.notifier.notify()
