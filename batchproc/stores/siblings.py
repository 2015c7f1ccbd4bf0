"""Finding the homes that dead processes left for one destination."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator

from batchproc.host import clock, polling
from batchproc.stores.spool import Home, Spool, homes_on

SCAN_SECONDS = 2.0
MOST_RECHECKS = 4
"""How many homes that were alive before a scan finds alive again before it skips the others."""

_random = random.SystemRandom()


class Siblings:
    """Every store in a process with the same shelf shares one, so that they scan once between them."""

    def __init__(self, shelf: str, former_shelves: tuple[str, ...] = ()) -> None:
        self._shelves = (*former_shelves, shelf)
        self._stores: dict[str, Callable[[], None]] = {}
        """By home, the function that makes each of this process's stores adopt."""
        self._living: set[str] = set()
        self._rested_at = self.scan_at = 0.0
        self._left: set[str] = set()
        """The homes with data that this process's stores have closed, and that no scan has covered."""
        self._left_until = 0.0
        """Until then scans pass over those, since the SDK is probably shutting every provider down."""
        self.checked_for_stranded = False

    @classmethod
    def of(cls, spool: Spool, shelf: str, former_shelves: tuple[str, ...] = ()) -> "Siblings":
        return spool.siblings.get(shelf) or spool.siblings.setdefault(shelf, cls(shelf, former_shelves))

    def scan_soon(self) -> None:
        """Make a scan due as soon as scanning would take no more than 2% of the time."""
        self.scan_at = min(self.scan_at, self._rested_at)

    def join(self, home: Home, adopt: Callable[[], None]) -> None:
        self._rested_at = self._rested_at if self._stores else 0.0
        self._left_until = 0.0
        self.scan_soon()
        self._stores[home.path] = adopt

    def leave(self, home: Home) -> None:
        """Call it once the home is closed. Another store here adopts what is left in it."""
        self._stores.pop(home.path, None)
        if not self._stores:
            polling.remove(self._poll)
        elif os.path.isdir(home.path):
            self._left_until = clock.monotonic() + SCAN_SECONDS / 2
            self._left.add(home.path)
            polling.add(self._poll)

    def _poll(self) -> None:
        adopt = next(iter(self._stores.copy().values()), None)
        adopt() if adopt else polling.remove(self._poll)

    def orphans(self, failed: Callable[[OSError], None] = lambda error: None) -> Iterator[Home]:
        """Claim dead processes' homes one at a time, oldest first. The caller closes each."""
        started = clock.monotonic()
        self.scan_at = started + SCAN_SECONDS
        if started >= self._left_until:
            self._left.clear()
        ours = {*self._stores.copy(), *self._left.copy()}
        others = {path for shelf in self._shelves for path in homes_on(shelf, but=ours)}
        self._rested_at = started + min(50 * (clock.monotonic() - started), SCAN_SECONDS)
        self._living = living = self._living & others
        known, rechecks = _random.sample(list(living), len(living)), 0
        for path in (*sorted(others - living, key=_modified), *known):
            try:
                home = Home(path)
            except BlockingIOError:
                rechecks += path in living
                living.add(path)
                if rechecks == MOST_RECHECKS:
                    break
            except FileNotFoundError:
                pass  # another adopter came first
            except OSError as error:
                failed(error)
            else:
                living.discard(path)
                yield home
        if living and self._stores:
            polling.add(self._poll)
        elif not self._left:
            polling.remove(self._poll)


def _modified(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
