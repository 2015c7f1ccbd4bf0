"""The store that lasts as long as the process."""

import contextlib
import math
import mmap
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from heapq import merge
from itertools import chain
from operator import attrgetter

from batchproc.host import clock
from batchproc.host.threads import Mutex
from batchproc.stores.contract import Batch, DeadLetter, Lane, Pick, Store, Usage

# What a batch costs in memory beyond its payload.
OVERHEAD = 400
SMALLEST_PAGED = 64 << 10

place = attrgetter("created", "offset")


class MemoryStore(Store):
    """Dead letters use only what live data leaves of *max_bytes*."""

    def __init__(self, max_bytes: int, now: Callable[[], float] = clock.monotonic) -> None:
        self._max_bytes = max_bytes
        self._now = now
        self._mutex = Mutex()
        self._queues: dict[tuple[int, Hashable], list[Batch]] = {}
        """The waiting batches by lane and group, oldest first. No list is empty."""
        self._group_went_last = False
        self._leased: set[Batch] = set()
        self._dead: deque[DeadLetter] = deque()
        self._size = self._memory_size = self._memory_items = self._dead_size = 0

    def put(self, batch: Batch) -> None:
        # A long backlog of large blocks fragments the heap, which then grows far past the budget.
        large = batch.size >= SMALLEST_PAGED and not isinstance(batch.payload, list)
        if large and self._memory_size + batch.size > self._max_bytes // 16:
            with contextlib.suppress(OSError):
                pages = mmap.mmap(-1, batch.size, access=mmap.ACCESS_COPY)
                pages.write(batch.payload)
                batch.payload = pages
        self._add(batch)

    def _add(self, batch: Batch) -> None:
        with self._mutex:
            self._enqueue(batch)
            self._trim_dead_letters()

    def lease(self, pick: Pick) -> Batch | None:
        return self._lease(lambda: self._choose(pick))

    def lease_to_shed(self, *, in_memory: bool) -> Batch | None:
        def choose() -> Batch | None:
            waiting = (batch for lane in reversed(Lane) for batch in self._in_lane(lane))
            return next((batch for batch in waiting if not in_memory or batch.payload is not None), None)

        return self._lease(choose)

    def _lease(self, choose: Callable[[], Batch | None]) -> Batch | None:
        with self._mutex:
            if (batch := choose()) is not None:
                self._dequeue(batch)
                self._leased.add(batch)
                self._charge(batch.size)
        if batch is not None and isinstance(batch.payload, mmap.mmap):
            batch.payload = batch.payload[:]
        return batch

    def due_in(self) -> float:
        now, soonest = self._now(), math.inf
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
        due = self._now() + delay
        with self._mutex:
            self._end_lease(batch)
            for part in parts or (batch,):
                part.due = due
                self._enqueue(part)

    def bury(self, batch: Batch, reason: str) -> None:
        self.acknowledge(batch)
        MemoryStore.put_dead(self, batch, reason)

    def put_dead(self, batch: Batch, reason: str) -> bool:
        with self._mutex:
            self._dead.append(DeadLetter(batch, reason))
            self._dead_size += batch.size + OVERHEAD
            self._trim_dead_letters()
        return True

    def dead_letters(self) -> list[DeadLetter]:
        with self._mutex:
            return list(self._dead)

    def expire(self, before: int) -> list[Batch]:
        with self._mutex:
            queues = self._queues.values()
            expired = [batch for queue in queues for batch in queue[: _first_since(queue, before)]]
            for batch in expired:
                self._dequeue(batch)
        for batch in expired:
            self._forget(batch)
        return expired

    def usage(self) -> Usage:
        with self._mutex:
            batches, lowest, oldest = 0, 0, None
            for (lane, _), queue in self._queues.items():
                batches, lowest = batches + len(queue), max(lowest, lane)
                oldest = min(oldest or queue[0].created, queue[0].created)
            return Usage(batches, self._size, self._memory_size, self._memory_items, lowest, oldest)

    def close(self) -> None:
        for batch in self._empty():
            self.observer.dropped(batch, "abandoned")

    def _empty(self) -> list[Batch]:
        with self._mutex:
            batches = [*chain(*self._queues.values()), *self._leased]
            self._queues, self._leased, self._dead = {}, set(), deque()
            self._size = self._memory_size = self._memory_items = self._dead_size = 0
            return batches

    def _forget(self, batch: Batch) -> None:
        """The batch has left the store for good."""
        hold, batch.hold = batch.hold, None
        if hold:
            hold.drop()

    # The caller holds the mutex for the rest.

    def _choose(self, pick: Pick) -> Batch | None:
        now, best, best_rank = self._now(), None, None
        for (lane, group), queue in self._queues.items():
            if group is None:
                fresh = _first_since(queue, pick.since) if pick.since else 0
                order = chain(range(fresh, len(queue)), range(fresh))
                batch = next((queue[index] for index in order if queue[index].due <= now), None)
            else:
                batch = queue[0] if queue[0].due <= now else None
            if batch is not None:
                yields = group is not None and self._group_went_last
                rank = (0 if pick.any_lane else lane, yields, batch.created < pick.since, place(batch), lane)
                if best_rank is None or rank < best_rank:
                    best, best_rank = batch, rank
        self._group_went_last = best is not None and best.group is not None
        return best

    def _in_lane(self, wanted: int) -> Iterator[Batch]:
        """A lane's waiting batches, oldest first."""
        return merge(*(queue for (lane, _), queue in self._queues.items() if lane == wanted), key=place)

    def _enqueue(self, batch: Batch) -> None:
        insort(self._queues.setdefault((batch.lane, batch.group), []), batch, key=place)
        self._count_waiting(batch, 1)

    def _dequeue(self, batch: Batch) -> None:
        """Raises ValueError if the batch is not waiting."""
        queue = self._queues.get(key := (batch.lane, batch.group), [])
        del queue[queue.index(batch, bisect_left(queue, place(batch), key=place))]
        if not queue:
            del self._queues[key]
        self._count_waiting(batch, -1)

    def _count_waiting(self, batch: Batch, sign: int) -> None:
        self._size += sign * batch.size
        if batch.payload is not None:
            self._memory_size += sign * (batch.size + OVERHEAD)
            self._memory_items += sign * batch.count

    def _end_lease(self, batch: Batch) -> None:
        self._leased.remove(batch)
        self._charge(-batch.size)

    def _charge(self, size: int) -> None:
        self._size += size
        self._memory_size += size

    def _trim_dead_letters(self) -> None:
        while self._dead and self._dead_size + self._memory_size > self._max_bytes:
            batch = self._dead.popleft().batch
            self._dead_size -= batch.size + OVERHEAD
            self.observer.discarded(batch.count)


def _first_since(queue: list[Batch], created: int) -> int:
    return bisect_left(queue, (created, 0), key=place)
