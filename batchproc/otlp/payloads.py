"""The two kinds of data that a batch can carry. Both are immutable, and know their own count and size."""

import contextlib
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchproc import _native
from batchproc.signals import Signal

UNLIMITED = sys.maxsize
Counts = tuple[int, int, int]  # of records, by priority


class Encoded(NamedTuple):
    """A valid serialized export request."""

    signal: Signal
    data: Any
    """Bytes. While the batch waits in a store, it may be a memory map, or None if it is only in a file."""
    records: int
    size: int

    @classmethod
    def of(cls, signal: Signal, data: bytes, records: int | None = None) -> "Encoded":
        return cls(signal, data, sum(_native.survey(signal, data)) if records is None else records, len(data))

    @classmethod
    def merged(cls, parts: Sequence["Encoded"]) -> "Encoded":
        """Protobuf messages merge by concatenation."""
        data = b"".join(part.data for part in parts)
        return cls.of(parts[0].signal, data, sum(part.records for part in parts))

    def split(self, most_bytes: int = UNLIMITED, most_items: int = UNLIMITED, **keep: Any) -> list["Encoded"]:
        """Standalone requests, in order. `_native.split` describes the keywords, which select records."""
        pieces = _native.split(self.signal, self.data, most_bytes, most_items, **keep)
        return [self.of(self.signal, data, records) for data, records in pieces]

    def count_by_priority(self) -> Counts:
        return _native.survey(self.signal, self.data)

    def entries(self) -> list[tuple[bytes, memoryview]]:
        """Each top-level entry, with its resource. Requests that were merged never share an entry."""
        found, start, data = [], 0, memoryview(self.data)
        for resource, end in _native.resources(data):
            found.append((resource, data[start:end]))
            start = end
        return found

    def off_heap(self) -> "Encoded":
        """A copy in pages of its own, which go back to the system when it is freed."""
        with contextlib.suppress(OSError):
            pages = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)
            pages.write(self.data)
            return self._replace(data=pages)
        return self

    def on_heap(self) -> "Encoded":
        return self._replace(data=self.data[:]) if isinstance(self.data, mmap.mmap) else self


class Objects(NamedTuple):
    """The SDK's records, for another exporter. It gets each batch whole, never split or merged."""

    data: list[object]
    size: int  # an estimate of the memory that they hold

    @property
    def records(self) -> int:
        return len(self.data)

    def off_heap(self) -> "Objects":
        return self

    def on_heap(self) -> "Objects":
        return self


Payload = Encoded | Objects
