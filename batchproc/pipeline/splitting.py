"""Splitting a batch into parts that can take its place in the store."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from batchproc import _native
from batchproc.otlp.signals import Signal
from batchproc.pipeline.limits import UNLIMITED
from batchproc.stores.contract import Batch, Lane

MOST_PARTS = 32
"""Every part repeats its resource and may need a file, so a batch that needs more is split in stages."""

Parts = tuple[Batch, ...]
_Item = TypeVar("_Item")


def to_fit(signal: Signal, batch: Batch, most_bytes: int, most_records: int) -> Parts:
    """At least two parts of a batch of several records. They are within the limits, or a stage nearer."""
    most_bytes = max(most_bytes, batch.size // MOST_PARTS)
    most_records *= _ceil(batch.count, most_records * MOST_PARTS)
    pieces = _native.split(signal, batch.payload, most_bytes, most_records)
    return _parts(batch, pieces) if len(pieces) > 1 else evenly(signal, batch, 2)


def evenly(signal: Signal, batch: Batch, parts: int, *, backwards: bool = False) -> Parts:
    pieces = _native.split(signal, batch.payload, UNLIMITED, _ceil(batch.count, parts))
    return _parts(batch, reversed(pieces) if backwards else pieces)


def off_record(signal: Signal, batch: Batch, index: int) -> Parts:
    """One record, and then the rest."""
    one = _native.split(signal, batch.payload, UNLIMITED, UNLIMITED, record=index, inverted=True)
    return _parts(batch, one + _native.split(signal, batch.payload, UNLIMITED, UNLIMITED, record=index))


def without_lowest_lane(signal: Signal, batch: Batch) -> Parts:
    """The records that outrank the batch's lane, as one part in their own lowest lane. There may be none."""
    parts = _parts(batch, _native.split(signal, batch.payload, UNLIMITED, UNLIMITED, (1 << batch.lane) - 1))
    for part in parts:
        counts = _native.survey(signal, part.payload)
        part.lane = max(lane for lane in Lane if counts[lane])
    return parts


def entries(batch: Batch) -> list[tuple[bytes, memoryview]]:
    """Each top-level entry of the request, with its resource. Merged requests never share an entry."""
    found, start, payload = [], 0, memoryview(batch.payload)
    for resource, end in _native.resources(payload):
        found.append((resource, payload[start:end]))
        start = end
    return found


def unmerged(signal: Signal, batch: Batch, *, backwards: bool) -> Parts:
    """One part for each resource or, if there is only one resource, for each of its entries."""
    by_resource: dict[bytes, list[memoryview]] = {}
    for resource, entry in entries(batch):
        by_resource.setdefault(resource, []).append(entry)
    groups = list(by_resource.values())
    if len(groups) == 1:
        groups = [[entry] for entry in groups[0]]
    if backwards:
        groups.reverse()
    return from_entries(signal, batch, _staged(groups)) if len(groups) > 1 else (batch,)


def without_repeated_series(batch: Batch) -> Parts:
    """Parts of a metrics batch in which no series repeats. None if the batch is like that already."""
    by_resource: dict[bytes, list[memoryview]] = {}
    for resource, entry in entries(batch):
        by_resource.setdefault(resource, []).append(entry)
    requests: list[list[memoryview]] = [[]]
    for its_entries in by_resource.values():
        number, seen = 0, set[int]()
        for entry in its_entries:
            series = _native.series(entry) if len(its_entries) > 1 else ()
            if not seen.isdisjoint(series):
                number, seen = number + 1, set()
            seen.update(series)
            if number == len(requests):
                requests.append([])
            requests[number].append(entry)
    return from_entries(Signal.METRICS, batch, _staged(requests)) if len(requests) > 1 else ()


def from_entries(signal: Signal, batch: Batch, groups: Iterable[Sequence[memoryview]]) -> Parts:
    """A part for each group of entries that has a record."""
    payloads = (b"".join(group) for group in groups)
    counted = ((payload, sum(_native.survey(signal, payload))) for payload in payloads)
    return _parts(batch, [(payload, count) for payload, count in counted if count])


def _staged(groups: list[list[_Item]]) -> list[list[_Item]]:
    """Join neighbouring groups until there are at most MOST_PARTS."""
    step = _ceil(len(groups), MOST_PARTS)
    runs = (groups[start : start + step] for start in range(0, len(groups), step))
    return [[item for group in run for item in group] for run in runs]


def _parts(batch: Batch, pieces: Iterable[tuple[bytes, int]]) -> Parts:
    parts, offset = [], batch.offset
    for payload, count in pieces:
        part = replace(batch, payload=payload, count=count, size=len(payload), offset=offset)
        part.hold = part.receipt = part.history = None
        parts.append(part)
        offset += count
    return tuple(parts)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
