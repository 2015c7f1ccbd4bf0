"""Whether a processor's data passes through the spool, and the store that follows from that."""

from batchproc.otlp.sender import Target
from batchproc.otlp.signals import Signal
from batchproc.pipeline.options import Options
from batchproc.stores.contract import Store
from batchproc.stores.disk import DiskStore
from batchproc.stores.memory import MemoryStore
from batchproc.stores.spool import Spool, default_folder, service_identity


class Spooling:
    def __init__(self, signal: Signal, target: Target, options: Options, *, encodes: bool) -> None:
        self._signal = signal
        self._target = target
        self._options = options
        self._folder = None
        if encodes and options.spool != "off":
            self._folder = default_folder() if options.spool == "on" else options.spool

    def expected_folder(self) -> str | None:
        """The folder that the first record will use."""
        # If we cannot tell whose data it is, only a folder that the user chose keeps tenants apart.
        known = self._folder and (self._options.spool != "on" or self._target.identity() is not None)
        return self._folder if known else None

    def new_store(self, service: str, *, closed: bool) -> Store:
        options, target = self._options, self._target
        if closed or (folder := self.expected_folder()) is None:
            return MemoryStore(options.max_memory_bytes)
        spool = Spool(folder, options.max_spool_bytes, options.max_age_millis / 1000)
        key = service_identity(service, target.identity() or target.name.encode())
        about = {"endpoint": target.name, "service": service}
        return DiskStore(spool, self._signal, key, about, options.max_memory_bytes)
