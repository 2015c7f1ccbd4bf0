"""Whether a processor's data passes through the spool, and the store that follows from that."""

import contextlib
import hashlib
import os
import sys
import weakref
from collections.abc import Callable

from batchproc.host import diagnostics
from batchproc.host import files as host
from batchproc.host.forks import PerProcess
from batchproc.internals.exporters import exporters_in
from batchproc.internals.patches import has_hook
from batchproc.otlp.sender import EXPORTER, Target
from batchproc.sdk.forked_jobs import ForkedJobs
from batchproc.settings.options import Options
from batchproc.settings.rules import hides, with_ambient
from batchproc.signals import Signal
from batchproc.stores.memory import MemoryStore
from batchproc.stores.spool import formats
from batchproc.stores.spool.folder import default_folder, service_identity
from batchproc.stores.spool.quota import Quota
from batchproc.stores.spool.workspace import Workspace
from batchproc.wal.contract import Storage
from batchproc.wal.log import spooled
from batchproc.wal.orphans import OrphanScanner

_quotas: "PerProcess[weakref.WeakValueDictionary[tuple[str, int, float], Quota]]" = PerProcess()
"""By folder and limits. A process's pipelines share one, so that they survey the folder once."""


class Spooling:
    def __init__(
        self, signal: Signal, target: Target, options: Options, collect: Callable[[], None], exporter: object
    ) -> None:
        """Once the process has forked, the bound method *collect* is called every second."""
        self._signal = signal
        self._target = target
        self._options = options
        self._folder: str | None = None
        self._quota: Quota | None = None
        if target.protocol == EXPORTER:
            if options.spool not in ("on", "off") and not _leads_to_us(exporter):
                why = f"spool={options.spool} has no effect, since only an OTLP destination can be spooled"
                self._warn_of_no_spool(why, "Use an OTLP exporter or a Destination")
        elif options.spool != "off":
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
        diagnostics.warn_once(diagnostics.printable(line, 1000))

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
        return folder if folder and host.can_make_private(folder, formats.VERSION_FOLDER) else None

    def new_storage(self, service: str, *, closed: bool) -> Storage:
        memory_bytes = self._options.max_memory_bytes
        if closed or (folder := self._chosen_folder()) is None:
            return Storage.without_wal(MemoryStore(memory_bytes, self._options.max_age_millis / 1000))
        name, *former_names = _backlog_names(service)
        hidden = any(hides(rule, "service.name", service) for rule in with_ambient(self._options.rules).rules)
        about = {"endpoint": self._target.name, "service": "(hidden by a rule)" if hidden else name}
        workspace = Workspace(self._quota_of(folder), self._signal, self._identity(name), about)
        former = [self._identity(one) for one in former_names]
        return spooled(workspace, memory_bytes, former, recovers_at_once=not self.jobs.parent_collects)

    def has_orphans(self, service: str) -> bool:
        """Whether a dead process has left data that a new pipeline would recover."""
        if (folder := self._chosen_folder()) is None:
            return False
        quota = self._quota_of(folder)
        with contextlib.suppress(OSError):
            names = reversed(_backlog_names(service))
            queue_dirs = tuple(quota.folder.queue_dir(self._signal, self._identity(name)) for name in names)
            for directory in OrphanScanner.of(quota, queue_dirs).orphans():
                with contextlib.closing(directory):
                    if formats.names_in(directory.path):
                        return True
        return False

    def _identity(self, name: str) -> bytes:
        return service_identity(name, self._target.identity() or self._target.name.encode())

    def _quota_of(self, folder: str) -> Quota:
        key = (folder, self._options.max_spool_bytes, self._options.max_age_millis / 1000)
        quotas = _quotas.get_or_make(weakref.WeakValueDictionary)
        self._quota = quota = quotas.get(key) or quotas.setdefault(key, Quota(*key))
        return quota


def _leads_to_us(exporter: object) -> bool:
    """Whether the exporter is, or wraps, one that has a pipeline and a spool of its own."""
    exporters = (exporter, *exporters_in(exporter))
    return any(has_hook(one) or type(one).__module__.startswith("batchproc.sdk.") for one in exporters)


def _backlog_names(service: str) -> list[str]:
    """The name that keys this program's backlog, then the one that earlier releases used if it differs."""
    if service.partition(":")[0] in ("", "unknown_service"):  # the SDK's default, which programs share
        return [f"{service or 'unknown_service'} ({_program_name()})", service]
    return [service]


def _describe_program() -> tuple[str, str]:
    """The program as it was started, and the working directory."""
    folder = ""
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    arguments, original = getattr(sys, "argv", None) or [""], sys.orig_argv
    if arguments[0] in ("-c", "-m") and len(original) > len(arguments):
        code = original[-len(arguments)].encode(errors="replace")
        return f"{arguments[0]} {hashlib.sha256(code).hexdigest()[:16]}", folder
    return os.path.normpath(os.path.join(folder, arguments[0])), folder


_program, _folder = _describe_program()  # at import, since the application may change both


def _program_name() -> str:
    """The script's path. Many applications share a launcher such as gunicorn, so that adds the directory."""
    installed = os.path.dirname(_program) == os.path.dirname(sys.executable or "") or "-packages" in _program
    return f"{_program} in {_folder}" if installed else _program
