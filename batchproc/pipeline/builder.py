"""When the ring's records become a batch."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from batchproc._native import Ring
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Mutex
from batchproc.otlp.payloads import UNLIMITED, Objects
from batchproc.pipeline.ledger import Ledger
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.policy.decisions import Status
from batchproc.pipeline.workers import Pool
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, Priority, StoreError
from batchproc.stores.sealing import batches_of
from batchproc.wal.contract import Storage

# A request costs more than the records in it, and takes the GIL from the application several times. So a full
# batch goes on growing until this long after the previous one, and for longer while no worker could take it.
LINGER, LINGER_BEHIND = 0.1, 1.0
SOON_SECONDS = 0.02
SMALLEST_LIMIT = 64 << 10
PUT_RETRY_SECONDS = 0.5


class RingState(NamedTuple):
    """What `Ring.state` returns."""

    items: int
    size: int
    objects: int
    in_transit: int  # objects that have been taken out to be encoded
    first: int
    next: int  # the sequence numbers of the oldest record, and of the next to come
    used: int
    over: bool
    lowest_priority: int  # in the ring or the store


@dataclass(eq=False, repr=False)
class Builder(ABC):
    """The builder thread and the workers both call it, so each public method but `state` takes `_mutex`.

    `usage`, `stalled` and `sealed_at` are replaced whole, so any thread may read them without it.
    """

    _signal: Signal
    _ring: Ring
    _storage: Storage
    _ledger: Ledger
    _pool: Pool
    _limits: Limits
    _status: Callable[[], Status]
    _encode_held: Callable[[int], None]
    _changed_delay: Callable[[], float | None]

    def __post_init__(self) -> None:
        self._store, self._wal = self._storage
        self._log = diagnostics.Throttle()
        self._mutex = Mutex()
        self._timer = math.inf
        self._created = 0
        self._linger = LINGER if self._limits.batch_items == self._limits.queue_items == UNLIMITED else 0.0
        self._busy_until = 0.0
        self._unplaced: deque[Batch] = deque()  # sealed, and not yet in the store
        self.stalled = False  # the store refused the first of those
        self.sealed_at = -math.inf
        self.usage = self._store.usage()

    @abstractmethod
    def _seals_at(self, state: RingState, due: float, *, urgent: bool, free: bool, over: bool) -> float:
        """When to seal, given when the timer is *due*. -inf means at once.

        The flags say that a flush is waiting, that a worker is free, and that memory is over its budget.
        """

    @abstractmethod
    def _take(self, state: RingState, created: int, *, behind: bool) -> list[Batch]:
        """Take the oldest records from the ring. If the workers are *behind*, take many."""

    @abstractmethod
    def _batch_bytes(self, *, full: bool = False) -> int:
        """The size at which to seal, even if the batch has been waiting *full* by its count."""

    def _number_all(self) -> RingState:
        """Give a sequence number to every record in the ring."""
        return self.state()

    def state(self) -> RingState:
        return RingState._make(self._ring.state())

    def account(self) -> RingState:
        """Tell the ring how much of the memory budget the store holds."""
        with self._mutex:
            self.usage = usage = self._store.usage()
            unplaced = sum([batch.size for batch in self._unplaced])
            self._ring.charge(usage.memory_size + unplaced, usage.memory_items, usage.lowest_priority)
            return self.state()

    def next_sequence(self) -> int | None:
        """The number that every record so far comes before. None while another thread is encoding one."""
        with self._mutex:
            state = self._number_all()
        return None if state.in_transit else state.next

    def settled_below(self) -> float:
        """Every record with a lower sequence number has been delivered, handed over or lost."""
        with self._mutex:
            return min(self.state().first, self._ledger.oldest_sequence())

    def seal_due(self, wanted: float) -> float:
        """Seal what should be sealed, given that someone waits for the records numbered below *wanted*.

        Arms the ring to wake the builder thread, and returns when that must wake by itself.
        """
        limits = self._limits
        with self._mutex:
            if self._unplaced and not self._place():
                self.account()
                return clock.monotonic() + PUT_RETRY_SECONDS
            state = self.account()
            end = state.next + state.objects  # or producers could keep us here
            while state.items:
                now, free = clock.monotonic(), self._worker_is_free()
                if self._timer == math.inf:
                    self._timer = now + self._delay()
                full = state.items >= limits.seal_items or state.size >= self._batch_bytes()
                due = self._timer if free else max(self._timer, self.sealed_at + LINGER_BEHIND)
                if full:
                    due = min(due, self.sealed_at + (self._linger if free else LINGER_BEHIND))
                urgent, over = state.first < min(wanted, end), state.over and state.first < end
                if now < (due := self._seals_at(state, due, urgent=urgent, free=free, over=over)):
                    return self._arm(UNLIMITED if full else limits.seal_items, due, now)
                if state.first >= end:
                    return now
                # Under a cap on batches, a backlog could wait in the ring, where priority has no effect.
                piled_up = state.items > limits.batch_items * limits.workers
                state = self._seal(state, behind=not free or state.over or piled_up)
                if self._unplaced:
                    return now + PUT_RETRY_SECONDS
            return self._idle(clock.monotonic())

    def seal_all(self) -> None:
        with self._mutex:
            state = self._number_all()
            end = state.next
            while state.first < end:
                state = self._seal(state, behind=not self._worker_is_free())
            self._place()
            self.account()

    def all_placed(self) -> bool:
        """Whether the store has every sealed batch. It waits for a seal that is in progress."""
        with self._mutex:
            return not self._unplaced

    def abandon_unplaced(self) -> None:
        with self._mutex:
            while self._unplaced:
                self._ledger.dropped(self._unplaced.popleft(), "abandoned")

    # The caller holds the mutex for the rest.

    def _worker_is_free(self) -> bool:
        """Batches that are held back, such as a throttled tenant's, keep no worker busy."""
        idle = self._limits.workers - self._pool.sending
        return idle > self.usage.batches or (idle > 0 and self._store.due_in() > SOON_SECONDS)

    def _delay(self) -> float:
        """Records that no mapped segment holds are crash-safe only once stored, so they wait less."""
        delay = self._limits.delay if (changed := self._changed_delay()) is None else changed
        return min(delay, LINGER_BEHIND) if self._wal.lacks_segments else delay

    def _idle(self, now: float) -> float:
        """The timer runs on after a seal, so that steady traffic costs one wake-up a batch, not two."""
        if now >= self._timer:
            self._timer = math.inf
        return self._arm(1 if self._timer == math.inf else self._limits.seal_items, self._timer, now)

    def _arm(self, items: int, due: float, now: float) -> float:
        if now < self._busy_until < due:  # the batch will be full well before it may be sent
            items, due = UNLIMITED, self._busy_until
        self._ring.arm(items, self._batch_bytes(full=items == UNLIMITED))
        return due

    def _seal(self, state: RingState, *, behind: bool) -> RingState:
        self._created = max(self._created + 1, clock.time_ns())
        for batch in self._take(state, self._created, behind=behind):
            self._ledger.sealed(state.first, batch.count)
            self._unplaced.append(batch)
        self._place()
        self.sealed_at = clock.monotonic()
        self._timer = self.sealed_at + self._delay()
        self._busy_until = self.sealed_at + self._linger * (state.items > 2 * self._limits.seal_items)
        return self.account()

    def _place(self) -> bool:
        while self._unplaced:
            try:
                self._store.put(self._unplaced[0])
            except StoreError as error:
                self.stalled, self._ledger.last_error = True, str(error)
                self._log.warn("put", f"the store cannot take data: {error}")
                return False
            self._unplaced.popleft()
            self._pool.wake()
        self.stalled = False
        return True


class RequestBuilder(Builder):
    """Makes OTLP requests. A backlog is kept in large batches, which the workers cut to size."""

    def _seals_at(self, state: RingState, due: float, *, urgent: bool, free: bool, over: bool) -> float:
        can_send = urgent and self._pool.sending < self._limits.workers
        return -math.inf if over or can_send or state.size >= self._batch_bytes() else due

    def _batch_bytes(self, *, full: bool = False) -> int:
        status = self._status()
        most = status.most_bytes
        if status.breaker_open and not self._store.location:  # shedding copies a batch, which takes memory
            most = min(most, self._limits.memory_bytes // 64)
        return min(max(most, SMALLEST_LIMIT), self._limits.batch_bytes)

    def _number_all(self) -> RingState:
        if (state := self.state()).objects:
            self._encode_held(state.objects)
            return self.state()
        return state

    def _take(self, state: RingState, created: int, *, behind: bool) -> list[Batch]:
        limits = self._limits
        if state.objects:
            self._encode_held(state.objects)
        by_priority = limits.custom_priorities or (behind and not limits.oldest_first)
        chunk = self._ring.take(UNLIMITED if behind else limits.batch_items, self._batch_bytes(), by_priority)
        batches = batches_of(self._signal, chunk, created, state.first, by_priority=by_priority)
        if chunk.damaged:
            self._ledger.add(damaged=chunk.damaged)
        if state.used > limits.memory_bytes // 4:  # or a burst's segments would stay beside its batches
            self._wal.trim_heap(limits.batch_bytes // 2)
        return batches


class ObjectBuilder(Builder):
    """Makes lists of the SDK's records, and only for a free worker, since the ring can shed them singly."""

    def _seals_at(self, state: RingState, due: float, *, urgent: bool, free: bool, over: bool) -> float:
        return math.inf if not free else -math.inf if urgent else due

    def _batch_bytes(self, *, full: bool = False) -> int:
        return UNLIMITED if full else self._limits.batch_bytes

    def _take(self, state: RingState, created: int, *, behind: bool) -> list[Batch]:
        most = min(self._limits.batch_items, state.items)
        payload = Objects(*self._ring.take_objects(most, self._limits.batch_bytes))
        return [Batch(payload, Priority.NORMAL, created, sequence=state.first)] if payload.records else []
