"""Opens the store that the `store` setting names: memory, a folder or a shared server."""

import os
from collections.abc import Callable
from pathlib import Path

from batchproc.daemon.routes import Route
from batchproc.host import diagnostics, files
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.settings.values import is_url
from batchproc.signals import Signal
from batchproc.stores.contract import StoreError
from batchproc.stores.memory import MemoryStore
from batchproc.stores.shared import SharedStore
from batchproc.stores.shared_server import StoreUnavailable, connect
from batchproc.stores.spool import formats
from batchproc.stores.spool.folder import default_folder
from batchproc.stores.spool.quota import Quota
from batchproc.stores.spool.stranded import Stranded, find_stranded
from batchproc.stores.spool.workspace import Workspace
from batchproc.wal.contract import Storage
from batchproc.wal.log import spooled

MayBorrow = Callable[[], bool]  # whether a queue may use room beyond its share of a folder


def _quota(settings: Settings) -> Quota | None:
    """The disk store's folder and limits, if that is the store. Nothing is created."""
    try:
        store, options = settings.store or default_folder("store"), settings.options
    except OSError as error:
        raise SettingsError(f"{error}; set --store to a folder, or to memory") from None
    if store == "memory" or is_url(store):
        return None
    return Quota(store, options.max_spool_bytes, options.max_age_millis / 1000, for_daemon=True)


def largest_request(settings: Settings) -> int:
    """A request that could never fit the store must be refused, or it would be retried for ever."""
    if settings.store == "memory":
        return settings.max_request_bytes
    quota = _quota(settings)
    room = quota.max_batch_bytes if quota else settings.options.max_spool_bytes
    return min(settings.max_request_bytes, room // (2 * max(len(settings.to), 1)))


def _make_folder(settings: Settings, path: str) -> None:
    try:
        files.make_private(path, formats.VERSION_FOLDER)
        if not files.can_make_private(path, formats.VERSION_FOLDER):
            raise OSError("it cannot be written")
    except OSError as error:  # the store would fall back to memory, and acknowledge nothing
        raise SettingsError(
            f"cannot use the folder {path} ({error.strerror or error}); "
            f"set {settings.source('store')} to a folder that this user can write, or to memory"
        ) from None


def try_folder(settings: Settings) -> None:
    """Raise what `serve` would for the store's folder, and remove any folder that this makes."""
    if quota := _quota(settings):
        root = Path(quota.folder.root)
        missing = [str(path) for path in (root, *root.parents) if not os.path.lexists(path)]
        try:
            _make_folder(settings, quota.folder.path)
        finally:
            files.remove_if_empty(*missing)


def storage_maker(settings: Settings) -> Callable[[Route, Signal, MayBorrow], Storage]:
    """Check or connect to the store. Returns a factory for the storage of one destination and signal."""
    options, max_age = settings.options, settings.options.max_age_millis / 1000
    if settings.store == "memory":
        return lambda *_: Storage.without_wal(MemoryStore(options.max_memory_bytes, max_age))
    if quota := _quota(settings):
        _make_folder(settings, quota.folder.path)

        def on_disk(route: Route, signal: Signal, may_borrow: MayBorrow) -> Storage:
            workspace = Workspace(quota, signal, route.identity(signal), _about(route, signal))
            workspace.may_borrow = may_borrow
            return spooled(workspace, options.max_memory_bytes)

        return on_disk
    try:
        server = connect(settings.store or "")
    except StoreUnavailable:
        raise
    except StoreError as error:
        raise SettingsError(f"{settings.source('store')}: {error}") from None
    diagnostics.logger.info("batchproc: %s: %s", diagnostics.printable(server.location.shown), server.promise)

    def shared(route: Route, signal: Signal, _: MayBorrow) -> Storage:
        store = SharedStore(
            server,
            signal,
            route.identity(signal),
            _about(route, signal),
            max_bytes=options.max_spool_bytes,
            max_age=max_age,
            lease_seconds=route.targets[signal].timeout + settings.lease_margin_millis / 1000,
            gather_seconds=options.schedule_delay_millis / 1000,
        )
        return Storage.without_wal(store)

    return shared


def _about(route: Route, signal: Signal) -> dict[str, str]:
    return {"endpoint": route.targets[signal].name, "service": "batchproc serve"}


def stranded(settings: Settings) -> list[Stranded]:
    """The backlogs that no running daemon will send. Our own stores must be open."""
    return list(find_stranded(quota.folder)) if (quota := _quota(settings)) else []


def warn_of(backlogs: list[Stranded]) -> None:
    for backlog in backlogs:
        line = (
            f"{backlog.records} stored {backlog.noun} for {backlog.endpoint} will not be sent, "
            "because no present destination has their signal, URL, headers and client certificate. "
            f"To send them in time, add your headers to `{backlog.replay}`. "
            "With --backlog-name, a backlog follows such changes"
        )
        diagnostics.warn(diagnostics.printable(line, 1000))
