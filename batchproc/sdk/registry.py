"""Every processor and exporter of ours that exists in this process."""

import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchproc.pipeline.ledger import Stats

_owners: dict[int, "weakref.ref[Any]"] = {}  # oldest first. Each change, and a copy, is one atomic call.


def register(owner: object) -> None:
    key, forget = id(owner), _owners.pop
    _owners[key] = weakref.ref(owner, lambda _: forget(key, None))


def owners() -> list[Any]:
    return [owner for reference in _owners.copy().values() if (owner := reference()) is not None]


def stats() -> "list[Stats]":
    """A snapshot of each pipeline in this process, oldest first. It takes no lock and never waits."""
    return [owner.stats() for owner in owners()]
