"""The platform's calls for private, durable files."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator

from batchproc import _native

if sys.platform == "win32":
    names_in = os.listdir

    def file_size_limit() -> int:
        return sys.maxsize

else:
    import resource

    def names_in(folder: str, /) -> list[str]:
        """Raises OSError if *folder* is a link."""
        return _native.list_folder(folder).split("/")[:-1]

    def file_size_limit() -> int:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def check_file_size(size: int) -> None:
    """Raise OSError for a size over RLIMIT_FSIZE. The kernel would send SIGXFSZ, which can kill the host."""
    if size > (limit := file_size_limit()):
        raise OSError(errno.EFBIG, f"RLIMIT_FSIZE allows files of only {limit:,} bytes")


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[int]:
    """The application may close our descriptor, and reuse its number. We then must not close it."""
    ours = os.fstat(fd)
    try:
        yield fd
    finally:
        # On Windows a file's identity can change when another process moves or deletes it.
        if sys.platform != "win32" and not os.path.samestat(ours, os.fstat(fd)):
            raise OSError(errno.EBADF, "the application closed our descriptor")
        os.close(fd)


def opened(path: str, flags: int = os.O_RDONLY) -> contextlib.AbstractContextManager[int]:
    """A descriptor. If the file is created, only this user can read it."""
    return _closing(_native.open_file(path, flags))


def create(path: str) -> contextlib.AbstractContextManager[int]:
    return opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)


def read(path: str, most: int = sys.maxsize) -> bytes:
    pieces = []
    with opened(path) as fd:
        size = max(os.fstat(fd).st_size, 1 << 16)
        while most and (piece := os.read(fd, min(size, most))):
            pieces.append(piece)
            most, size = most - len(piece), 1 << 16
    return b"".join(pieces)


def write_durably(path: str, data: bytes) -> None:
    """The file appears whole or not at all, and survives a power cut once this returns."""
    check_file_size(len(data))
    draft = path + ".tmp"
    try:
        with create(draft) as fd:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(fd, rest) :]
            os.fsync(fd)
        os.replace(draft, path)
    except OSError:
        remove(draft)
        raise
    sync(os.path.dirname(path))


def read_proc(name: str) -> bytes:
    """A file under /proc. Raises OSError, as it always does away from Linux."""
    if not _native.USES_LINUX:
        raise FileNotFoundError(errno.ENOENT, "only Linux has /proc", name)
    return read(f"/proc/{name}")


def is_mapped_by(pid: str, path: str) -> bool:
    """Whether that process has the file mapped, even if it has been deleted. False if we may not look."""
    with contextlib.suppress(OSError):
        return read_proc(f"{pid}/maps").find(os.fsencode(os.path.realpath(path))) >= 0
    return False


def sync(path: str) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    if sys.platform != "win32":
        with opened(path) as fd:
            os.fsync(fd)


def remove(path: str) -> bool:
    """Whether it was this call that removed the file."""
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


def remove_lock(path: str, claim: _native.Claim) -> None:
    """Remove a lock's file, and release it. Another process's lock is never removed."""
    if sys.platform == "win32":
        claim.release()  # first, since nobody can remove a file that is claimed
    remove(path)
    claim.release()


def remove_if_empty(*folders: str) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _check_owners(parent: str, path: str) -> str:
    """Returns the nearest of *path* and its ancestors that exists. Raises OSError if it is not for us."""
    existing = parent
    while not os.path.exists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    if sys.platform != "win32" and os.stat(existing).st_uid not in (0, os.geteuid()):
        raise PermissionError(f"{existing} belongs to another user")
    if not os.path.lexists(path):
        return existing
    status = os.lstat(path)
    if sys.platform != "win32" and (not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid()):
        raise PermissionError(f"{path} is a link, or belongs to another user")
    return path


def can_make_private(parent: str, name: str) -> bool:
    """Whether `make_private` should succeed. It creates nothing."""
    with contextlib.suppress(OSError):
        existing = _check_owners(parent, os.path.join(parent, name))
        effective = os.access in os.supports_effective_ids
        return os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK, effective_ids=effective)
    return False


def make_private(parent: str, name: str) -> str:
    """Create a folder that only this user can enter, in a parent that is theirs or the system's."""
    path = os.path.join(parent, name)
    _check_owners(parent, path)
    os.makedirs(parent, 0o700, exist_ok=True)
    os.makedirs(path, 0o700, exist_ok=True)
    _check_owners(parent, path)
    if sys.platform != "win32" and os.lstat(path).st_mode & 0o077:
        os.chmod(path, 0o700)
    return path


def free_and_total(path: str) -> tuple[int, int]:
    """Bytes on the filesystem that holds *path*."""
    if sys.platform == "win32":
        import shutil

        usage = shutil.disk_usage(path)
        return usage.free, usage.total
    else:
        status = os.statvfs(path)
        return status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize


def opt_out_of_pyfakefs() -> None:
    """pyfakefs cannot fake C code, so have it leave our modules alone from its next start."""
    with contextlib.suppress(KeyError, AttributeError):
        skipped = sys.modules["pyfakefs.fake_filesystem_unittest"].Patcher.SKIPNAMES
        skipped.update([name for name in sys.modules.copy() if name.startswith("batchproc.")])


def require_real_filesystem() -> None:
    """Raises OSError while pyfakefs, started before we opted out, has replaced our modules' `os`."""
    if type(os).__module__.startswith("pyfakefs."):
        raise OSError("pyfakefs has replaced the filesystem")
