"""What every store does. A store keeps batches; the pipeline decides what to retry, shed or dead-letter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from batchproc.otlp.payloads import Encoded, Payload
from batchproc.otlp.sender import Tenant

UNSERVED = "some were left by another process for another destination"
"""The detail of `Observer.cleared`, for a queue that nobody serves."""


class Priority(IntEnum):
    """The values are shared with the C extension, and are part of the stored formats."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class WalRef:
    """A counted reference to the crash-safe copy of some records. The last `drop` calls *delete*.

    A copy in a file that may be damaged is not *trusted*, but is kept, since it may be the only one.
    """

    __slots__ = ("_shares", "trusted")

    def __init__(self, delete: Callable[[], object], *, trusted: bool = True) -> None:
        self.trusted = trusted
        self._shares: list[Callable[[], object] | None] = [delete]  # appending and popping are atomic

    def share(self) -> "WalRef":
        self._shares.append(None)
        return self

    def drop(self) -> None:
        if delete := self._shares.pop():
            delete()


@dataclass(slots=True, eq=False)
class Batch:
    """What one request carries. The store owns it while it waits, and then whoever has leased it."""

    payload: Payload
    priority: int  # the lowest among its records
    created: int  # nanoseconds since the epoch
    offset: int = 0  # orders the parts of a split batch
    tenant: Tenant = ()
    attempts: int = 0
    expiries: int = 0  # how many leases on it in a row ran out unsettled, in a shared store
    sequence: int | None = None
    """The sequence number of its first record in this process's ring. None if it came from elsewhere."""
    wal_ref: WalRef | None = None  # the store drops it once the batch is settled, or has a file of its own
    history: Any = None
    """What the policy has learnt about it. A store returns it to the same process, and saves it nowhere."""
    group: Hashable = None
    """A store holds a group back while its oldest is not due, and alternates groups with other batches."""
    due: float = 0.0
    handle: Any = None  # only the store uses `due` and `handle`

    @property
    def count(self) -> int:
        return self.payload.records

    @property
    def size(self) -> int:
        return self.payload.size

    @property
    def on_disk(self) -> bool:
        """For the disk store: whether a sound file has its records."""
        return bool(self.handle or (self.wal_ref and self.wal_ref.trusted))

    @property
    def request(self) -> Encoded:
        """The payload, for code that only an OTLP destination's batches reach."""
        assert isinstance(self.payload, Encoded)
        return self.payload


class Pick(NamedTuple):
    """Which batch to lease for sending. By default, the oldest due one of the highest priority."""

    since: int = 0  # prefer the oldest created at or after this time
    any_priority: bool = False
    most_bytes: int = 0
    most_items: int = 0  # A store may join the batches that follow to the one picked, within these two limits
    flush_pending: bool = False  # do not wait for more batches to join


class Victim(NamedTuple):
    """Which batch to lease for shedding: the oldest of the lowest priority, due or not."""

    in_memory: bool  # it is memory that is short, not the store's own room
    priority: int = Priority.HIGH  # lease nothing unless a batch of this priority, or a lower one, is waiting


class Usage(NamedTuple):
    batches: int  # waiting, due or not
    size: int  # bytes, waiting or leased
    memory_size: int
    memory_items: int  # records that wait in this process's memory
    lowest_priority: int
    oldest: int | None


class StoreError(Exception):
    """The store cannot be reached. Nothing changed, or it cannot be told whether anything did."""


class Observer(Protocol):
    """Is told when a store or the write-ahead log takes in or gives up records. Any thread may call it."""

    def recovered(self, count: int) -> None:
        """A dead process's records are now ours to deliver."""

    def borrowed(self, count: int) -> None:
        """Records that other processes could deliver are ours until their lease ends."""

    def handed_over(self, batch: Batch) -> None:
        """The batch is safe, and is no longer this process's to deliver."""

    def dropped(self, batch: Batch, reason: str, detail: str = "", count: int | None = None) -> None:
        """The batch, or *count* of its records, is gone."""

    def cleared(self, count: int, reason: str, detail: str = "") -> None:
        """Records that another process left were removed, without ever being ours."""

    def discarded(self, count: int) -> None:
        """Dead letters were removed: for room, for age, or because they could not outlive the process."""


class Store(ABC):
    """A job queue of batches, which expire when they have waited too long. Every method is thread-safe.

    A leased batch is settled by exactly one of `acknowledge`, `release` and `dead_letter`. If that call
    raises, the batch stays leased.
    """

    observer: Observer

    @abstractmethod
    def put(self, batch: Batch, dead_reason: str | None = None) -> None:
        """With a *dead_reason* it is kept as a dead letter. Raises StoreError if it cannot be kept now."""

    @abstractmethod
    def lease(self, pick: Pick | Victim) -> Batch | None: ...

    @abstractmethod
    def acknowledge(self, batch: Batch) -> None: ...

    @abstractmethod
    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        """Make the batch, or the *parts* that replace it, due in *delay* seconds. It keeps its place."""

    @abstractmethod
    def dead_letter(self, batch: Batch, reason: str) -> None: ...

    # Questions, which do no I/O

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def due_in(self) -> float:
        """Seconds until `lease` is worth calling again, if nothing arrives."""

    def has_room(self, size: int) -> bool:
        """Whether that many more bytes could be kept as safely as usual."""
        return True

    @property
    def location(self) -> str | None:
        """Where batches outlive the process, or None if they do not."""
        return None

    # For metrics. They may do I/O, and raise StoreError or OSError.

    @abstractmethod
    def capacity(self) -> int:
        """The size that it could grow to now."""

    @abstractmethod
    def dead_records(self) -> int:
        """How many records its dead letters hold."""

    # Lifecycle

    def open(self, observer: Observer, ready: Callable[[], None]) -> None:
        """*ready* wakes a worker, for a batch that arrives other than by `put` or `release`."""
        self.observer = observer

    @abstractmethod
    def maintain(self) -> float:
        """Remove what has expired. Returns the seconds after which `usage` may have changed by itself."""

    @abstractmethod
    def close(self) -> None:
        """Report every batch that remains as handed over or dropped."""
