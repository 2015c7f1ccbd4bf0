"""The store that keeps each batch in a file in the spool.

A fresh batch stays in memory, and is crash-safe through its `wal_ref`, so a healthy pipeline writes no file.
The write-ahead log calls `write_out` for a batch that has had to wait, which frees both.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from batchproc.host import diagnostics
from batchproc.host import files as host
from batchproc.otlp.payloads import Encoded
from batchproc.stores.contract import Batch, Observer, Pick, StoreError, Victim, WalRef
from batchproc.stores.memory import MemoryStore
from batchproc.stores.spool import formats
from batchproc.stores.spool.directories import DEAD, Entry
from batchproc.stores.spool.quota import StoreSizes
from batchproc.stores.spool.workspace import RETRY_SECONDS, Workspace


class DiskStore(MemoryStore):
    """A batch's handle is the `Entry` of its file, or None while it has none."""

    def __init__(self, workspace: Workspace, max_memory_bytes: int) -> None:
        super().__init__(max_memory_bytes, workspace.quota.max_age)
        self._workspace = workspace
        self._quota = workspace.quota
        self._unwritten: dict[Batch, bool] = {}
        """The batches that have no file. True for one that was made from other files, and gets their room."""
        self._at_limit = False
        """The last write was refused for the spool's size limit. It is only a hint, so it needs no lock."""

    def open(self, observer: Observer, ready: Callable[[], None]) -> None:
        super().open(observer, ready)
        self._quota.add_store(self._sizes)

    def _sizes(self) -> StoreSizes:
        """An estimate for other stores, which must not wait for our mutex."""
        return self._size, self._memory_size

    @property
    def location(self) -> str | None:
        return self._quota.folder.path if self._workspace.directory else None

    def has_room(self, size: int) -> bool:
        if not (fits := self._quota.has_room(size, self._size, may_borrow=self._workspace.may_borrow())):
            self._quota.sweep_soon()  # someone else may have made room
        return fits and self._workspace.writable is not None

    def capacity(self) -> int:
        return self._quota.capacity(self._size, may_borrow=self._workspace.may_borrow())

    def dead_records(self) -> int:
        directory = self._workspace.directory
        names = formats.names_in(os.path.join(directory.queue_dir, DEAD)) if directory else []
        return super().dead_records() + sum(name.records for name in names)

    def put(self, batch: Batch, dead_reason: str | None = None) -> None:
        if dead_reason is None:
            with self._mutex:
                self._add(batch)
                self._unwritten[batch] = False
        elif not self._write(batch, dead_reason):
            raise StoreError("the spool is full, or cannot be written")

    def lease(self, pick: Pick | Victim) -> Batch | None:
        if isinstance(pick, Victim) and not (pick.in_memory or self._shedding_frees_a_file()):
            return None
        while (batch := super().lease(pick)) is not None and batch.payload.data is None:
            try:
                if self._load(batch):
                    break
                self.acknowledge(batch)
            except OSError as error:  # out of descriptors, perhaps: the file is still there
                self.release(batch, RETRY_SECONDS)
                raise StoreError(diagnostics.printable(f"cannot read the spool: {error}")) from error
        return batch

    def _shedding_frees_a_file(self) -> bool:
        with self._mutex:
            has_file = any(batch.handle for queue in self._queues.values() for batch in queue)
        if not has_file and self._at_limit and not self._quota.for_daemon:
            self._workspace.warn_once(
                "full",
                f"other processes have filled the spool in {self._quota.folder.path}; "
                f"{self._workspace.signal.noun} stay in memory meanwhile. Raise max_spool_bytes",
            )
        return has_file

    def _load(self, batch: Batch) -> bool:
        """Whether any of the batch could be read."""
        try:
            found = batch.handle.read().batches
        except PermissionError:  # as after setuid: waiting would not help
            entry, batch.handle = batch.handle, None
            detail = f"this user may not read {entry.folder}; a process that may will send them"
            self.observer.dropped(batch, "damaged", diagnostics.printable(detail))
            return False
        payload = found[0].payload if found else Encoded.of(self._workspace.signal, b"")
        if (missing := batch.count - payload.records) > 0:
            self.observer.dropped(batch, "damaged", self._quota.set_aside(batch.handle), missing)
        elif missing < 0:
            self.observer.recovered(-missing)
        with self._mutex:
            self._charge(payload.size - batch.size)
            batch.payload, batch.tenant = payload, found[0].tenant if found else ()
        return batch.count > 0

    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        with self._mutex:
            if parts:  # the whole's file or segment keeps them safe, until they have files of their own
                has_room = self._unwritten.pop(batch, True)
                forget = WalRef(partial(self._forget, batch), trusted=batch.on_disk)
                whole = forget if batch.handle or batch.wal_ref else None
                for part in parts:
                    part.wal_ref = whole and (whole if part is parts[0] else whole.share())
                    self._unwritten[part] = has_room
            elif batch.handle:
                batch.payload = batch.request._replace(data=None)
            super().release(batch, delay, parts)

    def dead_letter(self, batch: Batch, reason: str) -> None:
        if self._write(batch, reason, promised=True):  # it had room while it was waiting
            self.acknowledge(batch)
        else:
            super().dead_letter(batch, reason)

    def close(self) -> None:
        directory = self._workspace.directory
        with self._mutex:
            if unsaved := sum(batch.count for batch, _ in self.dead_letters):
                self.observer.discarded(unsaved)
            batches = self._empty()
            self._unwritten.clear()
        for batch in batches:
            if directory and batch.on_disk:
                self.observer.handed_over(batch)
            else:
                self.observer.dropped(batch, "abandoned")
        if directory:
            directory.close()
        self._quota.remove_store(self._sizes)

    def _expiry_cutoff(self) -> int:
        """Recovered batches may date from before a step of the clock that only the spool has a record of."""
        return self._quota.expiry_cutoff()

    def _forget(self, batch: Batch) -> None:
        with self._mutex:
            self._unwritten.pop(batch, None)
            entry, batch.handle = batch.handle, None
        super()._forget(batch)
        if entry:
            self._quota.remove(entry)

    # For the write-ahead log

    def put_recovered(self, batch: Batch, *, may_write: bool) -> None:
        """Queue a batch that has a file here already, or a `wal_ref` to the files that it was read from."""
        with self._mutex:
            self._add(batch)
            if batch.wal_ref:
                self._unwritten[batch] = True
            crowded = self._memory_size > self._max_bytes // 4
        if crowded and may_write:
            self.write_out(batch, promised=True)

    def unwritten(self) -> list[Batch]:
        with self._mutex:
            return list(self._unwritten)

    def write_out_before(self, created: int) -> bool:
        """Give files to the older batches. False if the size limit is in the way, so that shedding helps."""
        # Shedding cannot make room for a record that is larger than the whole spool.
        most = self._quota.max_batch_bytes - 2 * formats.BLOCK_BYTES
        with self._mutex:
            due = [one for one in self._unwritten.items() if one[0].created < created and one[0].size <= most]
        due.sort(key=lambda pair: pair[1], reverse=True)  # parts go first, since they free the whole's file
        due.reverse()  # popping lets go of each batch as it is written
        while due:
            self._at_limit, (batch, promised) = False, due.pop()
            if not self.write_out(batch, promised=promised):
                return not self._at_limit
        return True

    def write_out(self, batch: Batch, *, promised: bool) -> bool:
        """Whether the batch now has a synced file, or needs none. `Quota.make_room` explains *promised*."""
        with self._mutex:
            if batch not in self._unwritten:
                return True
            snapshot = replace(batch)  # a worker may lease it, and another thread write it, meanwhile
        entry, wal_ref = self._write(snapshot, promised=promised), None
        with self._mutex:
            wanted = batch in self._unwritten
            if entry and wanted:
                del self._unwritten[batch]
                batch.handle, wal_ref, batch.wal_ref = entry, batch.wal_ref, None
                with contextlib.suppress(ValueError):  # it is leased
                    self._dequeue(batch)
                    batch.payload = batch.request._replace(data=None)
                    self._enqueue(batch)
        if entry and not wanted:
            self._quota.remove(entry)
        if wal_ref:
            wal_ref.drop()
        return entry is not None or not wanted

    def _write(self, batch: Batch, reason: str | None = None, *, promised: bool = False) -> Entry | None:
        """Write a batch's file, or with a *reason* a dead letter's. None if there is no room or it fails."""
        workspace, dead = self._workspace, reason is not None
        if (directory := workspace.writable) is None:
            return None
        data = formats.encode(batch, workspace.about | ({} if reason is None else {"reason": reason}))
        queue_dir = directory.queue_dir
        folder = os.path.join(queue_dir, DEAD) if dead else directory.path
        entry = Entry(name := formats.batch_name(batch, data), folder, workspace.signal)
        try:
            workspace.sync_path(directory)  # first, since a survey misses room that has no file yet
            if not self._quota.make_room(name.room, queue_dir, self.observer, dead=dead, promised=promised):
                self._at_limit |= not dead
                return None
            try:
                if dead:
                    os.makedirs(folder, 0o700, exist_ok=True)
                    host.sync(queue_dir)
                host.write_durably(entry.path, data)
            except OSError:
                host.remove(entry.path)
                self._quota.give_back(name)
                raise
        except OSError as error:
            workspace.fail(error)
            return None
        return entry
