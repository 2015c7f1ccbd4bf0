"""Keeping the backlog within its limits, and safe."""

from collections.abc import Callable
from dataclasses import dataclass

from batchproc.host import clock
from batchproc.otlp.payloads import UNLIMITED
from batchproc.pipeline import splitting
from batchproc.pipeline.builder import Builder, RingState
from batchproc.pipeline.inlet import Inlet
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.workers import Pool
from batchproc.stores.contract import Victim
from batchproc.wal.contract import Storage

CHECKPOINT_SECONDS = 0.5
"""A batch is written out at the first checkpoint after it has waited for one, so within a second."""
MOST_REWRITES = 64
"""Shedding the lowest priority from a small file may free nothing, so one checkpoint does only so many."""
TICK_SECONDS = 1.0
IDLE_SECONDS = 5.0


@dataclass(eq=False, repr=False)
class Maintenance:
    """Only the builder thread calls it."""

    _storage: Storage
    _ledger: Ledger
    _inlet: Inlet
    _builder: Builder
    _pool: Pool
    _limits: Limits
    _on_tick: Callable[[], None]

    def __post_init__(self) -> None:
        self._store, self._wal = self._storage
        self._checkpoint_at = self._ticked_at = 0.0
        self._has_spares = False

    def run(self) -> float:
        """Returns when to call again."""
        now = clock.monotonic()
        wake = now + min(self._wal.maintain(), self._store.maintain())
        self._relieve_memory()
        usage = self._builder.usage
        if usage.size or usage.batches:
            if now >= self._checkpoint_at:
                self._checkpoint_at = now + CHECKPOINT_SECONDS
                self.checkpoint(clock.time_ns() - int(CHECKPOINT_SECONDS * 1e9))
                if usage.batches:  # records that wait behind a backlog are backlog too
                    self._wal.sync_ring()
            all_written = not (usage.memory_size or self._builder.state().items)  # then only expiry is left
            expiry_step = min(max(self._limits.age / 8, CHECKPOINT_SECONDS), IDLE_SECONDS)
            wake = min(wake, now + expiry_step if all_written else self._checkpoint_at)
        idle = now >= (idle_at := self._builder.sealed_at + IDLE_SECONDS)
        if now >= self._ticked_at + TICK_SECONDS or (idle and self._has_spares):
            self._ticked_at, self._has_spares = now, not idle
            spare = self._limits.batch_bytes if usage.batches else self._limits.spare_bytes
            self._wal.trim(0 if idle else spare)
            self._on_tick()
        self._has_spares |= not idle
        return wake if idle else min(wake, idle_at)

    def checkpoint(self, created_before: int = UNLIMITED) -> None:
        """Have the store write out its older batches, shedding others if the spool is full."""
        rewrites = 0
        while not self._wal.checkpoint(created_before):
            if self._wal.trim(0):
                continue
            waiting = self._store.usage().batches
            if (
                self._limits.blocks
                or rewrites == MOST_REWRITES
                or not self._shed("spool_full", self._account())
            ):
                return
            rewrites += self._store.usage().batches >= waiting

    def sync(self) -> bool:
        """Make all that was submitted as safe as the store can. False if that fails."""
        if not (ring_synced := self._wal.sync_ring()):
            self._builder.seal_all()
            ring_synced = self._wal.sync_ring()  # only mapped records are left, so this may now succeed
        return self._builder.all_placed() and self._wal.sync_store(ring_synced=ring_synced)

    def _relieve_memory(self) -> None:
        state = self._account()
        if state.used > self._limits.memory_bytes // 2 or state.over:
            self.checkpoint()
            self._wal.trim(self._limits.batch_bytes)
            state = self._account()
        while state.over and self._limits.sheds_batches and self._shed("queue_full", state):
            state = self._account()

    def _account(self) -> RingState:
        before = self._builder.usage.memory_size
        state = self._builder.account()
        if self._builder.usage.memory_size < before:
            self._inlet.made_room()
        return state

    def _shed(self, reason: str, state: RingState) -> bool:
        """Drop the lowest priority's records from its oldest batch. False if nothing can be dropped now."""
        # The least important records may be in the ring, about to be sealed, or may just have been leased.
        if (batch := self._store.lease(Victim(reason == "queue_full", state.lowest_priority))) is None:
            return False
        if rest := () if self._limits.custom_priorities else splitting.without_lowest_priority(batch):
            self._store.release(batch, 0.0, rest)
            self._pool.wake()
        else:
            self._store.acknowledge(batch)
        if count := batch.count - sum(part.count for part in rest):
            self._ledger.dropped(batch, reason, count=count)
        return True
