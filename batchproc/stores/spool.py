"""The spool folder, which many processes and destinations share: who owns what, and the limits over it all.

<folder>/v1/<signal>-<key>/        a shelf: one destination
                          <owner>/ a home: one process's files, and the lock that it holds while it lives
                          dead/    dead letters
                          damaged/ damaged files, set aside
"""

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import platformdirs

from batchproc._native import Claim
from batchproc.host import clock, fake_files
from batchproc.host import files as host
from batchproc.otlp.signals import Signal
from batchproc.stores import files
from batchproc.stores.contract import Observer
from batchproc.stores.files import Name

DEAD, DAMAGED, LOCK = "dead", "damaged", "lock"
MAX_DISK_RESERVE = 512 << 20
SALT_BYTES = 16


def default_folder(name: str = "spool") -> str:
    return os.path.join(platformdirs.user_state_dir("batchproc", appauthor=False), name)


def service_identity(service: str, target: bytes) -> bytes:
    """What keys an application's shelf, given its target's identity."""
    return json.dumps(service).encode() + target


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
    except OSError:
        return []


def is_home(folder: str) -> bool:
    return os.path.basename(folder) not in (DEAD, DAMAGED)


def homes_on(shelf: str) -> list[str]:
    return [folder for folder in _subfolders(shelf) if is_home(folder)]


class Home:
    """A home that this process holds. Raises BlockingIOError if a living process holds it already."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.shelf = os.path.dirname(path)
        self._claim = Claim(os.path.join(path, LOCK), create=True)

    def file(self, name: Name) -> str:
        return os.path.join(self.path, str(name))

    def close(self) -> None:
        """Let go, and remove the home if no data is left in it."""
        with contextlib.suppress(OSError):
            for draft in (name for name in os.listdir(self.path) if name.endswith(".batch.tmp")):
                host.remove(os.path.join(self.path, draft))
            if os.listdir(self.path) == [LOCK]:
                host.remove(os.path.join(self.path, LOCK))
                host.remove_if_empty(self.path, self.shelf)
        self._claim.release()


def has_heir(shelf: str) -> bool:
    """Whether a living process has a home there, and so is to adopt what the dead have left."""
    for path in homes_on(shelf):
        try:
            Home(path).close()
        except BlockingIOError:
            return True
        except OSError:
            pass
    return False


class Entry(NamedTuple):
    """One file in the spool."""

    name: Name
    folder: str
    signal: Signal

    @property
    def path(self) -> str:
        return os.path.join(self.folder, str(self.name))

    def records(self) -> int:
        if self.name.kind == "batch":
            return self.name.records
        with contextlib.suppress(OSError):
            return sum(batch.count for batch in files.read(self.signal, self.path).batches)
        return 0


class Spool:
    """The size in use is the last survey's, plus this object's own changes since.

    It takes no lock, because producers use it; the next survey mends what a race gets wrong.
    """

    def __init__(self, folder: str, max_bytes: int, max_age: float, *, keeps_abandoned: bool = False) -> None:
        self.folder = folder
        self.root = os.path.join(folder, f"v{files.VERSION}")
        self.max_bytes = max_bytes
        self.age_precision = min(60.0, max_age / 8)
        self.max_batch_bytes = max_bytes - min(max_bytes // 4, 16 << 20)
        """The rest is for rings, so that new records are crash-safe however long the backlog."""
        self.used = 0
        self.rings = 0
        """The part of `used` that is this process's rings."""
        self.waste = 0
        """The part of `used` that is dead letters and damaged files."""
        self.claims: list[Callable[[], int]] = []
        """Each tells how many bytes one of this process's stores may yet have to write."""
        self._max_age = max_age
        self._keeps_abandoned = keeps_abandoned
        self._growth = 0
        self.surveyed_until = 0.0
        self._has_abandoned = False

    def move_in(self, signal: Signal, identity: bytes) -> Home:
        """Make a new home on the shelf for *identity*, of which only a salted digest reaches the disk."""
        fake_files.require_real()
        host.make_private(self.folder, os.path.basename(self.root))
        self._make_salt()
        shelf = os.path.join(self.root, f"{signal.label}-{self.key(identity)}")
        for _ in range(8):
            # Until it is claimed, another process may take the home for abandoned and remove it.
            with contextlib.suppress(FileNotFoundError, FileExistsError, BlockingIOError):
                os.makedirs(shelf, 0o700, exist_ok=True)
                os.mkdir(path := os.path.join(shelf, f"{os.getpid()}-{os.urandom(4).hex()}"), 0o700)
                return Home(path)
        raise OSError(f"cannot claim a folder in {shelf}")

    def key(self, identity: bytes) -> str:
        with open(os.path.join(self.root, "salt"), "rb") as salt:
            return hashlib.sha256(salt.read(SALT_BYTES) + identity).hexdigest()[:32]

    def _make_salt(self) -> None:
        """Processes that race here each append one, and all use the first: no lock or hard link needed."""
        with open(os.path.join(self.root, "salt"), "ab", opener=partial(os.open, mode=0o600)) as salt:
            if salt.tell() < SALT_BYTES:
                salt.write(os.urandom(SALT_BYTES))

    def sync_path_to(self, home: Home) -> None:
        for path in (os.path.join(self.root, "salt"), self.folder, self.root, home.shelf, home.path):
            host.sync(path)

    def entries(self) -> Iterator[Entry]:
        for shelf in _subfolders(self.root):
            label = os.path.basename(shelf).partition("-")[0].upper()
            if label in Signal.__members__:
                for folder in _subfolders(shelf):
                    yield from (Entry(name, folder, Signal[label]) for name in files.names_in(folder))

    def is_full(self, size: int) -> bool:
        """Whether there is no room for a batch's file of this size."""
        return self.used + size > min(self.max_batch_bytes + self.rings, self.max_bytes)

    def has_room(self, size: int) -> bool:
        """Whether that many more bytes, and all that our stores hold in memory, could be given files.

        Rings may have outgrown their share. Then only the requests in progress can pass the limit.
        """
        kept, claimed = self.used - self.waste, sum([claim() for claim in self.claims])
        return kept < self.max_bytes and kept - self.rings + claimed + size <= self.max_batch_bytes

    def take_for_ring(self, size: int) -> bool:
        """Rings leave room for a batch's file, or they could never be emptied."""
        if self.used + size > self.max_bytes - min(self.max_bytes // 8, 4 << 20):
            return False
        self._take(size)
        self.rings += size
        return True

    def _take(self, size: int) -> None:
        """Raises OSError if the disk is too full."""
        if self._disk_lacks(size):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        self.used += size
        self._growth += size

    def _disk_lacks(self, size: int) -> bool:
        free, total = host.free_and_total(self.root)
        return bool(total) and free - size < min(total // 20, MAX_DISK_RESERVE)

    def give_back(self, name: Name) -> None:
        self.used -= name.room
        self.rings -= name.room if name.kind == "ring" else 0

    def make_room(
        self, size: int, shelf: str, observer: Observer, *, for_waste: bool = False, promised: bool = False
    ) -> bool:
        """Take room for a batch's file, clearing away what matters less if need be.

        Room that `has_room` has *promised* is given in any case, from the rings' share.
        """
        stale = clock.monotonic() >= self.surveyed_until or self._growth + size > self.max_bytes // 32
        in_the_way = self.waste and (self.is_full(size) or self._disk_lacks(size))
        if stale or in_the_way or (self._has_abandoned and self.is_full(size)):
            self.sweep(shelf, observer, size, for_waste=for_waste)
        if self.is_full(size) and not promised:
            return False
        self._take(size)
        self.waste += size if for_waste else 0
        return True

    def sweep(self, shelf: str, observer: Observer, wanted: int = 0, *, for_waste: bool = False) -> None:
        """Survey the folder, and remove what is too old or in the way of *wanted* more bytes.

        Waste goes first, then what dead processes left for other destinations. Living processes' files, and
        those that they or we are to adopt, are left to their owners. *shelf* is ours.
        """
        started = clock.monotonic()
        entries = sorted(self.entries())
        waste = [entry for entry in entries if not is_home(entry.folder)]
        self.used, self.waste = (sum(entry.name.room for entry in some) for some in (entries, waste))
        self._growth = 0
        self.surveyed_until = started + max(1.0, 50 * (clock.monotonic() - started))
        too_old = clock.time_ns() - self._max_age * 1e9

        def is_full() -> bool:
            return self.is_full(wanted) if wanted else self.used > self.max_bytes

        for entry in waste:
            in_the_way = is_full() or (wanted > 0 and self._disk_lacks(wanted))
            if (entry.name.created < too_old or in_the_way) and self._remove(entry):
                self.waste -= entry.name.room
                observer.discarded(entry.name.records if os.path.basename(entry.folder) == DEAD else 0)
                host.remove_if_empty(entry.folder, os.path.dirname(entry.folder))
        abandoned: dict[str, list[Entry]] = {}
        for entry in entries:
            if is_home(entry.folder) and os.path.dirname(entry.folder) != shelf:
                abandoned.setdefault(entry.folder, []).append(entry)
        evicts = not (for_waste or self._keeps_abandoned)
        tried = evicts and is_full()
        for folder, its_entries in abandoned.items():
            in_the_way = evicts and is_full() and not has_heir(os.path.dirname(folder))
            if its_entries[0].name.created >= too_old and not in_the_way:
                continue
            with contextlib.suppress(OSError), contextlib.closing(Home(folder)):
                for entry in its_entries:
                    expired = _last_written(entry) < too_old
                    if expired or (in_the_way and is_full()):
                        count = entry.records()
                        if self._remove(entry):
                            observer.cleared(count, "expired" if expired else "spool_full")
        self._has_abandoned = bool(abandoned) and not self._keeps_abandoned and not (tried and is_full())

    def _remove(self, entry: Entry) -> bool:
        removed = host.remove(entry.path)
        self.used -= entry.name.room if removed else 0
        return removed


def _last_written(entry: Entry) -> int:
    """A ring's file is reused, so its name's time says nothing of its records' age."""
    return os.stat(entry.path).st_mtime_ns if entry.name.kind == "ring" else entry.name.created


def in_order(entries: Iterable[Entry]) -> Iterator[tuple[Entry, int]]:
    """One folder's files, given oldest name first, in their records' order and with their records' time."""
    rings, latest = [], 0
    for entry in entries:
        if entry.name.kind == "batch":
            yield entry, (latest := entry.name.created)
            continue
        with contextlib.suppress(FileNotFoundError):  # its living owner has finished with it
            rings.append((files.begun(entry.path), _last_written(entry), entry))
    # Batches are written out oldest first, so what is still in a ring came after them.
    for _, written, entry in sorted(rings):
        yield entry, (latest := max(written, latest + 1))
