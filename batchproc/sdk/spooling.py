"""Whether a processor's data passes through the spool, and the store that follows from that."""

import contextlib
import os
import weakref
import zlib
from collections.abc import Callable

from batchproc import _native
from batchproc.host import diagnostics
from batchproc.host import files as host
from batchproc.otlp.sender import Target
from batchproc.otlp.signals import Signal
from batchproc.pipeline.options import Options
from batchproc.pipeline.patience import server_of
from batchproc.sdk import program
from batchproc.sdk.forked_jobs import ForkedJobs
from batchproc.stores import files
from batchproc.stores.contract import Store
from batchproc.stores.disk import DiskStore
from batchproc.stores.memory import MemoryStore
from batchproc.stores.siblings import Siblings
from batchproc.stores.spool import Spool, default_folder, service_identity

UNANSWERED_SECONDS = 10.0
"""For so long after one child has waited in vain for an answer, its parent's other children do not wait."""

_spools: "weakref.WeakValueDictionary[tuple[int, str, int, float], Spool]" = weakref.WeakValueDictionary()
"""By fork generation, folder and limits. A process's stores share one, so that they survey it once."""
_warned: set[str] = set()


class Spooling:
    def __init__(
        self,
        signal: Signal,
        target: Target,
        options: Options,
        *,
        encodes: bool,
        collect: Callable[[], None],
    ) -> None:
        """Once the process has forked, the bound method *collect* is called every second."""
        self._signal = signal
        self._target = target
        self._options = options
        self._folder: str | None = None
        self._spool: Spool | None = None
        if options.spool not in ("on", "off") and not encodes:
            self._warn_of_no_spool(
                f"spool={options.spool} has no effect, since only an OTLP destination can be spooled",
                "Use an OTLP exporter or a Destination",
            )
        elif encodes and options.spool != "off":
            try:
                self._folder = default_folder() if options.spool == "on" else options.spool
            except OSError as error:
                self._warn_of_no_spool(str(error), "Set BATCHPROC_SPOOL to a folder")
        self.jobs = ForkedJobs(collect)
        with contextlib.suppress(Exception):  # the identity may come from an exporter's own code
            if self._chosen_folder() is None:
                self.jobs.close()

    def _warn_of_no_spool(self, why: str, remedy: str) -> None:
        line = (
            f"{self._signal.noun} for {self._target.name} are kept only in memory, so a crash loses them: "
            f'{why}. {remedy}, or set spool="off" to silence this'
        )
        if line not in _warned:
            _warned.add(line)
            diagnostics.warn(diagnostics.printable(line, 1000))

    def _chosen_folder(self) -> str | None:
        # If we cannot tell whose data it is, only a folder that the user chose keeps tenants apart.
        if self._folder and self._options.spool == "on" and self._target.identity() is None:
            self._warn_of_no_spool(
                "we cannot tell tenants apart with a header function, a custom session or credentials, "
                "or a gRPC exporter older than 1.37",
                "Set spool= or BATCHPROC_SPOOL to a folder that only this tenant uses",
            )
            return None
        return self._folder

    def expected_folder(self) -> str | None:
        """The folder that the first record will use. It creates nothing."""
        folder = self._chosen_folder()
        return folder if folder and host.can_make_private(folder, files.VERSION_FOLDER) else None

    def new_store(self, service: str, *, closed: bool) -> Store:
        if closed or (folder := self._chosen_folder()) is None:
            return MemoryStore(self._options.max_memory_bytes)
        name, *former_names = _backlog_names(service)
        return DiskStore(
            self._spool_in(folder),
            self._signal,
            self._identity(name),
            {"endpoint": self._target.name, "service": name},
            self._options.max_memory_bytes,
            former_identities=[self._identity(former) for former in former_names],
            adopts_at_once=not self.jobs.parent_collects,
        )

    def has_orphans(self, service: str) -> bool:
        """Whether a dead process has left data that a new store would adopt."""
        if (folder := self._chosen_folder()) is None:
            return False
        spool = self._spool_in(folder)
        with contextlib.suppress(OSError):
            shelves = [spool.shelf(self._signal, self._identity(name)) for name in _backlog_names(service)]
            for home in Siblings.of(spool, shelves[0], tuple(shelves[1:])).orphans():
                with contextlib.closing(home):
                    if files.names_in(home.path):
                        return True
        return False

    def note_unanswered(self) -> None:
        if self._spool:
            self._spool.usage.note_unanswered(self._unanswered_key())

    def sibling_went_unanswered(self) -> bool:
        key = self._unanswered_key()
        return self._spool is not None and self._spool.usage.unanswered_within(key, UNANSWERED_SECONDS)

    def _unanswered_key(self) -> int:
        return zlib.crc32(f"{os.getppid()} {server_of(self._target)}".encode())

    def _identity(self, name: str) -> bytes:
        return service_identity(name, self._target.identity() or self._target.name.encode())

    def _spool_in(self, folder: str) -> Spool:
        limits = (folder, self._options.max_spool_bytes, self._options.max_age_millis / 1000)
        key = (_native.fork_generation(), *limits)
        self._spool = _spools.get(key) or _spools.setdefault(key, Spool(*limits))
        return self._spool


def _backlog_names(service: str) -> list[str]:
    """The name that keys this program's backlog, then the one that earlier releases used if it differs."""
    if program.is_unnamed(service):
        return [f"{service or 'unknown_service'} ({program.program_name()})", service]
    return [service]
