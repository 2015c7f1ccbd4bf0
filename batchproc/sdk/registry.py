"""Every processor and exporter of ours that exists in this process."""

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchproc.pipeline.ledger import Stats

_owners: dict[int, "weakref.ref[Any]"] = {}  # oldest first. Each change, and a copy, is one atomic call.


def register(owner: object) -> None:
    # A callback in Python would run pending signal handlers, and swallow what they raise.
    _owners[id(owner)] = weakref.ref(owner, partial(_owners.pop, id(owner)))


def owners() -> list[Any]:
    return [owner for reference in _owners.copy().values() if (owner := reference()) is not None]


def stats() -> "list[Stats]":
    """A snapshot of each pipeline in this process, oldest first. It takes no lock and never waits."""
    return [owner.stats() for owner in owners()]
