"""A spool folder's layout: its salt, its queue directories and the files in them."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator

import platformdirs

from batchproc.host import files as host
from batchproc.signals import Signal
from batchproc.stores.spool import formats
from batchproc.stores.spool.directories import Entry, ProcessDirectory, paths_in

SALT_BYTES = 16


def default_folder(name: str = "spool") -> str:
    """Raises OSError if the user has no home folder."""
    with contextlib.suppress(RuntimeError, KeyError):
        if os.path.isabs(state := platformdirs.user_state_dir("batchproc", appauthor=False)):
            return os.path.join(state, name)
    raise OSError("this user has no home folder")


def service_identity(service: str, target: bytes) -> bytes:
    """What keys an application's queue directory, given its target's identity."""
    return json.dumps(service).encode() + target


class SpoolFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.root = os.path.join(path, formats.VERSION_FOLDER)
        self._salt_file = os.path.join(self.root, "salt")
        self._salt = b""

    def new_process_dir(self, signal: Signal, identity: bytes) -> ProcessDirectory:
        """In the queue directory for *identity*, of which only a salted digest reaches the disk."""
        host.require_real_filesystem()
        host.make_private(self.path, formats.VERSION_FOLDER)
        self._make_salt()
        queue_dir = self.queue_dir(signal, identity)
        for _ in range(8):
            # Until it is locked, another process may take the directory for an orphan and remove it.
            with contextlib.suppress(FileNotFoundError, FileExistsError, BlockingIOError):
                os.makedirs(queue_dir, 0o700, exist_ok=True)
                os.mkdir(path := os.path.join(queue_dir, f"{os.getpid()}-{os.urandom(4).hex()}"), 0o700)
                return ProcessDirectory(path, new=True)
        raise OSError(f"cannot claim a folder in {queue_dir}")

    def queue_dir(self, signal: Signal, identity: bytes) -> str:
        return os.path.join(self.root, f"{signal.label}-{self.key(identity)}")

    def key(self, identity: bytes) -> str:
        return hashlib.sha256(self.salt() + identity).hexdigest()[:32]

    def salt(self) -> bytes:
        """If its file is lost, it is the one that we last read or that a data file records. Else empty."""
        with contextlib.suppress(FileNotFoundError):
            if len(salt := host.read(self._salt_file, SALT_BYTES)) == SALT_BYTES:
                self._salt = salt
        for entry in () if self._salt else self.entries():
            with contextlib.suppress(KeyError, ValueError, TypeError):
                return bytes.fromhex(formats.header(entry.path)["salt"])
        return self._salt

    def _make_salt(self) -> None:
        """Processes that race here each append one, and all use the first: no lock or hard link needed."""
        with host.opened(self._salt_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
            if (size := os.fstat(fd).st_size) < SALT_BYTES:
                host.check_file_size(size + SALT_BYTES)
                os.write(fd, (self.salt() or os.urandom(SALT_BYTES))[size:])

    def sync_path_to(self, directory: ProcessDirectory) -> None:
        self._make_salt()
        for path in (self._salt_file, self.path, self.root, directory.queue_dir, directory.path):
            host.sync(path)

    def directories(self) -> Iterator[tuple[str, Signal]]:
        for queue_dir in paths_in(self.root):
            label = os.path.basename(queue_dir).partition("-")[0].upper()
            if label in Signal.__members__:
                yield from ((folder, Signal[label]) for folder in paths_in(queue_dir))

    def entries(self) -> Iterator[Entry]:
        for folder, signal in self.directories():
            yield from (Entry(name, folder, signal) for name in formats.names_in(folder))
