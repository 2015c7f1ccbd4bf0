"""Taking over the files that dead processes left, and turning them into batches."""

import contextlib
import errno
import os
from collections.abc import Callable, Generator, Iterable
from operator import attrgetter

from batchproc.host import diagnostics
from batchproc.host import files as host
from batchproc.otlp.sender import Tenant
from batchproc.otlp.signals import Signal
from batchproc.stores import files
from batchproc.stores.contract import Batch, Hold
from batchproc.stores.spool import DAMAGED, Entry, Home, Spool, in_order

SMALL_BYTES = 32 << 10
MOST_MERGED_FILES = 2000


def read_entry(entry: Entry, created: int = 0) -> files.Contents:
    """A file that can never be read counts as damaged."""
    try:
        return files.read(entry.signal, entry.path, created)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EIO, errno.EISDIR):
            raise
        return files.Contents({}, [], True)


def set_aside(spool: Spool, entry: Entry) -> str:
    """Keep a damaged file for inspection, and say where."""
    folder = os.path.join(os.path.dirname(entry.folder), DAMAGED)
    try:
        data = host.read(entry.path)
        os.makedirs(folder, 0o700, exist_ok=True)
        host.write_durably(os.path.join(folder, str(entry.name)), data)
    except OSError:
        return f"{entry.path} cannot be read"
    spool.sweep_soon()  # which counts the copy
    return f"{entry.name} is set aside in {folder}"


class Recovery:
    """One pass over some orphaned homes. Small files are merged, so that they take few requests."""

    def __init__(
        self, spool: Spool, signal: Signal, home: Home, most_bytes: int, queue: Callable[[Batch], None]
    ) -> None:
        """*queue* gets each batch: unread with a receipt, or else read and holding its source files."""
        self._spool = spool
        self._signal = signal
        self._home = home
        self._most_bytes = most_bytes
        self._queue = queue
        self._cutoff = spool.expiry_cutoff()
        self._sources: list[Entry] = []
        self._parts: dict[tuple[int, Tenant], list[Batch]] = {}
        self._size = 0

    def run(self, orphans: Iterable[Home], failed: Callable[[OSError], None]) -> Generator[None, None, None]:
        """Move their files into our home, pausing after each."""
        try:
            for orphan in orphans:
                entries = [Entry(name, orphan.path, self._signal) for name in files.names_in(orphan.path)]
                try:
                    with contextlib.closing(orphan), contextlib.suppress(FileNotFoundError):
                        for entry, created in in_order(entries):
                            self._take(entry, created)
                            yield
                except OSError as error:
                    failed(error)
        finally:
            self._merge()

    def _take(self, entry: Entry, created: int) -> None:
        name, ours = entry.name, entry._replace(folder=self._home.path)
        merges = name.size <= SMALL_BYTES and created >= self._cutoff
        if not merges:
            self._merge()  # or this file's records could overtake older ones
        batches = self._read(entry, created) if merges or name.kind == "ring" else None
        self._spool.move(entry, ours)
        if batches is None:
            self._queue(Batch(None, name.records, name.size, name.lane, created, name.offset, receipt=ours))
            return
        self._sources.append(ours)
        for batch in batches:
            self._parts.setdefault((batch.lane, batch.tenant), []).append(batch)
            self._size += batch.size
        if not merges or self._size >= self._most_bytes or len(self._sources) >= MOST_MERGED_FILES:
            self._merge()

    def _read(self, entry: Entry, created: int) -> list[Batch] | None:
        """None for a damaged batch file, whose loss is counted when it is leased."""
        _, batches, damaged = read_entry(entry, created)
        if entry.name.kind == "ring":
            if damaged:
                diagnostics.warn(f"part of a spool file is damaged and lost; {set_aside(self._spool, entry)}")
            return batches
        if [batch.count for batch in batches] != [entry.name.records]:
            return None
        batches[0].offset = entry.name.offset
        return batches

    def _merge(self) -> None:
        """Queue a batch for each lane and tenant. It has its newest part's time, so none expires early."""
        spool, sources, groups = self._spool, self._sources, self._parts
        self._sources, self._parts, self._size = [], {}, 0
        hold = Hold(lambda: spool.remove(*sources))
        for (lane, tenant), parts in groups.items():
            parts.sort(key=attrgetter("created", "offset"))
            payload, count = b"".join(part.payload for part in parts), sum(part.count for part in parts)
            last = parts[-1]
            self._queue(
                Batch(
                    payload, count, len(payload), lane, last.created, last.offset, tenant, hold=hold.share()
                )
            )
        hold.drop()
