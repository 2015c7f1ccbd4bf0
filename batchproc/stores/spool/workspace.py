"""One pipeline's place in the spool, which its disk store and its write-ahead log share."""

import weakref
from collections.abc import Callable

from batchproc._native import is_interrupt
from batchproc.host import clock, diagnostics
from batchproc.signals import Signal
from batchproc.stores.spool.directories import ProcessDirectory
from batchproc.stores.spool.quota import Quota

RETRY_SECONDS = 1.0

_warned: "weakref.WeakKeyDictionary[Quota, set[tuple[Signal, str]]]" = weakref.WeakKeyDictionary()


class Workspace:
    """Only the write-ahead log replaces `directory`, under its mutex. Other threads read it without a lock.

    A thread that reads a directory that has just been replaced loses one write, which is tried again.
    """

    def __init__(self, quota: Quota, signal: Signal, identity: bytes, about: dict[str, str]) -> None:
        self.quota = quota
        self.folder = quota.folder
        self.signal = signal
        self.about = {"signal": signal.label, **about}  # the header of every file
        self.directory: ProcessDirectory | None = None
        self.may_borrow: Callable[[], bool] = lambda: True  # in a daemon, room beyond its own share
        self._identity = identity
        self._change, self._synced_change = object(), object()  # a new object marks each change to the names
        self._retry_at = 0.0
        self._log = diagnostics.Throttle()

    @property
    def may_retry(self) -> bool:
        """Whether the pause after the last failure is over."""
        return clock.monotonic() >= self._retry_at

    @property
    def writable(self) -> ProcessDirectory | None:
        return self.directory if self.may_retry else None

    def open(self) -> None:
        try:
            directory = self.folder.new_process_dir(self.signal, self._identity)
            self.about["salt"] = self.folder.salt().hex()
        except OSError as error:
            self.fail(error)
            return
        self.quota.usage.attach()
        self.quota.expiry_cutoff()  # which records the clock, so that a later process can notice a step
        self.directory, self._change = directory, object()

    def note_new_file(self) -> None:
        self._change = object()

    def sync_path(self, directory: ProcessDirectory) -> None:
        """Make the directory, and the names in it, survive a power cut. Raises OSError."""
        if (change := self._change) is not self._synced_change:  # a producer may add a segment meanwhile
            self.folder.sync_path_to(directory)
            self._synced_change = change

    def fail(self, error: OSError) -> None:
        if is_interrupt(error):  # a signal handler's TimeoutError is an OSError too
            raise error
        self._retry_at = clock.monotonic() + RETRY_SECONDS
        if self.quota.for_daemon:
            line = f"cannot write {self.signal.noun} to the store in {self.folder.path}: {error}"
            self._log.warn("unusable", diagnostics.printable(line, 1000))
            return
        self.warn_once(
            "unusable",
            f"cannot use the spool in {self.folder.path} ({error}); {self.signal.noun} stay in memory "
            'meanwhile. Fix that, or set BATCHPROC_SPOOL to another folder or to "off"',
        )

    def warn_once(self, kind: str, line: str) -> None:
        """Once for all of this process's pipelines for the signal, however many there are."""
        if (key := (self.signal, kind)) not in (warned := _warned.setdefault(self.quota, set())):
            warned.add(key)
            diagnostics.warn(diagnostics.printable(line, 1000))
