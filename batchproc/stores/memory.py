"""The store that lasts as long as the process."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Hashable, Sequence
from heapq import merge
from itertools import chain
from operator import attrgetter

from batchproc.host import clock
from batchproc.host.threads import Mutex
from batchproc.stores.contract import Batch, Pick, Priority, Store, Usage, Victim

OVERHEAD = 400  # what a batch costs in memory beyond its payload
SMALLEST_OFF_HEAP = 64 << 10

place = attrgetter("created", "offset")


class MemoryStore(Store):
    """Dead letters use only what live data leaves of *max_bytes*. `_mutex` guards every mutable field."""

    def __init__(self, max_bytes: int, max_age: float = math.inf, time: clock.Clock = clock.SYSTEM) -> None:
        self._max_bytes = max_bytes
        self._max_age = max_age
        self._clock = time
        self._mutex = Mutex()
        self._queues: dict[tuple[int, Hashable], list[Batch]] = {}
        """The waiting batches by priority and group, oldest first. No list is empty."""
        self._group_went_last = False
        self._leased: set[Batch] = set()
        self.dead_letters: deque[tuple[Batch, str]] = deque()
        self._size = self._memory_size = self._memory_items = self._dead_size = 0

    def put(self, batch: Batch, dead_reason: str | None = None) -> None:
        # A long backlog of large blocks fragments the heap, which then grows far past the budget.
        if batch.size >= SMALLEST_OFF_HEAP and self.usage().memory_size + batch.size > self._max_bytes // 16:
            batch.payload = batch.payload.off_heap()
        self._add(batch, dead_reason)

    def _add(self, batch: Batch, dead_reason: str | None = None) -> None:
        with self._mutex:
            if dead_reason is None:
                self._enqueue(batch)
            else:
                self.dead_letters.append((batch, dead_reason))
                self._dead_size += batch.size + OVERHEAD
            self._trim_dead_letters()

    def lease(self, pick: Pick | Victim) -> Batch | None:
        self._expire()
        with self._mutex:
            if (batch := self._choose(pick) if isinstance(pick, Pick) else self._choose_victim(pick)) is None:
                return None
            self._dequeue(batch)
            self._leased.add(batch)
            self._charge(batch.size)
        batch.payload = batch.payload.on_heap()
        return batch

    def due_in(self) -> float:
        now, soonest = self._clock.monotonic(), math.inf
        with self._mutex:
            for (_, group), queue in self._queues.items():
                for batch in queue if group is None else queue[:1]:
                    if batch.due <= now:
                        return 0.0
                    soonest = min(soonest, batch.due)
        return soonest - now

    def acknowledge(self, batch: Batch) -> None:
        with self._mutex:
            self._end_lease(batch)
        self._forget(batch)

    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        due = self._clock.monotonic() + delay
        with self._mutex:
            self._end_lease(batch)
            for part in parts or (batch,):
                part.due = due
                self._enqueue(part)

    def dead_letter(self, batch: Batch, reason: str) -> None:
        self.acknowledge(batch)
        self._add(batch, reason)

    def capacity(self) -> int:
        return self._max_bytes

    def dead_records(self) -> int:
        with self._mutex:
            return sum(batch.count for batch, _ in self.dead_letters)

    def maintain(self) -> float:
        self._expire()
        return math.inf

    def _expire(self) -> None:
        by_wall_clock = self._clock.time_ns() - self._max_age * 1e9
        with self._mutex:
            if all(queue[0].created >= by_wall_clock for queue in self._queues.values()):
                return
            cutoff, queues = self._expiry_cutoff(), self._queues.values()
            expired = [batch for queue in queues for batch in queue[: _first_since(queue, cutoff)]]
            for batch in expired:
                self._dequeue(batch)
        for batch in expired:
            self._forget(batch)
            self.observer.dropped(batch, "expired")

    def _expiry_cutoff(self) -> int:
        return clock.expiry_cutoff(self._max_age)

    def usage(self) -> Usage:
        with self._mutex:
            batches, lowest, oldest = 0, 0, None
            for (priority, _), queue in self._queues.items():
                batches, lowest = batches + len(queue), max(lowest, priority)
                oldest = min(oldest or queue[0].created, queue[0].created)
            return Usage(batches, self._size, self._memory_size, self._memory_items, lowest, oldest)

    def close(self) -> None:
        for batch in self._empty():
            self.observer.dropped(batch, "abandoned")

    def _empty(self) -> list[Batch]:
        with self._mutex:
            batches = [*chain(*self._queues.values()), *self._leased]
            self._queues, self._leased, self.dead_letters = {}, set(), deque()
            self._size = self._memory_size = self._memory_items = self._dead_size = 0
            return batches

    def _forget(self, batch: Batch) -> None:
        """The batch has left the store for good."""
        wal_ref, batch.wal_ref = batch.wal_ref, None
        if wal_ref:
            wal_ref.drop()

    # The caller holds the mutex for the rest.

    def _choose(self, pick: Pick) -> Batch | None:
        now, best, best_rank = self._clock.monotonic(), None, None
        for (priority, group), queue in self._queues.items():
            if group is None:
                fresh = _first_since(queue, pick.since) if pick.since else 0
                order = chain(range(fresh, len(queue)), range(fresh))
                batch = next((queue[index] for index in order if queue[index].due <= now), None)
            else:
                batch = queue[0] if queue[0].due <= now else None
            if batch is not None:
                yields = group is not None and self._group_went_last
                urgency = 0 if pick.any_priority else priority
                rank = (urgency, yields, batch.created < pick.since, place(batch), priority)
                if best_rank is None or rank < best_rank:
                    best, best_rank = batch, rank
        self._group_went_last = best is not None and best.group is not None
        return best

    def _choose_victim(self, victim: Victim) -> Batch | None:
        if all(priority < victim.priority for priority, _ in self._queues):
            return None
        for wanted in reversed(Priority):
            queues = [queue for (priority, _), queue in self._queues.items() if priority == wanted]
            for batch in merge(*queues, key=place):
                if not victim.in_memory or batch.payload.data is not None:
                    return batch
        return None

    def _enqueue(self, batch: Batch) -> None:
        insort(self._queues.setdefault((batch.priority, batch.group), []), batch, key=place)
        self._count_waiting(batch, 1)

    def _dequeue(self, batch: Batch) -> None:
        """Raises ValueError if the batch is not waiting."""
        queue = self._queues.get(key := (batch.priority, batch.group), [])
        del queue[queue.index(batch, bisect_left(queue, place(batch), key=place))]
        if not queue:
            del self._queues[key]
        self._count_waiting(batch, -1)

    def _count_waiting(self, batch: Batch, sign: int) -> None:
        self._size += sign * batch.size
        if batch.payload.data is not None:
            self._memory_size += sign * (batch.size + OVERHEAD)
            self._memory_items += sign * batch.count

    def _end_lease(self, batch: Batch) -> None:
        self._leased.remove(batch)
        self._charge(-batch.size)

    def _charge(self, size: int) -> None:
        self._size += size
        self._memory_size += size

    def _trim_dead_letters(self) -> None:
        while self.dead_letters and self._dead_size + self._memory_size > self._max_bytes:
            batch = self.dead_letters.popleft()[0]
            self._dead_size -= batch.size + OVERHEAD
            self.observer.discarded(batch.count)


def _first_since(queue: list[Batch], created: int) -> int:
    return bisect_left(queue, (created, 0), key=place)
