"""The ordered shutdown."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from batchproc.host import clock
from batchproc.host.lockfree import Once
from batchproc.host.threads import Latch
from batchproc.pipeline.builder import Builder
from batchproc.pipeline.flushes import Flushes
from batchproc.pipeline.giving_up import ANSWER_SECONDS, Flush
from batchproc.pipeline.inlet import Inlet
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.maintenance import Maintenance
from batchproc.pipeline.result_handler import ResultHandler
from batchproc.pipeline.scheduler import Scheduler
from batchproc.pipeline.workers import Pool
from batchproc.wal.contract import Storage

HARD_STOP_SECONDS = 0.25
"""How far past a shutdown's deadline its caller waits for the hard stop to be finished and reported."""

Pause = Callable[[float], object]  # waits until this time, or until there may be more to do


@dataclass(eq=False, repr=False)
class Shutdown:
    """Any thread may call `request`, which takes no lock. Only the builder thread calls `run`."""

    _storage: Storage
    _ledger: Ledger
    _inlet: Inlet
    _builder: Builder
    _handler: ResultHandler
    _pool: Pool
    _flushes: Flushes
    _scheduler: Scheduler
    _limits: Limits
    _stopped: Latch
    _maintenance: Maintenance
    _on_stopped: Callable[[float], None]

    def __post_init__(self) -> None:
        self.drain: Once[Flush] = Once()

    def request(self, wanted: Flush, *, shorten: bool) -> Flush:
        """Returns the first drain that was requested. A later request can only *shorten* it."""
        self._close_queue()  # at once, since the caller's next record must be refused
        drain = self.drain.set(wanted)
        if shorten:
            drain.deadline = min(drain.deadline, wanted.deadline)
        if drain.deadline <= clock.monotonic():  # an attempt that we cannot wait for could only be repeated
            self._pool.halt()
        return drain

    def run(self, drain: Flush, pause: Pause) -> None:
        """The steps share the drain's deadline."""
        self._close_queue()
        self._wait_for_final_batch(drain, pause)
        self._wait_for_hand_off(drain, pause)
        self._stop_workers(drain)

    def _close_queue(self) -> None:
        self._inlet.close()
        self._pool.begin_closing()

    def _wait_for_final_batch(self, drain: Flush, pause: Pause) -> None:
        self._run_rounds(drain, pause, until=lambda: not self._builder.state().items)

    def _wait_for_hand_off(self, drain: Flush, pause: Pause) -> None:
        """Until every batch is delivered, or the drain gives up on the destination."""
        self._run_rounds(drain, pause, until=lambda: False)

    def _run_rounds(self, drain: Flush, pause: Pause, until: Callable[[], bool]) -> None:
        while not (drain.done.is_set or until()) and clock.monotonic() < drain.deadline:
            wake = self._scheduler.run_round()
            if not (drain.done.is_set or until()):
                pause(min(wake, drain.deadline))

    def _stop_workers(self, drain: Flush) -> None:
        """This is the hard stop: what is undelivered goes back to the store, which keeps it or drops it."""
        pool, guarded = self._pool, self._scheduler.guarded
        pool.halt()
        self._inlet.made_room()
        self._wait_for_answers(drain)
        for step in (self._take_back, self._maintenance.checkpoint, self._close_storage):
            guarded(step)
        self._ledger.report(final=True)
        self._flushes.fail_all()
        # A cancelled send returns soon. An exporter that hangs may need its own shutdown to free it.
        ends_soon = self._limits.can_cancel or drain.drained
        pool.join(clock.monotonic() + HARD_STOP_SECONDS * (2 if ends_soon else 0.2))
        guarded(partial(self._on_stopped, drain.deadline))
        pool.join(clock.monotonic() + HARD_STOP_SECONDS / 5)
        self._stopped.set()
        self._flushes.fail_all()
        self._scheduler.fail_syncs()

    def _wait_for_answers(self, drain: Flush) -> None:
        """An attempt on other processes' data may be in flight, and cutting it short could repeat it."""
        limit = math.inf if drain.drained else -math.inf
        if self._ledger.orphaned:  # unlike data borrowed from a shared store, it must not hold up an exit
            has_answered = self._handler.status.accepted_at > -math.inf
            limit = min(limit, clock.monotonic() + ANSWER_SECONDS * has_answered)
        while self._pool.sending and clock.monotonic() < (until := min(drain.deadline, limit)):
            self._pool.join(min(until, clock.monotonic() + HARD_STOP_SECONDS / 5))  # a caller may lower it

    def _take_back(self) -> None:
        self._ledger.add(abandoned_in_flight=self._pool.abandon(clock.monotonic() + HARD_STOP_SECONDS))
        self._builder.seal_all()

    def _close_storage(self) -> None:
        before = self._ledger.counts().get("handed_over", 0)
        self._builder.abandon_unplaced()
        self._storage.close()
        self._builder.account()
        why = self._handler.describe_failure()
        if kept := self._ledger.counts().get("handed_over", 0) - before:
            self._ledger.report_kept(kept, self._storage.store.location or "", why)
        if why:
            self._ledger.explain("abandoned", why)
