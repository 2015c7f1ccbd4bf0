"""Splitting a batch into parts that can take its place in the store."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from batchproc import _native
from batchproc.otlp.payloads import Encoded
from batchproc.stores.contract import Batch, Priority

MOST_PARTS = 32
"""Every part repeats its resource and may need a file, so a batch that needs more is split in stages."""

Parts = tuple[Batch, ...]
_Item = TypeVar("_Item")


def to_fit(batch: Batch, most_bytes: int, most_records: int) -> Parts:
    """At least two parts of a batch of several records. They are within the limits, or a stage nearer."""
    most_bytes = max(most_bytes, batch.size // MOST_PARTS)
    most_records *= _ceil(batch.count, most_records * MOST_PARTS)
    pieces = batch.request.split(most_bytes, most_records)
    return _parts(batch, pieces) if len(pieces) > 1 else evenly(batch, 2)


def evenly(batch: Batch, parts: int, *, backwards: bool = False) -> Parts:
    pieces = batch.request.split(most_items=_ceil(batch.count, parts))
    return _parts(batch, reversed(pieces) if backwards else pieces)


def off_record(batch: Batch, index: int) -> Parts:
    """One record, and then the rest."""
    return _parts(batch, batch.request.split(record=index, inverted=True) + batch.request.split(record=index))


def without_lowest_priority(batch: Batch) -> Parts:
    """The records that outrank the batch's priority, as one part. There may be none."""
    parts = _parts(batch, batch.request.split(priorities=(1 << batch.priority) - 1))
    for part in parts:
        counts = part.request.count_by_priority()
        part.priority = max(priority for priority in Priority if counts[priority])
    return parts


def unmerged(batch: Batch, *, backwards: bool) -> Parts:
    """One part for each resource or, if there is only one resource, for each of its entries."""
    groups = _by_resource(batch)
    if len(groups) == 1:
        groups = [[entry] for entry in groups[0]]
    if backwards:
        groups.reverse()
    return from_entries(batch, _staged(groups)) if len(groups) > 1 else (batch,)


def without_repeated_series(batch: Batch) -> Parts:
    """Parts of a metrics batch in which no series repeats. None if the batch is like that already."""
    requests: list[list[memoryview]] = [[]]
    for entries in _by_resource(batch):
        number, seen = 0, set[int]()
        for entry in entries:
            series = _native.series(entry) if len(entries) > 1 else ()
            if not seen.isdisjoint(series):
                number, seen = number + 1, set()
            seen.update(series)
            if number == len(requests):
                requests.append([])
            requests[number].append(entry)
    return from_entries(batch, _staged(requests)) if len(requests) > 1 else ()


def from_entries(batch: Batch, groups: Iterable[Sequence[memoryview]]) -> Parts:
    """A part for each group of entries that has a record."""
    pieces = (Encoded.of(batch.request.signal, b"".join(group)) for group in groups)
    return _parts(batch, [piece for piece in pieces if piece.records])


def _by_resource(batch: Batch) -> list[list[memoryview]]:
    groups: dict[bytes, list[memoryview]] = {}
    for resource, entry in batch.request.entries():
        groups.setdefault(resource, []).append(entry)
    return list(groups.values())


def _staged(groups: list[list[_Item]]) -> list[list[_Item]]:
    """Join neighbouring groups until there are at most MOST_PARTS."""
    step = _ceil(len(groups), MOST_PARTS)
    runs = (groups[start : start + step] for start in range(0, len(groups), step))
    return [[item for group in run for item in group] for run in runs]


def _parts(batch: Batch, pieces: Iterable[Encoded]) -> Parts:
    parts, offset = [], batch.offset
    for piece in pieces:
        parts.append(replace(batch, payload=piece, offset=offset, wal_ref=None, handle=None, history=None))
        offset += piece.records
    return tuple(parts)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
