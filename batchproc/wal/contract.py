"""What the pipeline asks of a write-ahead log, and the answers when it has none."""

import math
from collections.abc import Callable
from typing import NamedTuple

from batchproc._native import Ring
from batchproc.stores.contract import Observer, Store


class WriteAheadLog:
    """Keeps records safe from the moment that they enter the ring until the store has them safe.

    This base class keeps nothing, so the ring is plain memory. Only the builder thread calls its methods,
    unless they say otherwise.
    """

    add_segment: Callable[[Ring, int], bool] | None = None
    """Gives the ring a mapped segment with this much room, if it can. Producers call it."""
    add_slots: Callable[[Ring, int], bool | None] | None = None
    """Likewise, a file for open spans. False if they have had their share, None if none can be made."""
    lacks_segments = False
    """The ring has had to use plain memory, so its records are safe only once the store has written them."""
    recovering = False  # more of a dead process's batches are about to be put in the store

    def open(self, ring: Ring, observer: Observer, ready: Callable[[], None]) -> None:
        """The last two arguments are as for `Store.open`."""
        self._ring = ring

    def sync_ring(self) -> bool:
        """Whether every record in the ring, or with a `wal_ref` to it, is now on the device."""
        return False

    def sync_store(self, *, ring_synced: bool) -> bool:
        """Whether every batch in the store is now as safe as it can be made."""
        return True

    def checkpoint(self, created_before: int) -> bool:
        """Have the store write out its older batches. False if that takes shedding some first."""
        return True

    def trim(self, spare_bytes: int) -> bool:
        """Give up the ring's empty segments beyond *spare_bytes*. True if that deleted a file."""
        return bool(self._ring.trim(spare_bytes))

    def trim_heap(self, spare_bytes: int) -> None:
        """As `trim`, but from any thread, and only if the ring is plain memory."""
        self._ring.trim(spare_bytes)

    def maintain(self) -> float:
        """Recover orphaned files for a short while. Returns the seconds until more is due."""
        return math.inf

    def recover_now(self) -> None:
        """Recover on the calling thread, which may be any of ours."""

    def recover_soon(self) -> None:
        """Make the next `maintain` look for orphans, and a flush wait for that. It takes no lock."""

    def close(self) -> None:
        """Call it before closing the store."""
        self.trim(0)


class Storage(NamedTuple):
    """Where one pipeline keeps its data."""

    store: Store
    wal: WriteAheadLog

    @classmethod
    def without_wal(cls, store: Store) -> "Storage":
        return cls(store, WriteAheadLog())

    def close(self) -> None:
        self.wal.close()
        self.store.close()
