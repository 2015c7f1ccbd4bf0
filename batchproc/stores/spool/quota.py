"""The limits on a whole spool folder's size and age, and what is deleted to keep them."""

import contextlib
import errno
import math
import os
from collections.abc import Callable
from functools import cache

from batchproc._native import Counters
from batchproc.host import clock
from batchproc.host import files as host
from batchproc.stores.contract import UNSERVED, Observer
from batchproc.stores.spool import directories
from batchproc.stores.spool.directories import DAMAGED, DEAD, Entry, ProcessDirectory, is_process_dir
from batchproc.stores.spool.folder import SpoolFolder
from batchproc.stores.spool.formats import Name
from batchproc.stores.spool.usage import SharedUsage

MAX_DISK_RESERVE = 512 << 20
SWEEP_SECONDS = 60.0
EVICTION_SHARE = 32
"""Eviction frees this part of the limit beyond what is wanted, or every write would need a survey."""

StoreSizes = tuple[int, int]  # all that a store holds, and the part that it has yet to write


class Quota:
    """Processes count the bytes in use together, and a survey of the folder corrects that count.

    A process's stores share one. It has no lock, because the application's threads use it: the byte counts
    are atomic, and the other fields are estimates that the next survey replaces.
    """

    def __init__(self, path: str, max_bytes: int, max_age: float, *, for_daemon: bool = False) -> None:
        """The daemon has acknowledged its data, so it evicts no other queue's, and may use all the limit."""
        self.folder = SpoolFolder(path)
        self.max_bytes = max_bytes
        self.max_age = max_age
        self.for_daemon = for_daemon
        self.max_batch_bytes = max_bytes - min(max_bytes // 4, 16 << 20)
        """The rest is for segments, so that new records are crash-safe however long the backlog."""
        self._ceiling = max_bytes if for_daemon else max_bytes - max_bytes // 128
        """Applications stop a little short, since a survey among many writers can leave the count low."""
        self.usage = SharedUsage(os.path.join(self.folder.root, "usage"))
        self.stores: list[Callable[[], StoreSizes]] = []  # this process's open ones
        self._stranded = 0
        """In a daemon, the bytes of backlogs that no living process will send. They count toward no limit."""
        self._segment_bytes = Counters()  # the part of `used` that is this process's segments
        self._reclaimable = 0  # the part of `used` that is dead letters and damaged files
        self._growth = 0
        self._surveyed_until = self.sweep_at = 0.0
        self._has_abandoned = False

    @property
    def used(self) -> int:
        return max(self.usage.used - self._stranded, 0)

    def add_store(self, sizes: Callable[[], StoreSizes]) -> None:
        if not self.stores:
            self._surveyed_until = 0.0
        self.sweep_soon()
        self.stores.append(sizes)

    def remove_store(self, sizes: Callable[[], StoreSizes]) -> None:
        with contextlib.suppress(ValueError):
            self.stores.remove(sizes)
        if not self.stores:
            self.usage.detach()
            self._surveyed_until = self.sweep_at = 0.0

    def expiry_cutoff(self) -> int:
        return self.usage.expiry_cutoff(self.max_age)

    def sweep_soon(self) -> None:
        self.sweep_at = min(self.sweep_at, self._surveyed_until)

    def _count_segment(self, name: Name, sign: int) -> None:
        self._segment_bytes.add(0, sign * name.room if name.kind != "batch" else 0)

    def _survey(self) -> list[Entry]:
        """Every file, oldest first. It corrects the count of bytes in use, which includes drafts."""
        correct, entries, found = self.usage.begin_survey(), [], 0
        for folder, signal in self.folder.directories():
            for text in map(os.path.basename, directories.paths_in(folder)):
                if name := Name.parse(text.removesuffix(".tmp")):
                    found += name.room
                    entries += [] if text.endswith(".tmp") else [Entry(name, folder, signal)]
        correct(found)
        return sorted(entries)

    @property
    def _batch_limit(self) -> int:
        return min(self.max_batch_bytes + self._segment_bytes.add(0, 0), self._ceiling)

    def _is_full(self, size: int) -> bool:
        """Whether there is no room for a batch's file of this size."""
        return self.used + size > self._batch_limit

    def has_room(self, size: int, held: int = 0, *, may_borrow: bool = True) -> bool:
        """Whether a store that has *held* bytes could be given files for so many more, and for all in memory.

        A daemon keeps half its room as equal shares for its stores, and they borrow from the other half.
        Segments may have outgrown their share. Then only the requests in progress, and one
        for each empty store, can pass the limit.
        """
        kept, share = self.used - self._reclaimable, self._share
        if share and (not held or (held < share and kept < self.max_bytes)):
            return True
        return kept < self.max_bytes and may_borrow and size <= self._unreserved(held)

    def capacity(self, held: int, *, may_borrow: bool) -> int:
        """The size that a store with *held* bytes could grow to, on this disk. Raises OSError."""
        room = max(self._share - held, self._unreserved(held) if may_borrow else 0)
        return held + int(max(min(room, self._disk_room() + self._reclaimable), 0))

    @property
    def _share(self) -> int:
        return self.max_batch_bytes // (2 * max(len(self.stores), 1)) if self.for_daemon else 0

    def _unreserved(self, held: int) -> int:
        """The room that is neither used, nor needed for what is in memory, nor another store's share."""
        share, sizes = self._share, [sizes() for sizes in self.stores]
        reserved = sum([max(share - total, 0) + unwritten for total, unwritten in sizes])
        batch_files = self.used - self._reclaimable - self._segment_bytes.add(0, 0)
        return self.max_batch_bytes - batch_files - reserved + max(share - held, 0)

    def take_for_segment(self, size: int) -> bool:
        """Segments leave room for a batch's file, or they could never be emptied."""
        if not self._take(size, self._ceiling - min(self.max_bytes // 8, 4 << 20)):
            self.sweep_soon()
            return False
        self._segment_bytes.add(0, size)
        return True

    def _take(self, size: int, limit: float) -> bool:
        """Raises OSError if the disk is too full."""
        if self.used + size <= limit and self._disk_lacks(size):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        taken = self.usage.take(size, limit + self._stranded)
        self._growth += size if taken else 0
        return taken

    def _disk_lacks(self, size: int) -> bool:
        return size > self._disk_room()

    def _disk_room(self) -> float:
        free, total = host.free_and_total(self.folder.root)
        return free - min(total // 20, MAX_DISK_RESERVE) if total else math.inf

    def give_back(self, name: Name) -> None:
        """Return the room that was taken for a file that could not be made."""
        self.usage.give_back(name.room)
        self._count_segment(name, -1)

    def move(self, entry: Entry, to: Entry) -> None:
        """Make a dead process's file this process's own."""
        self.usage.note_move(entry.name.room)
        os.rename(entry.path, to.path)
        self._count_segment(entry.name, 1)

    def note_change(self, room: int) -> None:
        """A dead process's files have been rewritten, and take this much more room, or less."""
        self.usage.take(room, math.inf) if room > 0 else self.usage.give_back(-room)

    def set_aside(self, entry: Entry) -> str:
        """Keep a copy of a damaged file for inspection, and say where."""
        folder = os.path.join(os.path.dirname(entry.folder), DAMAGED)
        try:
            data = host.read(entry.path)
            os.makedirs(folder, 0o700, exist_ok=True)
            host.write_durably(os.path.join(folder, str(entry.name)), data)
        except OSError:
            return f"{entry.path} cannot be read"
        self.sweep_soon()  # which counts the copy
        return f"{entry.name} is set aside in {folder}"

    def remove(self, *entries: Entry) -> None:
        """Remove files of this process's own."""
        for entry in entries:
            self._remove(entry)
            self._count_segment(entry.name, -1)

    def make_room(self, size: int, queue_dir: str, observer: Observer, *, dead: bool, promised: bool) -> bool:
        """Take room for the file of a batch or *dead* letter, clearing away what matters less if need be.

        *promised* room comes from the segments' share. Data that the daemon acknowledged always gets it.
        """
        stale = clock.monotonic() >= self._surveyed_until
        if not self.usage.shared:
            stale |= self._growth + size > self.max_bytes // 32
        elif self._surveyed_until:
            stale &= self._is_full(size)
        in_the_way = self._reclaimable and (self._is_full(size) or self._disk_lacks(size))
        if stale or in_the_way or (self._has_abandoned and self._is_full(size)):
            self.sweep(queue_dir, observer, size, dead=dead)
        most = math.inf if self.for_daemon else self._ceiling
        if not self._take(size, most if promised else self._batch_limit):
            return False
        self._reclaimable += size if dead else 0
        return True

    def sweep(self, queue_dir: str, observer: Observer, wanted: int = 0, *, dead: bool = False) -> None:
        """Survey the folder, and delete what is too old or in the way of *wanted* more bytes.

        Dead letters and damaged files go first, then what dead processes left outside our *queue_dir*.
        """
        started = clock.monotonic()
        self._surveyed_until = self.sweep_at = started + SWEEP_SECONDS  # or other pipelines would survey too
        entries = self._survey()
        self._growth = 0
        self._surveyed_until = started + max(1.0, 50 * (clock.monotonic() - started))
        self._stranded = _stranded_bytes(entries) if self.for_daemon else 0
        self._reclaim([entry for entry in entries if not is_process_dir(entry.folder)], wanted, observer)
        abandoned: dict[str, list[Entry]] = {}
        for entry in entries:
            if is_process_dir(entry.folder) and os.path.dirname(entry.folder) != queue_dir:
                abandoned.setdefault(entry.folder, []).append(entry)
        evicts = not (dead or self.for_daemon) and self._lacks(wanted)
        self._clear_abandoned(abandoned, wanted, observer, evicts=evicts)
        self._has_abandoned = bool(abandoned) and not self.for_daemon and not (evicts and self._lacks(wanted))

    def _lacks(self, wanted: int, spare: int = 0) -> bool:
        return self._is_full(wanted + spare) if wanted else self.used + spare > self.max_bytes

    def _reclaim(self, entries: list[Entry], wanted: int, observer: Observer) -> None:
        self._reclaimable = sum(entry.name.room for entry in entries)
        too_old, spare = self.expiry_cutoff(), 0
        for entry in entries:
            if in_the_way := self._lacks(wanted, spare) or (wanted > 0 and self._disk_lacks(wanted + spare)):
                spare = self.max_bytes // EVICTION_SHARE
            if (entry.name.created < too_old or in_the_way) and self._remove(entry):
                self._reclaimable -= entry.name.room
                observer.discarded(entry.name.records if os.path.basename(entry.folder) == DEAD else 0)
                host.remove_if_empty(entry.folder, os.path.dirname(entry.folder))

    def _clear_abandoned(
        self, by_directory: dict[str, list[Entry]], wanted: int, observer: Observer, *, evicts: bool
    ) -> None:
        """A living process's files stay, and so do those that one is going to recover, until they expire."""
        too_old, spare = self.expiry_cutoff(), self.max_bytes // EVICTION_SHARE
        is_served = cache(directories.has_live_owner)
        for path, entries in by_directory.items():
            in_the_way = evicts and self._lacks(wanted, spare) and not is_served(os.path.dirname(path))
            if entries[0].name.created >= too_old and not in_the_way:
                continue
            with contextlib.suppress(OSError), contextlib.closing(ProcessDirectory(path)):
                for entry in entries:
                    expired = directories.last_written(entry) < too_old
                    if expired or (in_the_way and self._lacks(wanted, spare)):
                        count = entry.records()
                        if self._remove(entry):
                            self._stranded = max(self._stranded - entry.name.room, 0)
                            observer.cleared(count, "expired" if expired else "spool_full", UNSERVED)

    def _remove(self, entry: Entry) -> bool:
        removed = host.remove(entry.path)  # if someone else has, a survey counts that
        self.usage.give_back(entry.name.room if removed else 0)
        return removed


def _stranded_bytes(entries: list[Entry]) -> int:
    is_served = cache(directories.has_live_owner)
    waiting = (entry for entry in entries if is_process_dir(entry.folder))
    return sum(entry.name.room for entry in waiting if not is_served(os.path.dirname(entry.folder)))
