"""An operator's view of a spool folder."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby

from batchproc._native import Claim
from batchproc.host import files as host
from batchproc.stores.backlog import Busy, Item, ItemState, Queue
from batchproc.stores.contract import Batch, StoreError
from batchproc.stores.spool import directories, formats, open_files
from batchproc.stores.spool.directories import DAMAGED, DEAD, LOCK, Entry, ProcessDirectory
from batchproc.stores.spool.folder import SpoolFolder

MAX_IDLE_DIRECTORIES = 64


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


class FolderBacklog:
    """See `Backlog`. An item is a file, and its handle is the file's `Entry`.

    Taking an item locks its process directory, as recovery would. It also locks `<queue directory>.lock`,
    which keeps other commands from the queue's dead letters, and from sending its batches out of order.
    """

    def __init__(self, folder: str) -> None:
        self.location = folder
        self._spool = SpoolFolder(folder)
        self._queue_dirs: dict[str, Claim] = {}
        self._process_dirs: dict[str, ProcessDirectory] = {}
        self._taken: set[Entry] = set()
        with _as_store_error():
            names = os.listdir(folder)
            if os.path.exists(self._spool.root):
                os.listdir(self._spool.root)  # or another user's spool would seem empty
        self._versions = sorted(name for name in names if re.fullmatch(r"v\d+", name))
        if names and not self._versions:
            raise StoreError(f"{folder} is not a spool folder: it has no v{formats.VERSION} in it")

    def notes(self) -> list[str]:
        paths = (os.path.join(self.location, name) for name in self._versions)
        return [f"{path} was written by a newer batchproc" for path in paths if path != self._spool.root]

    def items(self) -> Iterator[Item]:
        for folder, group in groupby(self._spool.entries(), lambda entry: entry.folder):
            state = _state_of(folder)
            with _as_store_error():
                for entry, created in directories.in_order(_with_open_spans(list(group), state)):
                    with contextlib.suppress(FileNotFoundError):  # delivered meanwhile
                        yield _item(entry, state, created)

    def meant_for(self, queue: Queue, identity: bytes) -> bool:
        with contextlib.suppress(OSError):
            return queue.id.endswith(self._spool.key(identity))
        return False

    def read(self, item: Item) -> list[Batch] | None:
        entry = _entry(item)
        with _as_store_error(), contextlib.suppress(FileNotFoundError):
            batches = _contents(entry, item.created).batches
            for batch in batches:
                batch.offset = item.offset
            return batches
        return None

    def take(self, item: Item) -> bool:
        entry = _entry(item)
        queue_dir = os.path.dirname(entry.folder)
        with _as_store_error():
            try:
                if queue_dir not in self._queue_dirs:
                    # Files that root made here would be closed to the spool's owner.
                    if sys.platform != "win32" and os.stat(queue_dir).st_uid != os.geteuid():
                        raise StoreError(f"{self.location} belongs to another user; run this as that user")
                    self._queue_dirs[queue_dir] = _claim_queue_dir(queue_dir)
                if directories.is_process_dir(entry.folder) and entry.folder not in self._process_dirs:
                    if len(self._process_dirs) >= MAX_IDLE_DIRECTORIES + len(self._taken):
                        self._close_idle_directories()
                    self._process_dirs[entry.folder] = ProcessDirectory(entry.folder)
                    open_files.convert(entry.folder)
                os.stat(entry.path)
            except BlockingIOError:
                raise Busy from None
            except FileNotFoundError:
                return False
        self._taken.add(entry)
        return True

    def remove(self, item: Item) -> None:
        entry = _entry(item)
        self._taken.remove(entry)
        with _as_store_error(), contextlib.suppress(FileNotFoundError):
            os.unlink(entry.path)

    def put_back(self, item: Item, rest: Sequence[Batch] = ()) -> None:
        entry = _entry(item)
        if not rest:
            self._taken.remove(entry)
            return
        with _as_store_error():
            queue = item.queue
            about = {"signal": entry.signal.label, "endpoint": queue.endpoint, "service": queue.service}
            about |= {"reason": item.reason} if item.state is ItemState.DEAD else {}
            for batch in rest:
                data = formats.encode(batch, about)
                host.write_durably(entry._replace(name=formats.batch_name(batch, data)).path, data)
        self.remove(item)

    def close(self) -> None:
        self._taken.clear()
        self._close_idle_directories()
        while self._queue_dirs:
            queue_dir, claim = self._queue_dirs.popitem()
            host.remove_if_empty(os.path.join(queue_dir, DEAD), os.path.join(queue_dir, DAMAGED), queue_dir)
            host.remove_lock(f"{queue_dir}.{LOCK}", claim)

    def _close_idle_directories(self) -> None:
        for folder in self._process_dirs.keys() - {entry.folder for entry in self._taken}:
            self._process_dirs.pop(folder).close()


def _entry(item: Item) -> Entry:
    assert isinstance(item.handle, Entry)
    return item.handle


def _claim_queue_dir(queue_dir: str) -> Claim:
    try:
        return Claim(f"{queue_dir}.{LOCK}", create=True)
    except FileNotFoundError:  # its last holder has just removed it
        return Claim(f"{queue_dir}.{LOCK}", create=True)


def _state_of(folder: str) -> ItemState:
    if state := {DEAD: ItemState.DEAD, DAMAGED: ItemState.DAMAGED}.get(os.path.basename(folder)):
        return state
    try:
        Claim(os.path.join(folder, LOCK)).release()
    except BlockingIOError:
        return ItemState.LIVE
    except OSError:
        pass  # a copy, perhaps, or read-only: `take` has the last word
    return ItemState.LIVE if directories.owner_lives(folder) else ItemState.WAITING


def _with_open_spans(entries: list[Entry], state: ItemState) -> list[Entry]:
    """A dead process's open spans are listed as the batch that taking any of its items turns them into."""
    with contextlib.suppress(FileNotFoundError):  # another process is recovering them
        if state is ItemState.WAITING and (converted := open_files.preview(entries[0].folder)):
            return sorted([*entries, entries[0]._replace(name=converted.name)])
    return entries


def _contents(entry: Entry, created: int = 0) -> formats.Contents:
    converted = None if os.path.exists(entry.path) else open_files.preview(entry.folder)
    if converted and converted.name == entry.name:
        return formats.parse(entry.signal, converted.data, entry.name, created)
    return formats.read(entry.signal, entry.path, created)


def _item(entry: Entry, state: ItemState, created: int) -> Item:
    name = entry.name
    try:
        contents = _contents(entry)
    except FileNotFoundError:
        raise
    except OSError:
        contents = formats.Contents({}, [], True)
    about = contents.about
    records = sum(batch.count for batch in contents.batches)
    reason = str(about.get("reason", ""))
    # A living process may be half way through writing a record.
    incomplete = state is not ItemState.LIVE and (contents.damaged or records < name.records)
    if state is ItemState.DAMAGED or incomplete:
        state, reason = ItemState.DAMAGED, f"{entry.path} is damaged"
    queue_dir = os.path.basename(os.path.dirname(entry.folder))
    queue = Queue(queue_dir, entry.signal, str(about.get("endpoint", "")), str(about.get("service", "")))
    size = sum(batch.size for batch in contents.batches)
    return Item(name.unique, queue, state, created, name.offset, records, size, reason, entry)
