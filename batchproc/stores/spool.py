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
import math
import os
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import platformdirs

from batchproc._native import Claim
from batchproc.host import clock, fake_files
from batchproc.host import files as host
from batchproc.otlp.signals import Signal
from batchproc.stores import files
from batchproc.stores.contract import Observer
from batchproc.stores.files import Name
from batchproc.stores.usage import SharedUsage

if TYPE_CHECKING:
    from batchproc.stores.siblings import Siblings

DEAD, DAMAGED, LOCK = "dead", "damaged", "lock"
MAX_DISK_RESERVE = 512 << 20
SALT_BYTES = 16
SWEEP_SECONDS = 60.0


def default_folder(name: str = "spool") -> str:
    """Raises OSError if the user has no home folder."""
    with contextlib.suppress(RuntimeError, KeyError):
        if os.path.isabs(state := platformdirs.user_state_dir("batchproc", appauthor=False)):
            return os.path.join(state, name)
    raise OSError("this user has no home folder")


def service_identity(service: str, target: bytes) -> bytes:
    """What keys an application's shelf, given its target's identity."""
    return json.dumps(service).encode() + target


def _paths_in(folder: str) -> list[str]:
    try:
        return [folder + os.sep + name for name in sorted(host.names_in(folder))]
    except OSError:
        return []


def is_home(folder: str) -> bool:
    return os.path.basename(folder) not in (DEAD, DAMAGED)


def homes_on(shelf: str, but: Container[str] = ()) -> list[str]:
    paths = (path for path in _paths_in(shelf) if path not in but and is_home(path))
    return [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]


def owner_lives(home: str) -> bool:
    """Whether the process that made a home still has it, though its lock may have been deleted or closed."""
    return host.is_mapped_by(os.path.basename(home).partition("-")[0], os.path.join(home, LOCK))


class Home:
    """A home that this process holds. Raises BlockingIOError if a living process holds it already."""

    def __init__(self, path: str, *, new: bool = False) -> None:
        self.path = path
        self.shelf = os.path.dirname(path)
        self._lock = os.path.join(path, LOCK)
        self._claim = Claim(self._lock, create=True, lasting=new)
        if not new and owner_lives(path):
            self._claim.release()
            raise BlockingIOError(errno.EWOULDBLOCK, "its process is alive", path)
        self._inode = os.stat(self._lock).st_ino

    def restore_lock(self) -> bool:
        """Lock our own home again if the lock was deleted or its descriptor closed. True if it had been."""
        with contextlib.suppress(OSError):
            if self._claim.held and os.stat(self._lock).st_ino == self._inode:
                return False
        with contextlib.suppress(OSError):  # a sibling is probing it, perhaps: the next call tries again
            self._claim = Claim(self._lock, create=True, lasting=True)
            self._inode = os.stat(self._lock).st_ino
        return True

    def file(self, name: Name) -> str:
        return os.path.join(self.path, str(name))

    def close(self) -> None:
        """Let go, and remove the home if no data is left in it."""
        with contextlib.suppress(OSError):
            names = host.names_in(self.path)
            drafts = [name for name in names if name.endswith(".batch.tmp")]
            for draft in drafts:
                host.remove(os.path.join(self.path, draft))
            if {*names} <= {LOCK, *drafts}:
                host.remove(self._lock)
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
    """One process's view of the folder. It takes no lock, because producers use it.

    Processes count the bytes in use together, and a survey corrects the count for what others deleted.
    """

    def __init__(self, folder: str, max_bytes: int, max_age: float, *, keeps_abandoned: bool = False) -> None:
        self.folder = folder
        self.root = os.path.join(folder, files.VERSION_FOLDER)
        self.max_bytes = max_bytes
        self._ceiling = max_bytes if keeps_abandoned else max_bytes - max_bytes // 128
        """Applications stop a little short, since a survey among many writers can leave the count low."""
        self.age_precision = min(60.0, max_age / 8)
        self.max_batch_bytes = max_bytes - min(max_bytes // 4, 16 << 20)
        """The rest is for rings, so that new records are crash-safe however long the backlog."""
        self.usage = SharedUsage(os.path.join(self.root, "usage"))
        self._salt = b""
        self.rings = 0
        """The part of `used` that is this process's rings."""
        self.waste = 0
        """The part of `used` that is dead letters and damaged files."""
        self.claims: list[Callable[[], int]] = []
        """Each tells how many bytes one of this process's stores may yet have to write."""
        self.siblings: dict[str, Siblings] = {}
        """By shelf."""
        self.warned: set[tuple[Signal, str]] = set()
        """The kinds of warning that have been logged."""
        self.keeps_abandoned = keeps_abandoned
        self._max_age = max_age
        self._growth = 0
        self.surveyed_until = self.sweep_at = 0.0
        self._has_abandoned = False

    @property
    def used(self) -> int:
        return self.usage.used

    def expiry_cutoff(self) -> int:
        return self.usage.expiry_cutoff(self._max_age)

    def unseen_step(self) -> int:
        """Nanoseconds by which the wall clock recently stepped forward before this process started."""
        step = -self.expiry_cutoff() + clock.expiry_cutoff(self._max_age)
        return step if step > clock.SMALLEST_STEP_NS else 0

    def let_go(self) -> None:
        """Unmap the usage file, if no store of this process is open."""
        if not self.claims:
            self.usage.detach()
            self.surveyed_until = self.sweep_at = 0.0

    def sweep_soon(self) -> None:
        self.sweep_at = min(self.sweep_at, self.surveyed_until)

    def move_in(self, signal: Signal, identity: bytes) -> Home:
        """Make a new home on the shelf for *identity*, of which only a salted digest reaches the disk."""
        fake_files.require_real()
        host.make_private(self.folder, files.VERSION_FOLDER)
        self._make_salt()
        self.usage.attach()
        self.expiry_cutoff()  # which records the clock, so that a later process can notice a step
        shelf = self.shelf(signal, identity)
        for _ in range(8):
            # Until it is claimed, another process may take the home for abandoned and remove it.
            with contextlib.suppress(FileNotFoundError, FileExistsError, BlockingIOError):
                os.makedirs(shelf, 0o700, exist_ok=True)
                os.mkdir(path := os.path.join(shelf, f"{os.getpid()}-{os.urandom(4).hex()}"), 0o700)
                return Home(path, new=True)
        raise OSError(f"cannot claim a folder in {shelf}")

    def shelf(self, signal: Signal, identity: bytes) -> str:
        return os.path.join(self.root, f"{signal.label}-{self.key(identity)}")

    def key(self, identity: bytes) -> str:
        return hashlib.sha256(self.salt() + identity).hexdigest()[:32]

    def salt(self) -> bytes:
        """If its file is lost, it is the one that we last read or that a data file records. Else empty."""
        with contextlib.suppress(FileNotFoundError):
            if len(salt := host.read(os.path.join(self.root, "salt"), SALT_BYTES)) == SALT_BYTES:
                self._salt = salt
        for entry in () if self._salt else self.entries():
            with contextlib.suppress(KeyError, ValueError, TypeError):
                return bytes.fromhex(files.header(entry.path)["salt"])
        return self._salt

    def _make_salt(self) -> None:
        """Processes that race here each append one, and all use the first: no lock or hard link needed."""
        with host.opened(os.path.join(self.root, "salt"), os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
            if (size := os.fstat(fd).st_size) < SALT_BYTES:
                host.check_file_size(size + SALT_BYTES)
                os.write(fd, (self.salt() or os.urandom(SALT_BYTES))[size:])

    def sync_path_to(self, home: Home) -> None:
        self._make_salt()
        for path in (os.path.join(self.root, "salt"), self.folder, self.root, home.shelf, home.path):
            host.sync(path)

    def _folders(self) -> Iterator[tuple[str, Signal]]:
        for shelf in _paths_in(self.root):
            label = os.path.basename(shelf).partition("-")[0].upper()
            if label in Signal.__members__:
                yield from ((folder, Signal[label]) for folder in _paths_in(shelf))

    def entries(self) -> Iterator[Entry]:
        for folder, signal in self._folders():
            yield from (Entry(name, folder, signal) for name in files.names_in(folder))

    def _survey(self) -> list[Entry]:
        """Every file, oldest first. It corrects the count of bytes in use, which includes drafts."""
        correct, entries, found = self.usage.begin_survey(), [], 0
        for folder, signal in self._folders():
            for text in map(os.path.basename, _paths_in(folder)):
                if name := Name.parse(text.removesuffix(".tmp")):
                    found += name.room
                    entries += [] if text.endswith(".tmp") else [Entry(name, folder, signal)]
        correct(found)
        return sorted(entries)

    @property
    def _batch_limit(self) -> int:
        return min(self.max_batch_bytes + self.rings, self._ceiling)

    def is_full(self, size: int) -> bool:
        """Whether there is no room for a batch's file of this size."""
        return self.used + size > self._batch_limit

    def has_room(self, size: int) -> bool:
        """Whether that many more bytes, and all that our stores hold in memory, could be given files.

        Rings may have outgrown their share. Then only the requests in progress can pass the limit.
        """
        kept, claimed = self.used - self.waste, sum([claim() for claim in self.claims])
        return kept < self.max_bytes and kept - self.rings + claimed + size <= self.max_batch_bytes

    def take_for_ring(self, size: int) -> bool:
        """Rings leave room for a batch's file, or they could never be emptied."""
        if not self._take(size, self._ceiling - min(self.max_bytes // 8, 4 << 20)):
            self.sweep_soon()
            return False
        self.rings += size
        return True

    def _take(self, size: int, limit: float) -> bool:
        """Raises OSError if the disk is too full."""
        if self.used + size <= limit and self._disk_lacks(size):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        taken = self.usage.take(size, limit)
        self._growth += size if taken else 0
        return taken

    def _disk_lacks(self, size: int) -> bool:
        free, total = host.free_and_total(self.root)
        return bool(total) and free - size < min(total // 20, MAX_DISK_RESERVE)

    def give_back(self, name: Name) -> None:
        """Return the room that was taken for a file that could not be made."""
        self.usage.give_back(name.room)
        self.rings -= name.room if name.kind == "ring" else 0

    def move(self, entry: Entry, to: Entry) -> None:
        """Make a dead process's file this process's own."""
        self.usage.note_move(entry.name.room)
        os.rename(entry.path, to.path)
        self.rings += entry.name.room if entry.name.kind == "ring" else 0

    def remove(self, *entries: Entry) -> None:
        """Remove files of this process's own."""
        for entry in entries:
            self._remove(entry)
            self.rings -= entry.name.room if entry.name.kind == "ring" else 0

    def make_room(
        self, size: int, shelf: str, observer: Observer, *, for_waste: bool = False, promised: bool = False
    ) -> bool:
        """Take room for a batch's file, clearing away what matters less if need be.

        *promised* room comes from the rings' share. The daemon, which has acknowledged the data, gets it in
        any case.
        """
        stale = clock.monotonic() >= self.surveyed_until
        if not self.usage.shared:
            stale |= self._growth + size > self.max_bytes // 32
        elif self.surveyed_until:
            stale &= self.is_full(size)
        in_the_way = self.waste and (self.is_full(size) or self._disk_lacks(size))
        if stale or in_the_way or (self._has_abandoned and self.is_full(size)):
            self.sweep(shelf, observer, size, for_waste=for_waste)
        most = math.inf if self.keeps_abandoned else self._ceiling
        if not self._take(size, most if promised else self._batch_limit):
            return False
        self.waste += size if for_waste else 0
        return True

    def sweep(self, shelf: str, observer: Observer, wanted: int = 0, *, for_waste: bool = False) -> None:
        """Survey the folder, and remove what is too old or in the way of *wanted* more bytes.

        Waste goes first, then what dead processes left for other destinations. Living processes' files, and
        those that they or we are to adopt, are left to their owners. *shelf* is ours.
        """
        started = clock.monotonic()
        entries = self._survey()
        waste = [entry for entry in entries if not is_home(entry.folder)]
        self.waste = sum(entry.name.room for entry in waste)
        self._growth = 0
        self.surveyed_until = started + max(1.0, 50 * (clock.monotonic() - started))
        self.sweep_at = started + SWEEP_SECONDS
        too_old = self.expiry_cutoff()

        def is_full(spare: int = 0) -> bool:
            return self.is_full(wanted + spare) if wanted else self.used + spare > self.max_bytes

        # Eviction frees more than is wanted, or every write to a full spool would need a survey.
        margin, spare = self.max_bytes // 32, 0
        for entry in waste:
            if in_the_way := is_full(spare) or (wanted > 0 and self._disk_lacks(wanted + spare)):
                spare = margin
            if (entry.name.created < too_old or in_the_way) and self._remove(entry):
                self.waste -= entry.name.room
                observer.discarded(entry.name.records if os.path.basename(entry.folder) == DEAD else 0)
                host.remove_if_empty(entry.folder, os.path.dirname(entry.folder))
        abandoned: dict[str, list[Entry]] = {}
        for entry in entries:
            if is_home(entry.folder) and os.path.dirname(entry.folder) != shelf:
                abandoned.setdefault(entry.folder, []).append(entry)
        evicts = not (for_waste or self.keeps_abandoned)
        tried = evicts and is_full()
        spare = margin if tried else 0
        is_served = cache(has_heir)
        for folder, its_entries in abandoned.items():
            in_the_way = evicts and is_full(spare) and not is_served(os.path.dirname(folder))
            if its_entries[0].name.created >= too_old and not in_the_way:
                continue
            with contextlib.suppress(OSError), contextlib.closing(Home(folder)):
                for entry in its_entries:
                    expired = _last_written(entry) < too_old
                    if expired or (in_the_way and is_full(spare)):
                        count = entry.records()
                        if self._remove(entry):
                            observer.cleared(count, "expired" if expired else "spool_full")
        self._has_abandoned = bool(abandoned) and not self.keeps_abandoned and not (tried and is_full())

    def _remove(self, entry: Entry) -> bool:
        removed = host.remove(entry.path)  # if someone else has, a survey counts that
        self.usage.give_back(entry.name.room if removed else 0)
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
            rings.append((_last_written(entry), entry))
    # Batches are written out oldest first, so what is still in a ring came after them.
    if len(rings) > 1:
        rings.sort(key=lambda ring: (files.begun(ring[1].path), *ring))
    for written, entry in rings:
        yield entry, (latest := max(written, latest + 1))
