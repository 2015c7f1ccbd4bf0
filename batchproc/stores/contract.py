"""What every store does. A store keeps batches; what to retry, shed or bury is the pipeline's decision."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from batchproc._native import Ring
from batchproc.otlp.sender import Tenant


class Lane(IntEnum):
    """The values are shared with the C extension."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class Hold:
    """A crash-safe copy of some records, given up when the last batch that needs it lets go."""

    __slots__ = ("_shares",)

    def __init__(self, give_up: Callable[[], object]) -> None:
        self._shares: list[Callable[[], object] | None] = [give_up]

    def share(self) -> "Hold":
        self._shares.append(None)
        return self

    def drop(self) -> None:
        if give_up := self._shares.pop():
            give_up()


@dataclass(slots=True, eq=False)
class Batch:
    """What one request carries."""

    payload: Any
    """A serialized request, or a list of the SDK's objects. A store may set it aside until it is leased."""
    count: int
    size: int
    lane: int
    """The lowest priority among its records."""
    created: int
    """Nanoseconds since the epoch."""
    offset: int = 0
    """Orders the parts of a split batch."""
    tenant: Tenant = ()
    attempts: int = 0
    expiries: int = 0
    """How many leases on it in a row ran out unsettled, in a shared store."""
    ticket: int | None = None
    """Where its records stood in this process's ring. None if they came from another process."""
    hold: Hold | None = None
    """The store drops it once it has the batch safe by itself, or the batch is settled."""
    history: Any = None
    """What the policy has learnt about it. A store returns it to the same process, and saves it nowhere."""
    group: Hashable = None
    """A store may hold a group back while its oldest is not due, and give groups only every other turn."""
    due: float = 0.0
    receipt: Any = None
    """`due` and `receipt` are the store's own."""


class Pick(NamedTuple):
    """Which batch to lease. By default, the oldest in the highest lane that has one due."""

    since: int = 0
    """Prefer the oldest created at or after this time."""
    any_lane: bool = False
    """The oldest of all."""
    most_bytes: int = 0
    most_items: int = 0
    """A shared store may join the batches that follow to the one picked, within these limits."""


class Usage(NamedTuple):
    batches: int
    """Waiting, due or not."""
    size: int
    """Bytes, waiting or leased."""
    memory_size: int
    memory_items: int
    """Waiting in this process's memory."""
    lowest_lane: int
    oldest: int | None


class DeadLetter(NamedTuple):
    batch: Batch
    reason: str


class StoreError(Exception):
    """The store cannot be reached. Nothing changed, or it cannot be told whether anything did."""


class Observer(Protocol):
    """Hears of what a store does on its own account. It may be called from any thread."""

    def recovered(self, count: int) -> None:
        """Another process's records are now ours to deliver."""

    def handed_over(self, batch: Batch) -> None:
        """The batch is safe, and is no longer this process's to deliver."""

    def dropped(self, batch: Batch, reason: str, detail: str = "", count: int | None = None) -> None:
        """The batch, or *count* of its records, is gone."""

    def cleared(self, count: int, reason: str) -> None:
        """Records that another process left were removed, without ever being ours."""

    def discarded(self, count: int) -> None:
        """Dead letters were removed: for room, for age, or because they could not outlive the process."""


class Store(ABC):
    """A job queue of batches. Every method is thread-safe.

    A leased batch is settled by exactly one of `acknowledge`, `release` and `bury`. If that call
    raises, the batch stays leased.
    """

    shared = False
    """Other processes lease too: a batch is handed over when put or released, and recovered when leased."""
    adopting = False
    """`maintain` has more of a dead process's batches to bring in."""
    grow: Callable[[Ring, int], bool] | None = None
    """Gives the ring a mapped segment with this much room, if it can. It runs on producers' threads."""
    observer: Observer

    def open(self, observer: Observer, ready: Callable[[], None]) -> None:
        """*ready* wakes a worker, for a batch that arrives other than by `put` or `release`."""
        self.observer = observer

    @property
    def location(self) -> str | None:
        """Where batches outlive the process, or None if they do not."""
        return None

    @property
    def exposed(self) -> bool:
        """Whether the ring has had to do without mapped files, so that records are safe only once put."""
        return False

    @abstractmethod
    def put(self, batch: Batch) -> None: ...

    @abstractmethod
    def lease(self, pick: Pick) -> Batch | None: ...

    @abstractmethod
    def due_in(self) -> float:
        """Seconds until `lease` is worth calling again, if nothing arrives."""

    @abstractmethod
    def acknowledge(self, batch: Batch) -> None: ...

    @abstractmethod
    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        """Make the batch, or the *parts* that replace it, due in *delay* seconds. It keeps its place."""

    @abstractmethod
    def bury(self, batch: Batch, reason: str) -> None: ...

    @abstractmethod
    def put_dead(self, batch: Batch, reason: str) -> bool:
        """Keep a new batch as a dead letter. False, with nothing kept, if it cannot be made safe now."""

    @abstractmethod
    def dead_letters(self) -> list[DeadLetter]: ...

    @abstractmethod
    def lease_to_shed(self, *, in_memory: bool) -> Batch | None:
        """Lease the oldest batch of the lowest lane that takes up memory, or else the store's own room."""

    @abstractmethod
    def expire(self, before: int) -> list[Batch]:
        """Remove the waiting batches that were created before this time."""

    @abstractmethod
    def usage(self) -> Usage:
        """It is called for every batch, so it does no I/O."""

    @abstractmethod
    def close(self) -> None:
        """Report every batch that remains as handed over or dropped."""

    def has_room(self, size: int) -> bool:
        """Whether that many more bytes could be kept as safely as usual. It does no I/O."""
        return True

    def persist(self, before: int) -> bool:
        """Make the batches created before this time safe from power loss, and free their memory.

        False if the store's size limit is in the way, so that shedding would help.
        """
        return True

    def secure(self, *, ring_synced: bool = True) -> bool:
        """Whether every batch is now as safe as this store can make it, or else held in a synced ring."""
        return True

    def maintain(self) -> float:
        """Do a short spell of the store's own housekeeping. Returns the seconds until more is due."""
        return math.inf

    def retire(self, segments: Sequence[str]) -> None:  # noqa: B027
        """Remove the files of segments that the ring has given up."""
