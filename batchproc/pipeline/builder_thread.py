"""The builder thread: starting it, ending it when idle, and doing without it at the thread limit."""

import math
from dataclasses import dataclass

from opentelemetry.context import detach

from batchproc._native import Notifier, Ring
from batchproc.host import clock
from batchproc.host.forks import PerProcess
from batchproc.host.lockfree import TryLock
from batchproc.host.threads import Latch
from batchproc.internals.runtime import suppress_instrumentation
from batchproc.pipeline.flushes import Flushes
from batchproc.pipeline.giving_up import Flush
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.scheduler import Scheduler
from batchproc.pipeline.shutdown import Shutdown
from batchproc.pipeline.workers import FAULT_PAUSE, Pool, Starter
from batchproc.stores.contract import Store

IDLE_SECONDS = 1.0
KEPT_IDLE = 8
"""So many idle pipelines keep their threads and connections, which a busy process might not get back."""

_running: PerProcess[set["BuilderThread"]] = PerProcess()


@dataclass(eq=False, repr=False)
class BuilderThread:
    """Whichever thread holds `_role` is "the builder thread" that the other parts speak of."""

    _name: str
    _ring: Ring
    _notifier: Notifier
    _store: Store
    _ledger: Ledger
    _pool: Pool
    _flushes: Flushes
    _scheduler: Scheduler
    _shutdown: Shutdown
    _limits: Limits
    _stopped: Latch

    def __post_init__(self) -> None:
        self._starter = Starter("batchproc-build", self._name)
        self._role = TryLock()

    def start(self) -> bool:
        """Start the thread, if there is none. If that fails, the next record or flush tries again."""
        started = False
        try:
            # A claim on the ring is not enough: a signal handler may have interrupted the call that made it.
            running = not self._ring.claim_builder() and self._role.locked
            started = running or bool(self._starter.start(self._run))
        finally:  # a signal handler may also raise
            if not started:
                self._ring.release_builder()
        return started

    def wake(self) -> None:
        self._notifier.notify()
        self.start()

    def work_inline(self, flush: Flush, *, exclusive: bool) -> None:
        """If no thread can be started, the caller does the work, as it would with the stock processor."""
        if not (self._starter.failing and self._role.try_acquire()):
            return

        def pause(until: float) -> None:
            flush.done.wait(min(until, flush.deadline, clock.monotonic() + FAULT_PAUSE), exclusive=exclusive)

        token = suppress_instrumentation()
        try:
            if flush.final:
                self._shutdown.run(flush, pause)
            while not flush.done.is_set and clock.monotonic() < flush.deadline:
                pause(self._scheduler.run_round())
        finally:
            detach(token)
            if not self._stopped.is_set:
                self._resign()
                self.start()

    def _run(self) -> None:
        if not self._role.try_acquire():
            return
        running = _running.get_or_make(set)
        running.add(self)
        if self._limits.oldest_first:
            self._scheduler.recover_first()
        while (drain := self._shutdown.drain.get()) is None:
            if (wake := self._scheduler.run_round()) < math.inf or len(running) <= KEPT_IDLE:
                self._pause(wake)
            elif not self._notifier.wait(IDLE_SECONDS) and self._retire(running):
                return
        running.discard(self)
        self._shutdown.run(drain, self._pause)

    def _pause(self, until: float) -> None:
        self._notifier.wait(until - clock.monotonic())

    def _resign(self) -> None:
        self._role.release()
        self._ring.release_builder()

    def _retire(self, running: set["BuilderThread"]) -> bool:
        """End the workers and give up the role, if there is nothing to do. `start` brings them back."""
        if self._store.usage().size or not self._pool.dismiss():
            return False
        running.discard(self)
        self._resign()
        # A caller that came just before the resignation has counted on this thread.
        wanted = self._notifier.wait(0) or self._flushes.has_requests or self._ledger.counts()["pending"]
        if wanted and self._role.try_acquire():
            running.add(self)
            return False
        if wanted:  # the notification may have been meant for a new thread
            self._notifier.notify()
        return True
