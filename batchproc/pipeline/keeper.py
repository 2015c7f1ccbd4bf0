"""Keeping the backlog within its limits, and safe. It runs on the builder thread."""

import math
from collections.abc import Callable

from batchproc._native import Ring
from batchproc.host import clock, diagnostics
from batchproc.otlp.signals import Signal
from batchproc.pipeline import splitting
from batchproc.pipeline.builder import State
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import UNLIMITED, Limits
from batchproc.stores.contract import Store

TICK_SECONDS = 0.5
"""A batch is written out at the first tick after it has waited for one, so within a second."""
MOST_REWRITES = 64
"""Taking the lowest lane out of a small file may free nothing, so one call does only so many."""
TIDY_SECONDS = 1.0
IDLE_SECONDS = 5.0


class Keeper:
    def __init__(
        self,
        signal: Signal,
        ring: Ring,
        store: Store,
        ledger: Ledger,
        limits: Limits,
        account: Callable[[], State],
        wake_worker: Callable[[], None],
    ) -> None:
        self._signal = signal
        self._ring = ring
        self._store = store
        self._ledger = ledger
        self._limits = limits
        self._account = account
        self._wake_worker = wake_worker
        self._log = diagnostics.Throttle()
        self._tick = self._tidied = 0.0
        self._has_spares = False
        self.on_tidy: list[Callable[[], None]] = []

    def tend(self, sealed_at: float) -> float:
        """Returns when to call again."""
        now = clock.monotonic()
        wake = now + self._store.maintain()
        self._relieve_memory()
        usage = self._store.usage()
        if usage.size or usage.batches:
            if now >= self._tick:
                self._tick = now + TICK_SECONDS
                self._expire()
                self.persist(clock.time_ns() - int(TICK_SECONDS * 1e9))
                if usage.batches and self._store.grow:  # records queued behind a backlog are backlog too
                    self.sync_ring()
            wake = min(wake, self._tick)
        idle = now >= sealed_at + IDLE_SECONDS
        if now >= self._tidied + TIDY_SECONDS or (idle and self._has_spares):
            self._tidied, self._has_spares = now, not idle
            spare_bytes = self._limits.batch_bytes if usage.batches else self._limits.spare_bytes
            self.trim(0 if idle else spare_bytes)
            for tidy in self.on_tidy:
                tidy()
        self._has_spares |= not idle
        return wake if idle else min(wake, sealed_at + IDLE_SECONDS)

    def persist(self, before: int = UNLIMITED) -> None:
        rewrites = 0
        while not self._store.persist(before):
            if self.trim(0):
                continue
            waiting = self._store.usage().batches
            if self._limits.blocks or rewrites == MOST_REWRITES or not self._shed("spool_full"):
                return
            rewrites += self._store.usage().batches >= waiting

    def sync_ring(self) -> bool:
        """Whether all the ring's records are now on the device."""
        try:
            return self._ring.sync()
        except OSError as error:
            self._log.warn("sync", f"cannot sync the spool: {diagnostics.printable(str(error))}")
            return False

    def trim(self, spare_bytes: int) -> bool:
        """Whether any of the ring's files went."""
        self._store.retire(segments := self._ring.trim(spare_bytes))
        return bool(segments)

    def _relieve_memory(self) -> None:
        state = self._account()
        if state.used > self._limits.memory_bytes // 2 or state.over:
            self.persist()
            self.trim(self._limits.batch_bytes)
            state = self._account()
        while state.over and self._limits.encodes and not self._limits.blocks:
            if not self._shed("queue_full"):
                return
            state = self._account()

    def _shed(self, reason: str) -> bool:
        """Drop the lowest priority's records from its oldest batch. False if nothing can be dropped now."""
        if State._make(self._ring.state()).lowest_lane > self._store.usage().lowest_lane:
            return False  # the ring holds something less important, which the builder is about to seal
        if (batch := self._store.lease_to_shed(in_memory=reason == "queue_full")) is None:
            return False
        if rest := () if self._limits.custom_lanes else splitting.without_lowest_lane(self._signal, batch):
            self._store.release(batch, 0.0, rest)
            self._wake_worker()
        else:
            self._store.acknowledge(batch)
        if count := batch.count - sum(part.count for part in rest):
            self._ledger.dropped(batch, reason, count=count)
        return True

    def _expire(self) -> None:
        if self._limits.age < math.inf:
            for batch in self._store.expire(clock.expiry_cutoff(self._limits.age)):
                self._ledger.dropped(batch, "expired")
