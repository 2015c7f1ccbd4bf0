"""The files behind the ring's mapped segments and open spans."""

import contextlib
import errno
import os
from itertools import starmap

from batchproc._native import USES_LINUX, Ring
from batchproc.host import clock
from batchproc.host import files as host
from batchproc.stores.spool import formats, open_files
from batchproc.stores.spool.directories import Entry
from batchproc.stores.spool.formats import Name
from batchproc.stores.spool.workspace import Workspace

# Segments start small, since thousands of short-lived processes may each leave one.
SEGMENT_BYTES = (8 << 10, 64 << 10, 256 << 10, 512 << 10, 1 << 20)
FEW_OPEN_BYTES, MOST_OPEN_BYTES = 512 << 10, 16 << 20


class Segments:
    """Producers call `add`, so it has no lock: each change to a container is one atomic call."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._quota = workspace.quota
        self._files: dict[str, Entry] = {}
        self._in_use: set[str] = set()  # the files that still take records
        self._can_map = True
        self._touch_at = 0.0

    def add(self, ring: Ring, need: int) -> bool | None:
        """Give the ring a segment with room for *need* bytes. None if no file can be made. Raises OSError."""
        header = formats.ring_header(self._workspace.about)
        return self._add(ring, "ring", header, self._size_of_next("ring", len(header) + need))

    def add_slots(self, ring: Ring, need: int) -> bool | None:
        """Likewise, a file for open spans. Beyond the first few, those must take no room from a backlog."""
        header, quota = open_files.header(self._workspace.about), self._quota
        size = self._size_of_next("open", len(header) + need)
        total = size + sum(self._sizes("open"))
        crowded = total > FEW_OPEN_BYTES and quota.used + size > quota.max_bytes // 2
        if crowded or total > min(MOST_OPEN_BYTES, quota.max_bytes // 8):
            return False
        return self._add(ring, "open", header, size)

    def _sizes(self, kind: str) -> list[int]:
        return [entry.name.size for entry in self._files.copy().values() if entry.name.kind == kind]

    def _size_of_next(self, kind: str, least: int) -> int:
        usual = SEGMENT_BYTES[min(len(self._sizes(kind)), len(SEGMENT_BYTES) - 1)]
        usual = min(usual, self._quota.max_bytes // 16, host.file_size_limit() - formats.BLOCK_BYTES + 1)
        return formats.room_for(max(usual, least))

    def _add(self, ring: Ring, kind: str, header: bytes, size: int) -> bool | None:
        workspace = self._workspace
        if (directory := workspace.writable) is None or not self._can_map:
            return None
        name = Name.new(kind, size, clock.time_ns())
        path = directory.file(name)
        host.check_file_size(name.size)
        if not self._quota.take_for_segment(name.room):
            return False
        mapped: list[None] = []
        try:
            with host.create(path) as fd:
                self._files[path] = Entry(name, directory.path, workspace.signal)
                # One call maps the file and notes it, so that no signal handler can raise between the two.
                mapped += starmap(ring.add_segment, [(fd, path, header, name.size, kind == "open")])
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            self._stop_mapping()
            return None
        finally:
            if mapped:
                self._in_use.add(path)
                workspace.note_new_file()
            else:
                host.remove(path)
                self._files.pop(path, None)
                self._quota.give_back(name)
        return True

    def _stop_mapping(self) -> None:
        self._can_map, workspace, noun = False, self._workspace, self._workspace.signal.noun
        if USES_LINUX and not self._quota.for_daemon:  # the daemon syncs before it answers
            workspace.warn_once(
                "unmapped",
                f"the filesystem of {workspace.folder.path} cannot hold a mapped queue, so a crash can lose "
                f"the last 2 s of {noun}. Set BATCHPROC_SPOOL to a folder on ext4, XFS or tmpfs",
            )

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            self._in_use.discard(path)
            if entry := self._files.pop(path, None):
                self._quota.remove(entry)

    def touch(self) -> None:
        """A file's modification time dates its records, and a write through a mapping need not change it."""
        if (now := clock.monotonic()) >= self._touch_at:
            self._touch_at = now + min(60.0, self._quota.max_age / 8)
            for path in list(self._files):
                with contextlib.suppress(OSError):
                    os.utime(path)

    def are_intact(self) -> bool:
        return all(map(self._is_intact, self._in_use.copy()))

    def _is_intact(self, path: str) -> bool:
        with contextlib.suppress(OSError, KeyError):
            return os.stat(path).st_size == self._files[path].name.size
        return path not in self._files  # we have deleted it, perhaps before it was listed as in use

    def abandon(self, ring: Ring) -> None:
        """Put no more records in the present files, which something else has damaged."""
        self._in_use = set()
        ring.disown_segments()
        self._workspace.warn_once(
            "files",
            f"files in {self._workspace.folder.path} were deleted, truncated or made unreadable while in "
            "use, and their records may be lost. Keep cleaners out of that folder",
        )
