"""Stored data, looked at and worked on from outside the process that owns it.

A `Store` serves one pipeline. A `Backlog` is an operator's view of every queue in one place.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from batchproc.signals import Signal
from batchproc.stores.contract import Batch


class ItemState(str, Enum):
    WAITING = "waiting"
    LIVE = "live"  # A running process has it
    DEAD = "dead"
    DAMAGED = "damaged"


class Queue(NamedTuple):
    """One signal's data for one destination."""

    id: str  # `<signal>-<hexadecimal key>`. People type the start of it.
    signal: Signal
    endpoint: str
    service: str  # like `endpoint`, only for people, and empty if it is not known


class Item(NamedTuple):
    """What is taken and removed as a whole: usually one batch."""

    id: str
    queue: Queue
    state: ItemState
    created: int
    offset: int
    records: int
    size: int
    reason: str = ""  # why it is a dead letter, or where the damage is
    handle: object = None  # the backlog's own


class Busy(Exception):
    """Another process has the item."""


class Backlog(Protocol):
    """One thread uses it. Any method may raise `StoreError`, whose text holds no secret."""

    @property
    def location(self) -> str:
        """For people, so with no password."""

    def items(self) -> Iterator[Item]:
        """All that is stored, in any order. It changes nothing, and keeps no payload."""

    def notes(self) -> list[str]:
        """A line for each thing that `items` had to pass over, such as a newer version's data."""

    def meant_for(self, queue: Queue, identity: bytes) -> bool:
        """Whether the queue is the one that a store opened with this secret identity fills."""

    def read(self, item: Item) -> list[Batch] | None:
        """The item's sound batches, with payloads and tenants, or None if it is gone. It changes nothing."""

    def take(self, item: Item) -> bool:
        """Keep all others from the item until `remove`, `put_back`, `close` or this process's death.

        False if it is gone. Raises `Busy` if another process has it.
        """

    def remove(self, item: Item) -> None:
        """Delete a taken item."""

    def put_back(self, item: Item, rest: Sequence[Batch] = ()) -> None:
        """Let go of a taken item. Any *rest*, the parts not delivered, replace it in its state and place."""

    def close(self) -> None:
        """Let go of all that is still taken."""
