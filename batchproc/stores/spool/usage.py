"""The counters in a spool's `usage` file: the bytes in use, and the clock's steps."""

import contextlib
import os
from collections.abc import Callable
from functools import cache

from batchproc._native import Counters
from batchproc.host import clock, interrupts
from batchproc.host import files as host

FILE_BYTES = 64
TAKEN, FREED, BOOT, *OFFSETS = range(6)


@cache
def _boot_id() -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(host.read_proc("sys/kernel/random/boot_id")[:8], 16)
    return 1


class SharedUsage:
    """Where the file cannot be mapped the figures are this process's own, and only surveys correct them."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._counters = Counters()
        self._inode: int | None = None

    @property
    def shared(self) -> bool:
        return self._counters.shared

    def attach(self) -> None:
        """Map the file, or map it again if it has been deleted or truncated."""
        with interrupts.suppress(OSError), host.opened(self._path, os.O_RDWR | os.O_CREAT) as fd:
            status = os.fstat(fd)
            if status.st_size < FILE_BYTES:
                host.check_file_size(FILE_BYTES)
                os.ftruncate(fd, FILE_BYTES)
            if (status.st_ino != self._inode or not self.shared) and (mapped := Counters(fd)).shared:
                self._counters, self._inode = mapped, status.st_ino

    def detach(self) -> None:
        self._counters, self._inode = Counters(), None

    @property
    def used(self) -> int:
        return self._counters.add(TAKEN, 0) - self._counters.add(FREED, 0)

    def take(self, size: int, limit: float) -> bool:
        """Count *size* more bytes, unless that would pass the limit."""
        if self.used + size > limit:
            return False
        if self._counters.add(TAKEN, size) - self._counters.add(FREED, 0) > limit:  # another came first
            self.give_back(size)
            return False
        return True

    def give_back(self, size: int) -> None:
        self._counters.add(FREED, size)

    def note_move(self, size: int) -> None:
        """A survey in progress may count a file that moves twice, or not at all."""
        self._counters.add(TAKEN, size)
        self._counters.add(FREED, size)

    def begin_survey(self) -> Callable[[int], None]:
        """Returns a function that takes the bytes that a survey found, and corrects the count.

        A survey may or may not see what changes while it runs, so it corrects only what that cannot explain.
        """
        self.attach()
        counters = self._counters
        taken, freed = counters.add(TAKEN, 0), counters.add(FREED, 0)

        def correct(found: int) -> None:
            least, most = taken - counters.add(FREED, 0), counters.add(TAKEN, 0) - freed
            if found > most:
                counters.add(TAKEN, found - most)
            elif found < least:
                counters.add(FREED, least - found)

        return correct

    def expiry_cutoff(self, max_age: float) -> int:
        """`clock.expiry_cutoff`, also allowing for steps since an earlier process of this boot looked."""
        counters = self._counters
        stored = clock.Offsets(*(counters.add(index, 0) for index in OFFSETS))
        offsets = (stored if counters.add(BOOT, 0) == _boot_id() else clock.Offsets.now()).updated(max_age)
        # In reverse, so that a reader that sees the latest offset also sees when it changed.
        for index, value in reversed([(BOOT, _boot_id()), *zip(OFFSETS, offsets, strict=True)]):
            counters.set(index, value)
        return min(offsets.cutoff(max_age), clock.expiry_cutoff(max_age))
