"""The store that outlives the process.

A fresh batch stays in memory, crash-safe through its hold on the mapped ring, so a healthy pipeline
writes no file. `persist` gives a batch that has had to wait a file of its own, and frees both.
"""

import contextlib
import errno
import math
import os
import sys
from collections.abc import Callable, Generator, Sequence
from functools import partial

from batchproc._native import Ring
from batchproc.host import clock, diagnostics
from batchproc.host import files as host
from batchproc.host.threads import Mutex
from batchproc.otlp.signals import Signal
from batchproc.stores import files
from batchproc.stores.contract import Batch, DeadLetter, Hold, Observer, StoreError
from batchproc.stores.files import Name
from batchproc.stores.memory import MemoryStore
from batchproc.stores.recovery import Recovery, read_entry, set_aside
from batchproc.stores.siblings import SCAN_SECONDS, Siblings
from batchproc.stores.spool import DEAD, Entry, Home, Spool
from batchproc.stores.stranded import find_stranded

# Segments start small, since thousands of short-lived processes may each leave one.
SEGMENT_BYTES = (8 << 10, 64 << 10, 256 << 10, 512 << 10, 1 << 20)
MERGED_BYTES = 512 << 10
RETRY_SECONDS = 1.0
CHECK_SECONDS = 2.0
SPELL_SECONDS = 0.05


class DiskStore(MemoryStore):
    """A batch's receipt is the `Entry` of its file, or None while it has none."""

    def __init__(
        self,
        spool: Spool,
        signal: Signal,
        identity: bytes,
        about: dict[str, str],
        max_memory_bytes: int,
        *,
        former_identities: Sequence[bytes] = (),
        adopts_at_once: bool = True,
    ) -> None:
        """It also adopts what was left under *former_identities*.

        A forked job should not adopt at once: it may exit at any moment, and its parent does the work.
        """
        super().__init__(max_memory_bytes)
        self._spool = spool
        self._signal = signal
        self._identity = identity
        self._former_identities = former_identities
        self._about = {"signal": signal.label, **about}
        self._home: Home | None = None
        self._unwritten: dict[Batch, bool] = {}
        """The batches that have no file. True if made from other files, whose room it takes over."""
        self._segments: dict[str, Entry] = {}
        self._mapped: set[str] = set()
        """The segments that still take records."""
        self._ring: Ring | None = None
        self._maps = self._grew = True
        self._path_synced = self._closed = self._at_limit = False
        self._grow_after = self._write_after = self._check_after = self._touch_after = 0.0
        self._former_shelves: tuple[str, ...] = ()
        self._siblings = Siblings("")
        self._adoption: Generator[None, None, None] | None = None
        self._adoption_mutex = Mutex()  # the builder and the polling thread both adopt
        self._adopt_after = 0.0 if adopts_at_once else clock.monotonic() + SCAN_SECONDS
        self._opened_at = clock.monotonic()
        self._recovered = 0
        self.adopting = adopts_at_once
        self.grow = self._grow

    def open(self, observer: Observer, ready: Callable[[], None]) -> None:
        super().open(observer, ready)
        self._ready = ready
        if not self._spool.claims:
            self._spool.surveyed_until = 0.0
        self._spool.sweep_soon()
        self._spool.claims.append(self._claim)
        self._move_in()

    def _claim(self) -> int:
        return self._memory_size

    @property
    def location(self) -> str | None:
        return self._spool.folder if self._home else None

    @property
    def exposed(self) -> bool:
        return self._home is not None and not self._grew

    def _move_in(self) -> None:
        spool = self._spool
        try:
            home = spool.move_in(self._signal, self._identity)
            self._about["salt"] = spool.salt().hex()
            self._former_shelves = tuple(spool.shelf(self._signal, one) for one in self._former_identities)
        except OSError as error:
            self._fail(error)
            return
        self._siblings = Siblings.of(spool, home.shelf, self._former_shelves)
        self._siblings.join(home, self._adopt_if_due)
        self._home, self._path_synced = home, False

    def _move_out(self, home: Home) -> None:
        home.close()
        self._siblings.leave(home)

    def _is_at_home(self) -> bool:
        home = self._home
        if home and not os.path.isdir(home.path):  # it was deleted, or the process has changed user
            self._home, self._check_after = None, 0.0
            self._move_out(home)
            self._abandon_segments()
        return self._home is not None

    def _check_files(self) -> None:
        """Replace our home, its lock or the ring's files if something has deleted or truncated them."""
        if not self._is_at_home() and clock.monotonic() >= self._write_after:
            self._move_in()
        if (home := self._home) and home.restore_lock():
            self._warn_once("lock", f"the lock in {home.path} was deleted or closed, and is taken again")
        if not all(map(self._is_intact, self._mapped.copy())):
            self._abandon_segments()

    def _is_intact(self, segment: str) -> bool:
        with contextlib.suppress(OSError, KeyError):
            return os.stat(segment).st_size == self._segments[segment].name.size
        return segment not in self._segments  # it has been retired, perhaps before it was listed as mapped

    def _abandon_segments(self) -> None:
        self._mapped = set()
        if self._ring:
            self._ring.disown_segments()
        self._warn_once(
            "files",
            f"files in {self._spool.folder} were deleted, truncated or made unreadable while in use, "
            "and their records may be lost. Keep cleaners out of that folder",
        )

    def _warn_once(self, kind: str, line: str) -> None:
        """Once for all of this process's stores for the signal, however many there are."""
        if (key := (self._signal, kind)) not in self._spool.warned:
            self._spool.warned.add(key)
            diagnostics.warn(diagnostics.printable(line, 1000))

    def _fail(self, error: OSError) -> None:
        self._write_after = self._grow_after = clock.monotonic() + RETRY_SECONDS
        self._warn_once(
            "unusable",
            f"cannot use the spool in {self._spool.folder} ({error}); {self._signal.noun} stay in memory "
            'meanwhile. Fix that, or set BATCHPROC_SPOOL to another folder or to "off"',
        )

    # The ring's segments

    def _grow(self, ring: Ring, need: int) -> bool:
        self._grew = self._add_segment(ring, need)
        return self._grew

    def _add_segment(self, ring: Ring, need: int) -> bool:
        self._ring, home = ring, self._home
        if home is None or not self._maps or clock.monotonic() < self._grow_after:
            return False
        header = files.ring_header(self._about)
        usual = SEGMENT_BYTES[min(len(self._segments), len(SEGMENT_BYTES) - 1)]
        usual = min(usual, self._spool.max_bytes // 16, host.file_size_limit() - files.BLOCK_BYTES + 1)
        name = Name.new("ring", files.room_for(max(usual, len(header) + need)), clock.time_ns())
        path = home.file(name)
        try:
            host.check_file_size(name.size)
            if not self._spool.take_for_ring(name.room):
                return False
            try:
                with host.create(path) as fd:
                    self._segments[path] = Entry(name, home.path, self._signal)
                    ring.add_segment(fd, path, header, name.size)
            except OSError:
                host.remove(path)
                self._segments.pop(path, None)
                self._spool.give_back(name)
                raise
        except OSError as error:
            if error.errno == errno.ENOTSUP:
                self._stop_mapping()
            elif not self._closed:
                self._fail(error)
            return False
        self._mapped.add(path)
        self._path_synced = False
        return True

    def _stop_mapping(self) -> None:
        self._maps = False
        if sys.platform == "linux" and not self._spool.keeps_abandoned:  # the daemon syncs before it answers
            self._warn_once(
                "unmapped",
                f"the filesystem of {self._spool.folder} cannot hold a mapped queue, so a crash can lose the "
                f"last 2 s of {self._signal.noun}. Set BATCHPROC_SPOOL to a folder on ext4, XFS or tmpfs",
            )

    def retire(self, segments: Sequence[str]) -> None:
        for path in segments:
            self._mapped.discard(path)
            if entry := self._segments.pop(path, None):
                self._spool.remove(entry)

    # Batches

    def put(self, batch: Batch) -> None:
        with self._mutex:
            self._add(batch)
            self._unwritten[batch] = False

    def _lease(self, choose: Callable[[], Batch | None]) -> Batch | None:
        while (batch := super()._lease(choose)) is not None and batch.payload is None:
            try:
                if self._load(batch):
                    break
                self.acknowledge(batch)
            except OSError as error:  # out of descriptors, perhaps: the file is still there
                self.release(batch, RETRY_SECONDS)
                raise StoreError(diagnostics.printable(f"cannot read the spool: {error}")) from error
        return batch

    def _load(self, batch: Batch) -> bool:
        """Whether any of the batch could be read."""
        try:
            contents = read_entry(batch.receipt)
        except PermissionError:  # as after setuid: waiting would not help
            entry, batch.receipt = batch.receipt, None
            detail = f"this user may not read {entry.folder}; a process that may will send them"
            self.observer.dropped(batch, "damaged", diagnostics.printable(detail))
            return False
        found = contents.batches[0] if contents.batches else Batch(b"", 0, 0, 0, 0)
        if found.count < batch.count:
            self.observer.dropped(
                batch, "damaged", set_aside(self._spool, batch.receipt), batch.count - found.count
            )
        elif found.count > batch.count:
            self.observer.recovered(found.count - batch.count)
        with self._mutex:
            self._charge(found.size - batch.size)
            batch.payload, batch.count, batch.size, batch.tenant = (
                found.payload,
                found.count,
                found.size,
                found.tenant,
            )
        return found.count > 0

    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        with self._mutex:
            if parts:  # they rest on whatever kept the whole safe, until they have files of their own
                has_room = self._unwritten.pop(batch, True)
                hold = Hold(partial(self._forget, batch)) if batch.receipt or batch.hold else None
                for part in parts:
                    part.hold = hold and (hold if part is parts[0] else hold.share())
                    self._unwritten[part] = has_room
            elif batch.receipt:
                batch.payload = None
            super().release(batch, delay, parts)

    def bury(self, batch: Batch, reason: str) -> None:
        if self._write(batch, batch.payload, reason, promised=True):  # it had room while it was waiting
            self.acknowledge(batch)
        else:
            super().bury(batch, reason)

    def put_dead(self, batch: Batch, reason: str) -> bool:
        return self._write(batch, batch.payload, reason) is not None

    def dead_letters(self) -> list[DeadLetter]:
        letters = super().dead_letters()
        folder = os.path.join(self._home.shelf, DEAD) if self._home else ""
        for name in files.names_in(folder):
            about, batches, _ = files.read(self._signal, os.path.join(folder, str(name)), name.created)
            letters += (DeadLetter(batch, about.get("reason", "")) for batch in batches)
        return letters

    def _forget(self, batch: Batch) -> None:
        with self._mutex:
            self._unwritten.pop(batch, None)
            entry, batch.receipt = batch.receipt, None
        super()._forget(batch)
        if entry:
            self._spool.remove(entry)

    def _write(
        self, batch: Batch, payload: bytes, reason: str | None = None, *, promised: bool = False
    ) -> Entry | None:
        """Write a batch's file, or with a *reason* a dead letter's. None if there is no room or it fails."""
        home = self._home
        if home is None or clock.monotonic() < self._write_after:
            return None
        dead = reason is not None
        folder = os.path.join(home.shelf, DEAD) if dead else home.path
        about = self._about if reason is None else {**self._about, "reason": reason}
        data = files.encode(self._signal, batch, payload, about)
        name = Name.new("batch", len(data), batch.created, batch.offset, batch.lane, batch.count)
        entry = Entry(name, folder, self._signal)
        try:
            self._sync_path(home)  # first, since a survey misses room that is taken but has no file yet
            if not self._spool.make_room(
                name.room, home.shelf, self.observer, for_waste=dead, promised=promised
            ):
                self._at_limit |= not dead
                return None
            try:
                if dead:
                    os.makedirs(folder, 0o700, exist_ok=True)
                host.write_durably(entry.path, data)
            except OSError:
                host.remove(entry.path)
                self._spool.give_back(name)
                raise
        except OSError as error:
            self._fail(error)
            return None
        return entry

    def _sync_path(self, home: Home) -> None:
        if not self._path_synced:
            self._path_synced = True  # first, since a producer may add a segment meanwhile
            try:
                self._spool.sync_path_to(home)
            except OSError:
                self._path_synced = False
                raise

    def persist(self, before: int) -> bool:
        with self._mutex:
            # Shedding cannot make room for a record that is larger than the whole spool.
            most = self._spool.max_batch_bytes - 2 * files.BLOCK_BYTES
            batches = [b for b in reversed(self._unwritten) if b.created < before and b.size <= most]
            batches.sort(key=self._unwritten.__getitem__)  # parts go first, since they free the whole's file
        while batches:
            self._at_limit, batch = False, batches.pop()
            if not self._give_file(batch, promised=self._unwritten.get(batch, False)):
                return not self._at_limit
        return True

    def lease_to_shed(self, *, in_memory: bool) -> Batch | None:
        with self._mutex:  # if the folder is full of other processes' files, our loss would make no room
            helps = in_memory or any(batch.receipt for queue in self._queues.values() for batch in queue)
        if not helps and self._at_limit and not self._spool.keeps_abandoned:
            self._warn_once(
                "full",
                f"other processes have filled the spool in {self._spool.folder}; {self._signal.noun} stay in "
                "memory meanwhile. Raise max_spool_bytes",
            )
        return super().lease_to_shed(in_memory=in_memory) if helps else None

    def expire(self, before: int) -> list[Batch]:
        """Adopted batches may date from before a step of the clock that only the spool has a record of."""
        return super().expire(before - self._spool.unseen_step())

    def _give_file(self, batch: Batch, *, promised: bool = False) -> bool:
        entry = self._write(batch, batch.payload, promised=promised) if batch in self._unwritten else None
        with self._mutex:
            wanted = batch in self._unwritten  # a worker may have settled it meanwhile
            if entry and wanted:
                del self._unwritten[batch]
                batch.receipt, hold, batch.hold = entry, batch.hold, None
                with contextlib.suppress(ValueError):  # it is leased, or on its way out
                    self._dequeue(batch)
                    batch.payload = None
                    self._enqueue(batch)
        if entry and not wanted:
            self._spool.remove(entry)
        elif entry and hold:
            hold.drop()
        return entry is not None or not wanted

    def secure(self, *, ring_synced: bool = True) -> bool:
        if not self._is_at_home():
            return False
        with self._mutex:
            unheld = [batch for batch in self._unwritten if batch.hold is None or not ring_synced]
        try:
            if self._home:
                self._sync_path(self._home)
        except OSError as error:
            self._fail(error)
            return False
        # They are queued and will be sent, so a client that was refused now would send them twice.
        return all(self._give_file(batch, promised=True) for batch in unheld)

    def has_room(self, size: int) -> bool:
        if not (fits := self._spool.has_room(size)):  # someone else may have made room
            self._spool.sweep_soon()
        return fits and self._home is not None and clock.monotonic() >= self._write_after

    # Other processes' files

    def maintain(self) -> float:
        now = clock.monotonic()
        if now >= self._touch_after:  # a store into a mapping need not change the time that dates its records
            self._touch_after = now + self._spool.age_precision
            for path in list(self._segments):
                with contextlib.suppress(OSError):
                    os.utime(path)
        if now < self._adopt_after:
            return self._adopt_after - now
        if self._adopt_for_a_spell():
            return 0.0
        if (home := self._home) is None:
            return math.inf
        if now >= self._spool.sweep_at:
            self._spool.sweep(home.shelf, self.observer)
        self._report_stranded(home)
        # A store that opens beside others shares their scans and sweeps, and may have to wait for its first.
        first_due = self._opened_at + CHECK_SECONDS
        return first_due - now if now < first_due and len(self._spool.claims) > 1 else math.inf

    def _adopt_if_due(self) -> None:
        while self._adopt_for_a_spell():
            pass

    def adopt(self) -> None:
        """Adopt what dead siblings have left. It is for the polling thread."""
        self._siblings.scan_soon()
        self._adopt_if_due()

    def adopt_in_next_round(self) -> None:
        """Make the next `maintain` scan, and a shutdown wait for that. It takes no lock."""
        self.adopting, self._adopt_after, self._siblings.scan_at = True, 0.0, 0.0

    def _adopt_for_a_spell(self) -> bool:
        """Whether there is more to do."""
        with self._adoption_mutex:
            now = clock.monotonic()
            if now >= self._check_after and not self._closed:
                self._check_after = now + CHECK_SECONDS
                self._check_files()
            if self._adoption is None and self._scan_is_due(now) and (home := self._home):
                most_bytes = min(MERGED_BYTES, self._spool.max_bytes // 32, self._max_bytes // 16)
                recovery = Recovery(self._spool, self._signal, home, most_bytes, self._queue_recovered)
                self._adoption = recovery.run(self._siblings.orphans(self._fail), self._fail)
            for _ in self._adoption or ():
                self.adopting = True
                if clock.monotonic() > now + SPELL_SECONDS:
                    return True
            self._end_adoption()
            self.adopting = again = self._scan_is_due(0.0)  # `adopt_in_next_round` came during the scan
            return again

    def _scan_is_due(self, now: float) -> bool:
        return now >= self._siblings.scan_at and self._home is not None and not self._closed

    def _queue_recovered(self, batch: Batch) -> None:
        self._recovered += batch.count
        self.observer.recovered(batch.count)
        with self._mutex:
            self._add(batch)
            if batch.hold:
                self._unwritten[batch] = True
        if self._memory_size > self._max_bytes // 4 and not self._closed:
            self._give_file(batch, promised=True)
        self._ready()

    def _end_adoption(self) -> None:
        if self._adoption is not None:
            self._adoption.close()
        if self._recovered:
            records, endpoint = (
                diagnostics.counted(self._recovered, self._signal.noun),
                self._about.get("endpoint"),
            )
            line = f"recovered {records} for {endpoint} that another process left in {self._spool.folder}"
            self._warn_once(f"recovered {endpoint}", line)
        self._adoption, self._recovered = None, 0

    def _report_stranded(self, home: Home) -> None:
        """Warn of a backlog for our service and URL under another key. The daemon does this for itself."""
        if self._siblings.checked_for_stranded or self._spool.keeps_abandoned:
            return
        self._siblings.checked_for_stranded = True

        def is_ours_but_for_the_key(shelf: str, about: dict[str, str]) -> bool:
            same = all(about.get(name) == self._about.get(name) for name in ("signal", "endpoint", "service"))
            return same and shelf not in (home.shelf, *self._former_shelves)

        for backlog in find_stranded(self._spool, is_ours_but_for_the_key):
            self._warn_once(
                backlog.replay,
                f"{diagnostics.counted(backlog.records, backlog.noun)} in the spool for {backlog.endpoint} "
                "will not be sent by this process, whose headers, client certificate or protocol differ. "
                f"If a key has changed, send them before they expire: add your headers to `{backlog.replay}`",
            )

    def close(self) -> None:
        self._closed = True
        with self._adoption_mutex:
            self._end_adoption()
        with contextlib.suppress(ValueError):
            self._spool.claims.remove(self._claim)
        if unsaved := sum(letter.batch.count for letter in super().dead_letters()):
            self.observer.discarded(unsaved)
        for batch in self._empty():
            if self._home and (batch.receipt or batch.hold):
                self.observer.handed_over(batch)
            else:
                self.observer.dropped(batch, "abandoned")
        self._unwritten.clear()
        if self._home:
            self._move_out(self._home)
        self._spool.let_go()
