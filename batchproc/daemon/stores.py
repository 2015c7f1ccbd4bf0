"""From the settings to the stores."""

from collections.abc import Callable

from batchproc.daemon.routes import Route
from batchproc.daemon.settings import Settings, SettingsError
from batchproc.host import diagnostics
from batchproc.otlp.signals import Signal
from batchproc.stores.contract import Store, StoreError
from batchproc.stores.disk import DiskStore
from batchproc.stores.location import is_url
from batchproc.stores.memory import MemoryStore
from batchproc.stores.shared import SharedStore
from batchproc.stores.shared_server import StoreUnavailable, connect
from batchproc.stores.spool import Spool, default_folder


def spool_of(settings: Settings) -> Spool | None:
    """The disk store's folder, if that is the store. Nothing is created."""
    store, options = settings.store or default_folder("store"), settings.options
    if store == "memory" or is_url(store):
        return None
    return Spool(store, options.max_spool_bytes, options.max_age_millis / 1000, keeps_abandoned=True)


def largest_request(settings: Settings) -> int:
    """A request that could never fit the store must be refused, or it would be retried for ever."""
    if settings.store == "memory":
        return settings.max_request_bytes
    spool = spool_of(settings)
    room = spool.max_batch_bytes if spool else settings.options.max_spool_bytes
    return min(settings.max_request_bytes, room // (2 * max(len(settings.to), 1)))


def store_maker(settings: Settings) -> Callable[[Route, Signal], Store]:
    """The result makes the store, not yet opened, of one destination and signal."""
    memory_bytes = settings.options.max_memory_bytes
    if settings.store == "memory":
        return lambda route, signal: MemoryStore(memory_bytes)
    if spool := spool_of(settings):
        return lambda route, signal: DiskStore(
            spool, signal, route.identity(signal), _about(route, signal), memory_bytes
        )
    try:
        server = connect(settings.store or "")
    except StoreUnavailable:
        raise
    except StoreError as error:
        raise SettingsError(f"{settings.source('store')}: {error}") from None
    diagnostics.logger.info("batchproc: %s: %s", diagnostics.printable(server.location.shown), server.promise)
    return lambda route, signal: SharedStore(
        server,
        signal,
        route.identity(signal),
        _about(route, signal),
        max_bytes=settings.options.max_spool_bytes,
        max_age=settings.options.max_age_millis / 1000,
        lease_seconds=route.targets[signal].timeout + settings.lease_margin_millis / 1000,
    )


def _about(route: Route, signal: Signal) -> dict[str, str]:
    return {"endpoint": route.targets[signal].name, "service": "batchproc serve"}
