"""Process directories, the locks that show whether their owners live, and the files in them."""

import contextlib
import errno
import os
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from batchproc._native import Claim
from batchproc.host import files as host
from batchproc.host import interrupts
from batchproc.signals import Signal
from batchproc.stores.spool import formats
from batchproc.stores.spool.formats import Name

DEAD, DAMAGED, LOCK = "dead", "damaged", "lock"


def paths_in(folder: str) -> list[str]:
    with interrupts.suppress(OSError):
        return [folder + os.sep + name for name in sorted(host.names_in(folder))]
    return []


def is_process_dir(folder: str) -> bool:
    return os.path.basename(folder) not in (DEAD, DAMAGED)


def process_dirs_in(queue_dir: str, but: Container[str] = ()) -> list[str]:
    paths = (path for path in paths_in(queue_dir) if path not in but and is_process_dir(path))
    return [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]


def owner_lives(process_dir: str) -> bool:
    """Whether the directory's creator still has it, though its lock may have been deleted or closed."""
    return host.is_mapped_by(os.path.basename(process_dir).partition("-")[0], os.path.join(process_dir, LOCK))


class ProcessDirectory:
    """One that this process has locked. Raises BlockingIOError if a living process has it already."""

    def __init__(self, path: str, *, new: bool = False) -> None:
        self.path = path
        self.queue_dir = os.path.dirname(path)
        self._lock = os.path.join(path, LOCK)
        self._claim = Claim(self._lock, create=True, lasting=new)
        if not new and owner_lives(path):
            self._claim.release()
            raise BlockingIOError(errno.EWOULDBLOCK, "its process is alive", path)
        self._inode = os.stat(self._lock).st_ino

    def restore_lock(self) -> bool:
        """Take the lock again if it was deleted or its descriptor closed. True if it had been."""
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
        """Unlock, and remove the directory if no data is left in it."""
        with contextlib.suppress(OSError):
            names = host.names_in(self.path)
            drafts = [name for name in names if name.endswith(".batch.tmp")]
            for draft in drafts:
                host.remove(os.path.join(self.path, draft))
            if {*names} <= {LOCK, *drafts}:
                host.remove_lock(self._lock, self._claim)
                host.remove_if_empty(self.path, self.queue_dir)
        self._claim.release()


def modified(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


def has_live_owner(queue_dir: str) -> bool:
    """Whether a living process uses the queue, and so will recover what dead ones left in it.

    The newest lock is tried first. A successor that found us holding a dead process's lock would take that
    process for alive, and send newer metrics and logs ahead of its backlog.
    """
    for path in sorted(process_dirs_in(queue_dir), key=lambda one: -modified(os.path.join(one, LOCK))):
        try:
            ProcessDirectory(path).close()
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

    def read(self, created: int = 0) -> formats.Contents:
        """A file that can never be read counts as damaged."""
        if (data := formats.read_if_sound(self.path)) is None:
            return formats.Contents({}, [], True)
        return formats.parse(self.signal, data, self.name, created)

    def records(self) -> int:
        if self.name.kind != "ring":
            return self.name.records
        with contextlib.suppress(OSError):
            return sum(batch.count for batch in self.read().batches)
        return 0


def last_written(entry: Entry) -> int:
    """A mapped file is reused, so its name's time says nothing of its records' age."""
    return entry.name.created if entry.name.kind == "batch" else os.stat(entry.path).st_mtime_ns


def in_order(entries: Iterable[Entry]) -> Iterator[tuple[Entry, int]]:
    """One folder's batches and rings, given oldest name first, in their records' order, with their time."""
    rings, latest = [], 0
    for entry in entries:
        if entry.name.kind == "batch":
            yield entry, (latest := entry.name.created)
        elif entry.name.kind == "ring":
            with contextlib.suppress(FileNotFoundError):  # its living owner has finished with it
                rings.append((last_written(entry), entry))
    # Batches are written out oldest first, so what is still in a ring came after them.
    if len(rings) > 1:
        rings.sort(key=lambda ring: (formats.begun(ring[1].path), *ring))
    for written, entry in rings:
        yield entry, (latest := max(written, latest + 1))
