"""One round of the builder thread's work, and the part of it that a worker may do."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from batchproc import _native
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch
from batchproc.otlp.payloads import UNLIMITED
from batchproc.pipeline.builder import Builder
from batchproc.pipeline.flushes import RECOVERED_SECONDS, Flushes
from batchproc.pipeline.inlet import Inlet
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.maintenance import CHECKPOINT_SECONDS, Maintenance
from batchproc.pipeline.workers import FAULT_PAUSE, Pool
from batchproc.wal.contract import WriteAheadLog

OnStored = Callable[[bool], None]


@dataclass(eq=False, repr=False)
class Scheduler:
    """Only the builder thread sets `_wakes_at`. Any thread may add to `_syncs`, which is atomic."""

    _name: str
    _wal: WriteAheadLog
    _ledger: Ledger
    _inlet: Inlet
    _builder: Builder
    _pool: Pool
    _flushes: Flushes
    _maintenance: Maintenance
    _wake: Callable[[], None]
    _stopped: Latch

    def __post_init__(self) -> None:
        self._log = diagnostics.Throttle()
        self._syncs: deque[OnStored] = deque()
        self._wakes_at = math.inf

    def request_sync(self, on_stored: OnStored) -> None:
        self._syncs.append(on_stored)
        self._wake()
        if self._stopped.is_set:
            self.fail_syncs()

    def fail_syncs(self) -> None:
        self._complete_syncs(len(self._syncs), False)

    def run_round(self) -> float:
        """Returns when the next round is due, unless something wakes the builder sooner."""
        self._wakes_at = math.inf
        wake = self.guarded(self._round)
        self._wakes_at = wake = clock.monotonic() + FAULT_PAUSE if wake is None else wake
        return wake

    def on_worker(self) -> None:
        """A worker seals the next batch itself, which saves two thread switches."""
        wake = 0.0 if self._pool.halted else self._advance()
        self._inlet.made_room()
        if self._builder.usage.batches:
            wake = min(wake, clock.monotonic() + CHECKPOINT_SECONDS)
        if min(wake, self._ledger.report()) < self._wakes_at or self._pool.halted:
            self._wake()

    def recover_first(self) -> None:
        """Queue all that dead processes left before sealing anything, but keep no caller waiting for long."""
        keeps_callers_until = clock.monotonic() + RECOVERED_SECONDS
        while self.guarded(self._wal.maintain) == 0:
            if self._flushes.has_requests and clock.monotonic() > keeps_callers_until:
                return

    def guarded(self, step: Callable[[], float | None]) -> float | None:
        """Run a step, and log what it raises. Only a shutdown may end the builder thread."""
        try:
            return step()
        except BaseException as error:
            if _native.is_interrupt(error) and not _native.on_own_thread():
                raise
            self._ledger.last_error = detail = diagnostics.printable(repr(error))
            self._log.warn("fault", f"the builder for {self._name} failed: {detail}")
            return None

    def _round(self) -> float:
        if waiting := len(self._syncs):  # requests that arrive together share one sync
            safe = False
            try:
                safe = self._maintenance.sync()
            finally:
                self._complete_syncs(waiting, safe)
        wake = min(self._advance(), self._maintenance.run(), self._ledger.report())
        if self._builder.usage.batches:
            wake = min(wake, self._pool.work_inline())
        return min(wake, self._flushes.resolve())  # maintenance may have settled what a flush waits for

    def _advance(self) -> float:
        wanted = self._flushes.admit()
        wake = self._builder.seal_due(UNLIMITED if self._inlet.take_blocked() else wanted)
        return min(wake, self._flushes.resolve())

    def _complete_syncs(self, count: int, safe: bool) -> None:
        for _ in range(count):
            try:
                on_stored = self._syncs.popleft()
            except IndexError:
                return
            self.guarded(partial(on_stored, safe))
