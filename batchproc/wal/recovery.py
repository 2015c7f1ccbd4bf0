"""Taking over the files that dead processes left, and turning them into batches."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from batchproc.host import diagnostics
from batchproc.otlp.payloads import Encoded
from batchproc.otlp.sender import Tenant
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, WalRef
from batchproc.stores.spool import formats, open_files
from batchproc.stores.spool.directories import Entry, ProcessDirectory, in_order
from batchproc.stores.spool.quota import Quota

SMALL_BYTES = 32 << 10
MOST_MERGED_FILES = 2000


@dataclass(eq=False, repr=False)
class Recovery:
    """One pass over orphaned directories. Small files are merged, so that they take few requests."""

    _quota: Quota
    _signal: Signal
    _directory: ProcessDirectory
    _most_bytes: int
    _queue: Callable[[Batch], None]
    """Takes each batch: unread with its file as its handle, or read with a `wal_ref`."""

    def __post_init__(self) -> None:
        self._cutoff = self._quota.expiry_cutoff()
        self._sources: list[Entry] = []
        self._parts: dict[tuple[int, Tenant], list[Batch]] = {}
        self._size = 0

    def run(
        self, orphans: Iterable[ProcessDirectory], failed: Callable[[OSError], None]
    ) -> Generator[None, None, None]:
        """Move their files into our directory, yielding after each."""
        try:
            for orphan in orphans:
                try:
                    with contextlib.closing(orphan), contextlib.suppress(FileNotFoundError):
                        names = formats.names_in(orphan.path)
                        if any(name.kind == "open" for name in names):
                            self._quota.note_change(open_files.convert(orphan.path))
                            names = formats.names_in(orphan.path)
                        entries = [Entry(name, orphan.path, self._signal) for name in names]
                        for entry, created in in_order(entries):
                            self._take(entry, created)
                            yield
                except OSError as error:
                    failed(error)
        finally:
            self._merge()

    def _take(self, entry: Entry, created: int) -> None:
        name, ours = entry.name, entry._replace(folder=self._directory.path)
        merges = name.size <= SMALL_BYTES and created >= self._cutoff
        if not merges:
            self._merge()  # or this file's records could overtake older ones
        batches = self._read(entry, created) if merges or name.kind == "ring" else None
        self._quota.move(entry, ours)
        if batches is None:
            unread = Encoded(self._signal, None, name.records, name.size)
            self._queue(Batch(unread, name.priority, created, name.offset, handle=ours))
            return
        self._sources.append(ours)
        for batch in batches:
            self._parts.setdefault((batch.priority, batch.tenant), []).append(batch)
            self._size += batch.size
        if not merges or self._size >= self._most_bytes or len(self._sources) >= MOST_MERGED_FILES:
            self._merge()

    def _read(self, entry: Entry, created: int) -> list[Batch] | None:
        """None for a damaged batch file, whose loss is counted when it is leased."""
        _, batches, damaged = entry.read(created)
        if entry.name.kind == "ring":
            if damaged:
                diagnostics.warn(f"part of a spool file is damaged and lost; {self._quota.set_aside(entry)}")
            return batches
        if [batch.count for batch in batches] != [entry.name.records]:
            return None
        batches[0].offset = entry.name.offset
        return batches

    def _merge(self) -> None:
        """Queue a batch for each priority and tenant, dated by its newest part so that none expires early."""
        sources, groups = self._sources, self._parts
        self._sources, self._parts, self._size = [], {}, 0
        files = WalRef(partial(self._quota.remove, *sources))
        for (priority, tenant), parts in groups.items():
            parts.sort(key=attrgetter("created", "offset"))
            payload, last = Encoded.merged([part.request for part in parts]), parts[-1]
            self._queue(Batch(payload, priority, last.created, last.offset, tenant, wal_ref=files.share()))
        files.drop()
