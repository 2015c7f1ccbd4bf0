"""When the ring's records become a batch."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from batchproc._native import Ring
from batchproc.host import clock, diagnostics
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import UNLIMITED, Limits
from batchproc.pipeline.settling import Settler
from batchproc.pipeline.workers import Pool
from batchproc.stores.contract import Batch, Lane, Store, StoreError
from batchproc.stores.sealing import batches_of

# A request costs more than the records in it, and takes the GIL from the application several times. So a full
# batch goes on growing until this long after the previous one, and for longer while no worker could take it.
LINGER, LINGER_BEHIND = 0.1, 1.0
SOON_SECONDS = 0.02
SMALLEST_LIMIT = 64 << 10
PUT_RETRY_SECONDS = 0.5


class State(NamedTuple):
    """What Ring.state returns."""

    items: int
    size: int
    objects: int
    in_transit: int
    first: int
    next: int
    used: int
    over: bool
    lowest_lane: int


class Builder:
    """The pipeline's mutex guards it."""

    def __init__(
        self, ring: Ring, store: Store, ledger: Ledger, pool: Pool, settler: Settler, limits: Limits
    ) -> None:
        self._ring = ring
        self._store = store
        self._ledger = ledger
        self._pool = pool
        self._settler = settler
        self._limits = limits
        self._log = diagnostics.Throttle()
        self._timer = math.inf
        self._created = 0
        self._linger = LINGER if limits.batch_items == limits.queue_items == UNLIMITED else 0.0
        self._busy_until = 0.0
        self.sealed_at = -math.inf
        self.unplaced: deque[Batch] = deque()
        """Sealed, and not yet in the store."""
        self.stalled = False
        """The store refused the first of them."""
        self.usage = store.usage()
        self.encode_held: Callable[[int], None] | None = None

    def state(self) -> State:
        return State._make(self._ring.state())

    def account(self) -> State:
        """Tell the ring what the store holds of the memory budget."""
        self.usage = usage = self._store.usage()
        unplaced = sum([batch.size for batch in self.unplaced])
        self._ring.charge(usage.memory_size + unplaced, usage.memory_items, usage.lowest_lane)
        return self.state()

    def mark(self) -> int | None:
        """The number that every record so far comes before. None if that cannot be told just now."""
        state = self.state()
        if self.encode_held and state.objects:
            self.encode_held(state.objects)
            state = self.state()
        return None if state.in_transit else state.next

    def seal_due(self, wanted: float) -> float:
        """Seal what should be sealed, given that someone waits for the records numbered below *wanted*.

        Arms the ring to wake the builder thread, and returns when it must wake by itself.
        """
        limits, pool = self._limits, self._pool
        if self.unplaced and not self._place():
            self.account()
            return clock.monotonic() + PUT_RETRY_SECONDS
        state = self.account()
        end = state.next + state.objects  # or producers could keep us here
        while True:
            now = clock.monotonic()
            if state.items == 0:
                return self._idle(now)
            if self._timer == math.inf:
                self._timer = now + self._delay()
            urgent = state.first < min(wanted, end)
            free = self._worker_is_free()
            full = state.items >= limits.seal_items or state.size >= self._batch_bytes()
            due = self._timer if free else max(self._timer, self.sealed_at + LINGER_BEHIND)
            if full:
                due = min(due, self.sealed_at + (self._linger if free else LINGER_BEHIND))
            if not limits.encodes:  # objects stay in the ring, which can shed them one by one
                seal, due = free and (urgent or now >= due), due if free else math.inf
            else:
                pressed = (state.over and state.first < end) or state.size >= self._batch_bytes()
                seal = pressed or now >= due or (urgent and pool.sending < limits.workers)
            if not seal:
                return self._arm(UNLIMITED if full else limits.seal_items, due, now)
            if state.first >= end:
                return now
            # Under a cap on batches, a backlog could otherwise stand in the ring, where nothing overtakes.
            piled_up = state.items > limits.batch_items * limits.workers
            self._seal(state, behind=not free or state.over or piled_up)
            state = self.account()
            if self.unplaced:
                return now + PUT_RETRY_SECONDS

    def seal_all(self) -> None:
        """Seal every record that is in the ring now."""
        self.mark()
        end = self.state().next
        while (state := self.state()).first < end:
            self._seal(state, behind=not self._worker_is_free())
            self.account()
        self._place()
        self.account()

    def _worker_is_free(self) -> bool:
        """Batches that are held back, such as a throttled tenant's, keep no worker busy."""
        idle = self._limits.workers - self._pool.sending
        return idle > self.usage.batches or (idle > 0 and self._store.due_in() > SOON_SECONDS)

    def _delay(self) -> float:
        """Records that no mapped file holds are crash-safe only once stored, so they wait less."""
        return min(self._limits.delay, LINGER_BEHIND) if self._store.exposed else self._limits.delay

    def _idle(self, now: float) -> float:
        """The timer runs on after a seal, so that steady traffic costs one wake-up a batch, not two."""
        if now >= self._timer:
            self._timer = math.inf
        return self._arm(1 if self._timer == math.inf else self._limits.seal_items, self._timer, now)

    def _arm(self, items: int, due: float, now: float) -> float:
        if now < self._busy_until < due:  # the batch will be full well before it may leave
            items, due = UNLIMITED, self._busy_until
        # Objects are sealed only for a free worker, so a full batch of them gains nothing by growing.
        waits_for_worker = items == UNLIMITED and not self._limits.encodes
        self._ring.arm(items, UNLIMITED if waits_for_worker else self._batch_bytes())
        return due

    def _batch_bytes(self) -> int:
        """Workers split what is too large, so there is no need to follow them down to tiny batches."""
        if not self._limits.encodes:
            return self._limits.batch_bytes
        most = self._settler.policy.sizes.bytes.value
        if self._settler.policy.destination.failing and not self._store.location:
            # It may be shed, and copying it takes memory too.
            most = min(most, self._limits.memory_bytes // 64)
        return min(max(most, SMALLEST_LIMIT), self._limits.batch_bytes)

    def _seal(self, state: State, *, behind: bool) -> None:
        """A backlog is kept in large batches, which the workers cut to size."""
        limits = self._limits
        self._created = created = max(self._created + 1, clock.time_ns())
        if limits.encodes:
            if self.encode_held and state.objects:
                self.encode_held(state.objects)
            by_lane = limits.custom_lanes or (behind and not limits.oldest_first)
            chunk = self._ring.take(UNLIMITED if behind else limits.batch_items, self._batch_bytes(), by_lane)
            batches = list(batches_of(chunk, by_lane=by_lane, created=created, ticket=state.first))
            if chunk.damaged:
                self._ledger.add(damaged=chunk.damaged)
            if not self._store.grow and state.used > limits.memory_bytes // 4:
                self._ring.trim(limits.batch_bytes // 2)  # or a burst's room would stay beside its batches
        else:
            objects, size = self._ring.take_objects(min(limits.batch_items, state.items), limits.batch_bytes)
            batch = Batch(objects, len(objects), size, Lane.NORMAL, created, ticket=state.first)
            batches = [batch] if objects else []
        for batch in batches:
            self._ledger.sealed(state.first, batch.count)
        self.unplaced += batches
        self._place()
        self.sealed_at = clock.monotonic()
        self._timer = self.sealed_at + self._delay()
        self._busy_until = self.sealed_at + self._linger * (state.items > 2 * limits.seal_items)

    def _place(self) -> bool:
        while self.unplaced:
            try:
                self._store.put(self.unplaced[0])
            except StoreError as error:
                self.stalled, self._ledger.last_error = True, str(error)
                self._log.warn("put", f"the store cannot take data: {error}")
                return False
            batch = self.unplaced.popleft()
            if self._store.shared:
                self._ledger.handed_over(batch)
            self._pool.wake()
        self.stalled = False
        return True
