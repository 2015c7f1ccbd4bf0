"""The write-ahead log in the spool, beside a disk store."""

import math
import os
from collections.abc import Callable, Generator, Sequence
from functools import partial

from batchproc._native import Ring
from batchproc.host import clock, diagnostics
from batchproc.host.threads import Mutex
from batchproc.stores.contract import Batch, Observer
from batchproc.stores.disk import DiskStore
from batchproc.stores.spool.stranded import warn_of_other_keys
from batchproc.stores.spool.workspace import Workspace
from batchproc.wal.contract import Storage, WriteAheadLog
from batchproc.wal.orphans import SCAN_SECONDS, OrphanScanner
from batchproc.wal.recovery import Recovery
from batchproc.wal.segments import Segments

MERGED_BYTES = 512 << 10
CHECK_SECONDS = 2.0
SLICE_SECONDS = 0.05  # how long recovery keeps the builder from its other work


def spooled(
    workspace: Workspace, memory_bytes: int, former: Sequence[bytes] = (), *, recovers_at_once: bool = True
) -> Storage:
    """A disk store and its log, which also recovers what was left under the *former* identities.

    A forked job should not recover at once: it may exit at any moment, and its parent does the work.
    """
    store = DiskStore(workspace, memory_bytes)
    return Storage(store, _SpoolLog(workspace, store, memory_bytes, former, recovers_at_once))


class _SpoolLog(WriteAheadLog):
    """The builder and the polling thread both recover, so `_mutex` guards recovery and the directory.

    `recovering`, `lacks_segments` and `_recover_at` are single values that any thread may read or set.
    """

    def __init__(
        self, workspace: Workspace, store: DiskStore, memory_bytes: int, former: Sequence[bytes], eager: bool
    ) -> None:
        self._workspace = workspace
        self._quota = quota = workspace.quota
        self._store = store
        self._former = former
        self._merged_bytes = min(MERGED_BYTES, quota.max_bytes // 32, memory_bytes // 16)
        self._segments = Segments(workspace)
        self._log = diagnostics.Throttle()
        self._mutex = Mutex()
        self._scanner = OrphanScanner(())
        self._recovery: Generator[None, None, None] | None = None
        self._recovered = 0
        self._opened_at = clock.monotonic()
        self._check_at = 0.0
        self._recover_at = 0.0 if eager else self._opened_at + SCAN_SECONDS
        self._closed = False
        self.recovering = eager
        self.add_segment = self._add_segment
        self.add_slots = self._add_slots
        workspace.open()

    def open(self, ring: Ring, observer: Observer, ready: Callable[[], None]) -> None:
        self._ring, self._observer, self._ready = ring, observer, ready
        self._join_scanner()

    def close(self) -> None:
        self._closed = True
        with self._mutex:
            self._end_recovery()
            self.trim(0)
            if directory := self._workspace.directory:
                self._scanner.leave(directory.path)

    # Segments

    def _add_segment(self, ring: Ring, need: int) -> bool:
        added = bool(self._add_file(self._segments.add, ring, need))
        self.lacks_segments = not added and self._workspace.directory is not None
        return added

    def _add_slots(self, ring: Ring, need: int) -> bool | None:
        return self._add_file(self._segments.add_slots, ring, need)

    def _add_file(self, add: Callable[[Ring, int], bool | None], ring: Ring, need: int) -> bool | None:
        try:
            return add(ring, need)
        except OSError as error:
            if not self._closed:
                self._workspace.fail(error)
            return None

    def trim(self, spare_bytes: int) -> bool:
        self._segments.delete(paths := self._ring.trim(spare_bytes))
        return bool(paths)

    def trim_heap(self, spare_bytes: int) -> None:
        """Trimming must not run during a sync, so it is left to the builder thread."""

    # Syncing

    def sync_ring(self) -> bool:
        try:
            return self._ring.sync()
        except OSError as error:
            self._log.warn("sync", f"cannot sync the spool: {diagnostics.printable(str(error))}")
            return False

    def sync_store(self, *, ring_synced: bool) -> bool:
        with self._mutex:
            self._check_directory()
        if (directory := self._workspace.directory) is None:
            return False
        try:
            self._workspace.sync_path(directory)
        except OSError as error:
            self._workspace.fail(error)
            return False
        # A worker may split a batch before its file is complete, so we look again for parts of its date.
        newest = max([batch.created for batch in self._store.unwritten()], default=0)
        while unsafe := [
            batch
            for batch in self._store.unwritten()
            if batch.created <= newest and not (batch.on_disk and ring_synced)
        ]:
            # These batches are queued, so a client that was refused for lack of room would send them twice.
            if not all(self._store.write_out(batch, promised=True) for batch in unsafe):
                return False
        return True

    def checkpoint(self, created_before: int) -> bool:
        return self._store.write_out_before(created_before)

    # Damage by other programs

    def _check_directory(self) -> None:
        directory = self._workspace.directory
        if directory and not os.path.isdir(directory.path):  # it was deleted, or the process has changed user
            self._workspace.directory, self._check_at = None, 0.0
            self._segments.abandon(self._ring)
            directory.close()
            self._scanner.leave(directory.path)

    def _check_files(self) -> None:
        """Replace our directory, its lock or the segments if something has deleted or truncated them."""
        workspace = self._workspace
        self._check_directory()
        if workspace.directory is None and workspace.may_retry:
            workspace.open()
            self._join_scanner()
        if (directory := workspace.directory) and directory.restore_lock():
            workspace.warn_once(
                "lock", f"the lock in {directory.path} was deleted or closed, and is taken again"
            )
        if not self._segments.are_intact():
            self._segments.abandon(self._ring)

    # Recovery

    def _join_scanner(self) -> None:
        if directory := self._workspace.directory:
            former = map(partial(self._quota.folder.queue_dir, self._workspace.signal), self._former)
            self._scanner = OrphanScanner.of(self._quota, (*former, directory.queue_dir))
            self._scanner.join(directory.path, self._recover_all)

    def maintain(self) -> float:
        now = clock.monotonic()
        self._segments.touch()
        if now < self._recover_at:
            return self._recover_at - now
        if self._recover_slice():
            return 0.0
        if (directory := self._workspace.directory) is None:
            return math.inf
        if now >= self._quota.sweep_at:
            self._quota.sweep(directory.queue_dir, self._observer)
        if not self._quota.for_daemon and self._scanner.first_look.try_acquire():  # the daemon has its own
            warn_of_other_keys(self._workspace, self._scanner.queue_dirs)
        # A store that opens beside others shares their scans and sweeps, and may have to wait for its first.
        first_due = self._opened_at + CHECK_SECONDS
        return first_due - now if now < first_due and len(self._quota.stores) > 1 else math.inf

    def recover_now(self) -> None:
        self._scanner.scan_soon()
        self._recover_all()

    def recover_soon(self) -> None:
        self.recovering, self._recover_at, self._scanner.scan_at = True, 0.0, 0.0

    def _recover_all(self) -> None:
        while self._recover_slice():
            pass

    def _recover_slice(self) -> bool:
        """Whether there is more to do."""
        with self._mutex:
            now, workspace = clock.monotonic(), self._workspace
            if now >= self._check_at and not self._closed:
                self._check_at = now + CHECK_SECONDS
                self._check_files()
            if self._recovery is None and self._scan_is_due(now) and (directory := workspace.directory):
                recovery = Recovery(self._quota, workspace.signal, directory, self._merged_bytes, self._queue)
                self._recovery = recovery.run(self._scanner.orphans(workspace.fail), workspace.fail)
            for _ in self._recovery or ():
                self.recovering = True
                if clock.monotonic() > now + SLICE_SECONDS:
                    return True
            self._end_recovery()
            self.recovering = again = self._scan_is_due(0.0)  # `recover_soon` came during the scan
            return again

    def _scan_is_due(self, now: float) -> bool:
        return now >= self._scanner.scan_at and self._workspace.directory is not None and not self._closed

    def _queue(self, batch: Batch) -> None:
        self._recovered += batch.count
        self._observer.recovered(batch.count)
        self._store.put_recovered(batch, may_write=not self._closed)
        self._ready()

    def _end_recovery(self) -> None:
        if self._recovery is not None:
            self._recovery.close()
        if self._recovered:
            workspace, endpoint = self._workspace, self._workspace.about.get("endpoint")
            records = diagnostics.counted(self._recovered, workspace.signal.noun)
            line = f"recovered {records} for {endpoint} that another process left in {workspace.folder.path}"
            workspace.warn_once(f"recovered {endpoint}", line)
        self._recovery, self._recovered = None, 0
