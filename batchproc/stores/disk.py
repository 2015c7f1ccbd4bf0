"""The store that outlives the process.

A fresh batch stays in memory, crash-safe through its hold on the mapped ring, so a healthy pipeline
writes no file. `persist` gives a batch that has had to wait a file of its own, and frees both.
"""

import contextlib
import errno
import math
import os
from collections.abc import Callable, Generator, Sequence
from functools import partial

from batchproc._native import Ring
from batchproc.host import clock, diagnostics
from batchproc.host import files as host
from batchproc.otlp.signals import Signal
from batchproc.stores import files
from batchproc.stores.contract import Batch, DeadLetter, Hold, Observer, StoreError
from batchproc.stores.files import Name
from batchproc.stores.memory import MemoryStore
from batchproc.stores.spool import DAMAGED, DEAD, Entry, Home, Spool, homes_on, in_order

SMALLEST_SEGMENT, LARGEST_SEGMENT = 256 << 10, 1 << 20
RETRY_SECONDS = 1.0
SIBLING_SECONDS = 2.0
SWEEP_SECONDS = 60.0
SPELL_SECONDS = 0.05


class DiskStore(MemoryStore):
    """A batch's receipt is the `Entry` of its file, or None while it has none."""

    def __init__(
        self, spool: Spool, signal: Signal, identity: bytes, about: dict[str, str], max_memory_bytes: int
    ) -> None:
        super().__init__(max_memory_bytes)
        self._spool = spool
        self._signal = signal
        self._identity = identity
        self._about = {"signal": signal.label, **about}
        self._home: Home | None = None
        self._unwritten: dict[Batch, bool] = {}
        """The batches that have no file. True for a part of one that has, whose room it takes over."""
        self._segments: dict[str, Name] = {}
        self._ring: Ring | None = None
        self._maps = self._grew = True
        self._path_synced = self._warned = self._closed = self._at_limit = False
        self._grow_after = self._write_after = self._adopt_after = self._sweep_after = 0.0
        self._adoption: Generator[None, None, None] | None = None
        self._has_siblings = False
        self._touch_after = 0.0
        self.adopting = True
        self.grow = self._grow

    def open(self, observer: Observer, ready: Callable[[], None]) -> None:
        super().open(observer, ready)
        self._ready = ready
        self._spool.claims.append(lambda: self._memory_size)
        self._move_in()

    @property
    def location(self) -> str | None:
        return self._spool.folder if self._home else None

    @property
    def exposed(self) -> bool:
        return self._home is not None and not self._grew

    def _move_in(self) -> None:
        try:
            self._home = self._spool.move_in(self._signal, self._identity)
            self._path_synced = False
        except OSError as error:
            self._fail(error)

    def _is_at_home(self) -> bool:
        if self._home and not os.path.isdir(self._home.path):  # someone has deleted the spool
            self._home.close()
            self._home, self._adopt_after = None, 0.0
            if self._ring:
                self._ring.disown_segments()
        return self._home is not None

    def _fail(self, error: OSError) -> None:
        self._write_after = self._grow_after = clock.monotonic() + RETRY_SECONDS
        if not self._warned:
            self._warned = True
            diagnostics.warn(
                f"cannot use the spool in {diagnostics.printable(self._spool.folder)} "
                f"({diagnostics.printable(str(error))}); {self._signal.noun} stay in memory meanwhile"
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
        usual = min(
            SMALLEST_SEGMENT << min(len(self._segments), 2), LARGEST_SEGMENT, self._spool.max_bytes // 16
        )
        name = Name.new("ring", files.room_for(max(usual, len(header) + need)), clock.time_ns())
        path = home.file(name)
        try:
            if not self._spool.take_for_ring(name.room):
                return False
            try:
                self._segments[path] = name
                with open(host.create(path), "rb", buffering=0) as file:
                    ring.add_segment(file.fileno(), path, header, name.size)
            except OSError:
                self.retire([path])
                raise
        except OSError as error:
            if error.errno == errno.ENOTSUP:
                self._maps = False
            elif not self._closed:
                self._fail(error)
            return False
        self._path_synced = False
        return True

    def retire(self, segments: Sequence[str]) -> None:
        for path in segments:
            self._remove(path, self._segments.pop(path))

    def _remove(self, path: str, name: Name) -> None:
        host.remove(path)
        self._spool.give_back(name)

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
        contents = self._read(batch.receipt.path)
        found = contents.batches[0] if contents.batches else Batch(b"", 0, 0, 0, 0)
        if found.count < batch.count:
            self.observer.dropped(batch, "damaged", self._set_aside(batch.receipt), batch.count - found.count)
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

    def _read(self, path: str, created: int = 0) -> files.Contents:
        """A file that can never be read counts as damaged."""
        try:
            return files.read(self._signal, path, created)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO, errno.EISDIR):
                raise
            return files.Contents({}, [], True)

    def _set_aside(self, entry: Entry) -> str:
        """Keep a damaged file for inspection, and say where."""
        folder = os.path.join(os.path.dirname(entry.folder), DAMAGED)
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            with open(entry.path, "rb") as file:
                host.write_durably(os.path.join(folder, str(entry.name)), file.read())
        except OSError:
            return f"{entry.path} cannot be read"
        return f"{entry.name} is set aside in {folder}"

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
            self._remove(entry.path, entry.name)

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
            if not self._spool.make_room(
                name.room, home.shelf, self.observer, for_waste=dead, promised=promised
            ):
                self._at_limit |= not dead
                return None
            try:
                if dead:
                    os.makedirs(folder, 0o700, exist_ok=True)
                self._sync_path(home)
                host.write_durably(entry.path, data)
            except OSError:
                self._remove(entry.path, name)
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
        return super().lease_to_shed(in_memory=in_memory) if helps else None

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
            self._remove(entry.path, entry.name)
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
            self._sweep_after = min(self._sweep_after, self._spool.surveyed_until)
        return fits and self._home is not None and clock.monotonic() >= self._write_after

    # Other processes' files

    def maintain(self) -> float:
        now = clock.monotonic()
        if now >= self._touch_after:  # a store into a mapping need not change the time that dates its records
            self._touch_after = now + self._spool.age_precision
            for path in list(self._segments):
                with contextlib.suppress(OSError):
                    os.utime(path)
        if self._adoption is None and now >= self._adopt_after:
            self._adopt_after = now + SIBLING_SECONDS
            if not self._is_at_home() and now >= self._write_after:
                self._move_in()
            self._adoption = self._adopt(self._home) if self._home else None
        if self._adoption is not None:
            for _ in self._adoption:
                if clock.monotonic() > now + SPELL_SECONDS:
                    return 0.0
        self._adoption, self.adopting = None, False
        if self._home and now >= self._sweep_after:
            self._sweep_after = now + SWEEP_SECONDS
            self._spool.sweep(self._home.shelf, self.observer)
        return self._adopt_after - now if self._has_siblings else math.inf

    def _adopt(self, home: Home) -> Generator[None, None, None]:
        """Move dead siblings' files into our home, pausing after each."""
        self._has_siblings = False
        for path in homes_on(home.shelf):
            if path == home.path:
                continue
            try:
                with contextlib.closing(Home(path)):
                    entries = [Entry(name, path, self._signal) for name in files.names_in(path)]
                    for entry, created in in_order(entries):
                        self.adopting = True
                        self._adopt_file(entry, created, home)
                        yield
            except BlockingIOError:
                self._has_siblings = True
            except FileNotFoundError:
                pass  # another adopter came first
            except OSError as error:
                self._fail(error)

    def _adopt_file(self, entry: Entry, created: int, home: Home) -> None:
        name = entry.name
        ours = entry._replace(folder=home.path)
        if name.kind == "batch":
            os.rename(entry.path, ours.path)
            self.observer.recovered(name.records)
            with self._mutex:
                self._enqueue(
                    Batch(None, name.records, name.size, name.lane, name.created, name.offset, receipt=ours)
                )
        else:
            contents = self._read(entry.path, created)
            if contents.damaged:
                diagnostics.warn(f"part of a spool file is damaged and lost; {self._set_aside(entry)}")
            os.rename(entry.path, ours.path)
            self._spool.rings += name.room
            hold = Hold(partial(self._remove, ours.path, name))
            for batch in contents.batches:
                batch.hold = hold.share()
                self.observer.recovered(batch.count)
                self.put(batch)
            hold.drop()
        self._ready()

    def close(self) -> None:
        self._closed = True
        if self._adoption is not None:
            self._adoption.close()
        if unsaved := sum(letter.batch.count for letter in super().dead_letters()):
            self.observer.discarded(unsaved)
        for batch in self._empty():
            if self._home and (batch.receipt or batch.hold):
                self.observer.handed_over(batch)
            else:
                self.observer.dropped(batch, "abandoned")
        self._unwritten.clear()
        if self._home:
            self._home.close()
