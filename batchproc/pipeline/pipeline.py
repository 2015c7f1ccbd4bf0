"""The export pipeline for one signal and one destination: all that the other packages may use of it.

Callers queue a request, wake the builder thread and wait for its result, so a signal handler may flush or
stop at any moment. They take locks only to put a batch straight in the store, or if no thread can start.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields

from batchproc import _native
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch, calling_exporter
from batchproc.otlp.payloads import Counts, Encoded
from batchproc.otlp.sender import EXPORTER, Target, Tenant
from batchproc.pipeline.builder import Builder
from batchproc.pipeline.builder_thread import BuilderThread
from batchproc.pipeline.flushes import Flushes
from batchproc.pipeline.giving_up import Flush, GiveUpAfter
from batchproc.pipeline.inlet import Inlet
from batchproc.pipeline.ledger import DEAD_LETTERED, REASONS, Ledger, Stats
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.decisions import Status
from batchproc.pipeline.policy.history import History
from batchproc.pipeline.policy.sources import SeenSources, Source, sole_source
from batchproc.pipeline.result_handler import ResultHandler
from batchproc.pipeline.scheduler import OnStored, Scheduler
from batchproc.pipeline.shutdown import HARD_STOP_SECONDS, Shutdown
from batchproc.pipeline.workers import Pool
from batchproc.signals import Signal
from batchproc.stores.contract import Batch
from batchproc.wal.contract import Storage

BEHIND_SECONDS = 1.0  # a batch that has waited this long is backlog
ROOM_POLL_SECONDS = 0.005
_COUNTERS = frozenset(field.name for field in fields(Stats))


@dataclass(eq=False, repr=False)
class Pipeline:
    """`wiring.build_pipeline` makes one. The native intake and the metric exporter submit through `inlet`."""

    signal: Signal
    target: Target
    _storage: Storage
    _ledger: Ledger
    inlet: Inlet
    _builder: Builder
    _handler: ResultHandler
    _pool: Pool
    _flushes: Flushes
    _scheduler: Scheduler
    _limits: Limits
    _stopped: Latch
    _seen: SeenSources
    _shutdown: Shutdown
    _thread: BuilderThread
    _reported_loss: int = 0  # what had been lost when the last flush returned

    def start(self) -> None:
        """Start the builder thread now, so that it recovers orphans. Otherwise the first record does."""
        self._thread.start()

    # Submit

    def has_room(self, size: int, copies: int = 1) -> bool:
        """Whether a request fits with no shedding, given its *copies* in stores that share one limit."""
        state = self._builder.state()
        fits = state.used + size <= self._limits.memory_bytes or state.used == 0
        if not self._storage.store.has_room(state.size + size * copies):
            self._thread.wake()  # an idle builder would never find out that the store has recovered
            return False
        return fits and not (state.over or self._builder.stalled)

    def wait_for_room(self, deadline: float) -> None:
        """For an `export`: wait while memory is short, if delivery or the spool can free some."""
        store, blocks = self._storage.store, self._limits.blocks
        while self._builder.state().used > self._limits.memory_bytes * 3 // 4 and self._may_wait():
            can_free = self._handler.status.failing_since is None or (store.location and store.has_room(0))
            if self.inlet.closed or not (blocks or (can_free and clock.monotonic() < deadline)):
                return
            self._thread.wake()
            self._stopped.wait(clock.monotonic() + ROOM_POLL_SECONDS)

    def holds_back(self, tenant: Tenant, request: bytes) -> bool:
        """Whether the request's source fails while others pass, and the room that is left is for them."""
        failing = self._handler.status.failing_alone
        if not failing or failing.isdisjoint((Source(tenant, None), sole_source(tenant, request))):
            return False
        half_full = self._builder.state().used > self._limits.memory_bytes // 2
        return half_full or not self._storage.store.has_room(self._builder.usage.size)

    def submit(
        self,
        request: bytes,
        counts: Counts,
        tenant: Tenant = (),
        *,
        reserved: bool,
        on_stored: OnStored | None = None,
    ) -> None:
        """Queue a valid request. Unless `has_room` has *reserved* room, the overflow option applies."""
        self._seen.note(tenant, request)
        payload, backlog = Encoded.of(self.signal, request, sum(counts)), self._builder.usage.batches > 0
        self.inlet.append_request(payload, counts, tenant, reserved=reserved, backlog=backlog)
        if on_stored:
            self.sync(on_stored)

    def shed(self, records: int) -> None:
        """Count records as dropped, in place of a request for which `has_room` has found none."""
        self._ledger.explain("queue_full", "this best-effort destination's queue is full")
        self.inlet.ring.count_lost(0, 0, records)

    def sync(self, on_stored: OnStored) -> None:
        """Call back once all that was submitted is as safe as the store can make it, or with False if not."""
        self._scheduler.request_sync(on_stored)

    def submit_batch(self, batch: Batch, *, was_dead_letter: bool) -> None:
        """Queue a batch from another store. It is merged with no other, so that its fate is its own."""
        if was_dead_letter:
            batch.history = History()
            batch.history.was_dead_letter = True
        self._ledger.recovered(batch.count)
        self._storage.store.put(batch)
        self._pool.wake()

    def submit_dead_letter(self, batch: Batch, reason: str) -> None:
        """Keep data that cannot be sent. Raises StoreError if it cannot be kept now."""
        self._storage.store.put(batch, reason)
        self._ledger.add(recovered=batch.count, **{DEAD_LETTERED: batch.count}, lost_for_others=batch.count)
        self._ledger.explain(DEAD_LETTERED, reason)

    # Flush

    def begin_flush(self, deadline: float) -> Callable[..., bool]:
        """Start a flush. The result waits for it, taking `Latch.wait`'s keywords, and says how it went."""
        lost_before, flush = self._reported_loss, self._start_flush(deadline, GiveUpAfter.STOCK_RETRIES)

        def finish(*, exclusive: bool = False) -> bool:
            self._wait_for(flush, exclusive=exclusive)
            self._reported_loss = lost = self.lost()
            if lost != lost_before:
                self._ledger.report()
                diagnostics.wait_until_written(deadline, exclusive=exclusive)
            return flush.drained and lost == lost_before

        return finish

    def retry_now(self) -> None:
        """End a backoff, even one that the backend asked for, since the destination has changed."""
        self._handler.end_pause()
        self._pool.wake()
        self._thread.wake()

    def deliver_or_store(self, deadline: float) -> None:
        """Wait for what was submitted to be delivered or, if the destination is failing or behind, stored."""
        oldest = self._builder.usage.oldest
        behind = oldest is not None and clock.time_ns() - oldest > BEHIND_SECONDS * 1e9
        if self._handler.status.failing_since is None and not behind:
            self._wait_for(flush := self._start_flush(deadline, GiveUpAfter.ONE_SECOND))
            if flush.drained:
                return
        if self._may_wait() and self._thread.start():
            stored = Latch()
            self.sync(lambda _: stored.set())
            stored.wait(max(deadline, clock.monotonic() + BEHIND_SECONDS))

    def _start_flush(self, deadline: float, after: GiveUpAfter) -> Flush:
        flush = Flush(deadline, after)
        if self._shutdown.drain.get():
            flush.done.set()
        elif self._ledger.counts()["pending"] == 0 and not self._storage.wal.recovering:
            flush.drained = True
            flush.done.set()
        else:
            self._request(flush)
        return flush

    def _wait_for(self, flush: Flush, *, exclusive: bool = False) -> None:
        if self._may_wait():
            self._thread.work_inline(flush, exclusive=exclusive)
            flush.done.wait(flush.deadline, exclusive=exclusive)

    def _may_wait(self) -> bool:
        """Our own threads could be waiting for themselves. But no OTLP pipeline waits for an exporter."""
        in_exporter = calling_exporter.get() not in (None, self.target)
        return not _native.on_own_thread() or (in_exporter and self.target.protocol != EXPORTER)

    def _request(self, flush: Flush) -> None:
        self._flushes.request(flush)
        if not flush.final and self._pool.nudge():  # an idle worker seals and sends, saving a thread switch
            self._thread.start()
        else:
            self._thread.wake()
        if self._stopped.is_set:
            flush.done.set()

    # Stop

    def begin_stop(
        self, deadline: float, after: GiveUpAfter = GiveUpAfter.STOCK_RETRIES, *, shorten: bool = False
    ) -> None:
        """Refuse new records and start the ordered shutdown. A later call can only *shorten* it."""
        drain = self._shutdown.request(Flush(deadline, after, final=True), shorten=shorten)
        if not drain.done.is_set:  # every caller asks, since a signal handler may have interrupted the first
            self._request(drain)

    def wait_stopped(self, deadline: float, *, exclusive: bool = False) -> bool:
        if self._may_wait():
            if drain := self._shutdown.drain.get():
                self._thread.work_inline(drain, exclusive=exclusive)
            self._stopped.wait(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
            diagnostics.wait_until_written(deadline + HARD_STOP_SECONDS, exclusive=exclusive)
        return self._stopped.is_set

    # Stats

    def stats(self, path: str = "native") -> Stats:
        counts, usage = self._ledger.counts(), self._builder.usage
        return Stats(
            **{name: count for name, count in counts.items() if name in _COUNTERS},
            dropped={reason: counts[reason] for reason in REASONS if counts.get(reason)},
            filtered={},
            in_flight=min(self._pool.in_flight, counts["pending"]),
            backlog_bytes=usage.size + self._builder.state().size,
            backlog_age_millis=max(clock.time_ns() - usage.oldest, 0) / 1e6 if usage.oldest else 0.0,
            last_error=self._ledger.last_error,
            spool=self._storage.store.location,
            path=path,
            signal=self.signal.label,
            destination=self.target.name,
        )

    def survey_store(self) -> tuple[int, int]:
        """The store's `capacity` and `dead_records`."""
        return self._storage.store.capacity(), self._storage.store.dead_records()

    def lost(self) -> int:
        """How many of this process's own records have been dropped or dead-lettered."""
        return self._ledger.counts()["lost"]

    def status(self) -> Status:
        return self._handler.status
