"""What forked children tell their parent and each other, through shared memory.

A parent with no records of its own sends what its children leave in the spool.
A backlog is keyed by service name, which only a record reveals. So a child writes the name to a page of
memory that it shares with its parent, and the parent polls that.
"""

import contextlib
import json
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable

from batchproc.host import clock, polling
from batchproc.host.forks import on_fork

PAGE_BYTES = 4096
VAIN_WAIT_SECONDS = 10.0
"""For so long after one child has waited in vain for a destination, the others do not wait for it."""


class ForkedJobs:
    def __init__(self, collect: Callable[[], None]) -> None:
        """From the first fork until `close`, the bound method *collect* is called every second."""
        self._collect = weakref.WeakMethod(collect)
        self._page: mmap.mmap | None = None
        self._parent: int | None = None
        _open[weakref.ref(self, _forget)] = None

    def close(self) -> None:
        _forget(weakref.ref(self))

    @property
    def parent_collects(self) -> bool:
        return self._parent == os.getppid()

    def announce(self, service: str) -> None:
        if self._page is not None and self._parent != os.getpid():
            self._page[:] = json.dumps(service).encode().ljust(PAGE_BYTES)[:PAGE_BYTES]

    def announced(self) -> str | None:
        """The service of a child's records, if this process has forked and a child has had any."""
        if self._page is not None and self._parent == os.getpid() and self._page[0]:
            with contextlib.suppress(ValueError):  # a child is half way through writing it
                return str(json.loads(self._page[:]))
        return None


_vain_wait = mmap.mmap(-1, 16)
"""Shared with all forked descendants: the server that a child last waited for in vain, and when."""


def note_vain_wait(server: str) -> None:
    _vain_wait[:] = struct.pack("qd", zlib.crc32(server.encode()), clock.monotonic())


def sibling_waited_in_vain(server: str) -> bool:
    checksum, when = struct.unpack("qd", _vain_wait[:])
    return bool(checksum == zlib.crc32(server.encode()) and clock.monotonic() < when + VAIN_WAIT_SECONDS)


_open: dict["weakref.ref[ForkedJobs]", None] = {}


def _forget(reference: "weakref.ref[ForkedJobs]") -> None:
    _open.pop(reference, None)
    if not _open:
        polling.remove(_collect_all)


def _all_open() -> list[ForkedJobs]:
    return [jobs for reference in _open.copy() if (jobs := reference())]


def _collect_all() -> None:
    for jobs in _all_open():
        if collect := jobs._collect():
            collect()


def _before_fork() -> None:
    for jobs in _all_open():
        with contextlib.suppress(OSError):
            jobs._page = jobs._page or mmap.mmap(-1, PAGE_BYTES)
            jobs._parent = os.getpid()


on_fork(before=_before_fork, after_in_parent=lambda: polling.add(_collect_all) if _open else None)
