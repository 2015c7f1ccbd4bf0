"""Finding the directories that dead processes left for one destination."""

import random
import weakref
from collections.abc import Callable, Iterator

from batchproc.host import clock, polling
from batchproc.host.lockfree import TryLock
from batchproc.stores.spool.directories import ProcessDirectory, modified, process_dirs_in
from batchproc.stores.spool.quota import Quota

SCAN_SECONDS = 2.0
MOST_RECHECKS = 4  # A scan stops after finding this many owners alive that an earlier scan found alive

_random = random.SystemRandom()
_scanners: "weakref.WeakKeyDictionary[Quota, dict[tuple[str, ...], OrphanScanner]]" = (
    weakref.WeakKeyDictionary()
)


class OrphanScanner:
    """A process's pipelines for one queue share it, so that they scan once between them.

    It has no lock. Its fields only save work, and each directory's file lock decides who recovers it.
    """

    def __init__(self, queue_dirs: tuple[str, ...]) -> None:
        self.queue_dirs = queue_dirs
        self.first_look = TryLock()  # taken for good by the pipeline that looks for backlogs under other keys
        self._ours: dict[str, Callable[[], None]] = {}
        """For each of this process's directories, the function that makes its pipeline recover."""
        self._living: set[str] = set()
        self._left: set[str] = set()
        """The directories that this process has closed, and that no scan has covered."""
        self._left_until = 0.0
        """Until then scans pass over those, since the SDK is probably shutting every provider down."""
        self._rested_at = self.scan_at = 0.0

    @classmethod
    def of(cls, quota: Quota, queue_dirs: tuple[str, ...]) -> "OrphanScanner":
        return _scanners.setdefault(quota, {}).setdefault(queue_dirs, cls(queue_dirs))

    def scan_soon(self) -> None:
        """Make a scan due as soon as scanning would take no more than 2% of the time."""
        self.scan_at = min(self.scan_at, self._rested_at)

    def join(self, directory: str, recover: Callable[[], None]) -> None:
        self._rested_at = self._rested_at if self._ours else 0.0
        self._left_until = 0.0
        self.scan_soon()
        self._ours[directory] = recover

    def leave(self, directory: str) -> None:
        """Another of this process's pipelines, if there is one, will recover what is left there."""
        self._left_until = clock.monotonic() + SCAN_SECONDS / 2
        self._left.add(directory)
        self._ours.pop(directory, None)
        (polling.add if self._ours else polling.remove)(self._poll)

    def _poll(self) -> None:
        recover = next(iter(self._ours.copy().values()), None)
        recover() if recover else polling.remove(self._poll)

    def orphans(self, failed: Callable[[OSError], None] = lambda error: None) -> Iterator[ProcessDirectory]:
        """Lock dead processes' directories one at a time, oldest first. The caller closes each."""
        started = clock.monotonic()
        self.scan_at = started + SCAN_SECONDS
        if started >= self._left_until:
            self._left.clear()
        ours = {*self._ours.copy(), *self._left.copy()}
        others = {path for queue_dir in self.queue_dirs for path in process_dirs_in(queue_dir, but=ours)}
        self._rested_at = started + min(50 * (clock.monotonic() - started), SCAN_SECONDS)
        self._living = living = self._living & others
        known, rechecks = _random.sample(list(living), len(living)), 0
        for path in (*sorted(others - living, key=modified), *known):
            try:
                directory = ProcessDirectory(path)
            except BlockingIOError:
                rechecks += path in living
                living.add(path)
                if rechecks == MOST_RECHECKS:
                    break
            except FileNotFoundError:
                pass  # another process came first
            except OSError as error:
                failed(error)
            else:
                living.discard(path)
                yield directory
        if living and self._ours:
            polling.add(self._poll)
        elif not self._left:
            polling.remove(self._poll)
