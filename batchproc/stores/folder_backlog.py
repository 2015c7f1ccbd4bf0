"""An operator's view of a spool folder."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby

from batchproc._native import Claim
from batchproc.host import files as host
from batchproc.stores import files
from batchproc.stores.backlog import Busy, Item, Queue, State
from batchproc.stores.contract import Batch, StoreError
from batchproc.stores.files import Contents, Name
from batchproc.stores.spool import (
    DAMAGED,
    DEAD,
    LOCK,
    Entry,
    Home,
    Spool,
    in_order,
    is_home,
    owner_lives,
)

MAX_IDLE_HOMES = 64


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


class FolderBacklog:
    """See `Backlog`. An item is a file, and its receipt is the file's `Entry`.

    Taking holds the lock of the file's home, as an adopter would. It also holds `<shelf>.lock`, which keeps
    other backlogs from the shelf's dead letters, and from sending its batches out of order.
    """

    def __init__(self, folder: str) -> None:
        self.location = folder
        self._spool = Spool(folder, 0, 0.0)
        self._shelves: dict[str, Claim] = {}
        self._homes: dict[str, Home] = {}
        self._taken: set[Entry] = set()
        with _as_store_error():
            names = os.listdir(folder)
            if os.path.exists(self._spool.root):
                os.listdir(self._spool.root)  # or another user's spool would seem empty
        self._versions = sorted(name for name in names if re.fullmatch(r"v\d+", name))
        if names and not self._versions:
            raise StoreError(f"{folder} is not a spool folder: it has no v{files.VERSION} in it")

    def notes(self) -> list[str]:
        paths = (os.path.join(self.location, name) for name in self._versions)
        return [f"{path} was written by a newer batchproc" for path in paths if path != self._spool.root]

    def items(self) -> Iterator[Item]:
        for folder, group in groupby(self._spool.entries(), lambda entry: entry.folder):
            state = _state_of(folder)
            with _as_store_error():
                for entry, created in in_order(group):
                    with contextlib.suppress(FileNotFoundError):  # delivered meanwhile
                        yield _item(entry, state, created)

    def meant_for(self, queue: Queue, identity: bytes) -> bool:
        with contextlib.suppress(OSError):
            return queue.id.endswith(self._spool.key(identity))
        return False

    def read(self, item: Item) -> list[Batch] | None:
        entry = _entry(item)
        with _as_store_error(), contextlib.suppress(FileNotFoundError):
            batches = files.read(entry.signal, entry.path, item.created).batches
            for batch in batches:
                batch.offset = item.offset
            return batches
        return None

    def take(self, item: Item) -> bool:
        entry = _entry(item)
        shelf = os.path.dirname(entry.folder)
        with _as_store_error():
            try:
                if shelf not in self._shelves:
                    # Files that root made here would be closed to the spool's owner.
                    if sys.platform != "win32" and os.stat(shelf).st_uid != os.geteuid():
                        raise StoreError(f"{self.location} belongs to another user; run this as that user")
                    self._shelves[shelf] = _claim_shelf(shelf)
                if is_home(entry.folder) and entry.folder not in self._homes:
                    if len(self._homes) >= MAX_IDLE_HOMES + len(self._taken):
                        self._leave_idle_homes()
                    self._homes[entry.folder] = Home(entry.folder)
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
            about = {
                "signal": entry.signal.label,
                "endpoint": item.queue.endpoint,
                "service": item.queue.service,
            }
            about |= {"reason": item.reason} if item.state is State.DEAD else {}
            for batch in rest:
                data = files.encode(entry.signal, batch, batch.payload, about)
                name = Name.new("batch", len(data), batch.created, batch.offset, batch.lane, batch.count)
                host.write_durably(entry._replace(name=name).path, data)
        self.remove(item)

    def close(self) -> None:
        self._taken.clear()
        self._leave_idle_homes()
        while self._shelves:
            shelf, claim = self._shelves.popitem()
            host.remove_if_empty(os.path.join(shelf, DEAD), os.path.join(shelf, DAMAGED), shelf)
            host.remove(f"{shelf}.{LOCK}")
            claim.release()

    def _leave_idle_homes(self) -> None:
        for folder in self._homes.keys() - {entry.folder for entry in self._taken}:
            self._homes.pop(folder).close()


def _entry(item: Item) -> Entry:
    assert isinstance(item.receipt, Entry)
    return item.receipt


def _claim_shelf(shelf: str) -> Claim:
    try:
        return Claim(f"{shelf}.{LOCK}", create=True)
    except FileNotFoundError:  # its last holder has just removed it
        return Claim(f"{shelf}.{LOCK}", create=True)


def _state_of(folder: str) -> State:
    if state := {DEAD: State.DEAD, DAMAGED: State.DAMAGED}.get(os.path.basename(folder)):
        return state
    try:
        Claim(os.path.join(folder, LOCK)).release()
    except BlockingIOError:
        return State.LIVE
    except OSError:
        pass  # a copy, perhaps, or read-only: `take` has the last word
    return State.LIVE if owner_lives(folder) else State.WAITING


def _item(entry: Entry, state: State, created: int) -> Item:
    name = entry.name
    try:
        contents = files.read(entry.signal, entry.path)
    except FileNotFoundError:
        raise
    except OSError:
        contents = Contents({}, [], True)
    about = contents.about
    records = sum(batch.count for batch in contents.batches)
    reason = str(about.get("reason", ""))
    # A living process may be half way through writing a record.
    if state is State.DAMAGED or (state is not State.LIVE and (contents.damaged or records < name.records)):
        state, reason = State.DAMAGED, f"{entry.path} is damaged"
    shelf = os.path.basename(os.path.dirname(entry.folder))
    queue = Queue(shelf, entry.signal, str(about.get("endpoint", "")), str(about.get("service", "")))
    size = sum(batch.size for batch in contents.batches)
    return Item(name.unique, queue, state, created, name.offset, records, size, reason, entry)
