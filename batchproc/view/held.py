"""Gathers each trace's records, which come in any order, until it is time to draw them.

The records are in a private SQLite database, which can spill into an unnamed temporary file. So input of any
length is grouped exactly, in bounded memory. A record's *position* is the count of bytes that came before it.
Records stay after they are drawn, until the size limit, so that late ones can be shown in their place.
"""

import math
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from batchproc.view.reading import ByTrace
from batchproc.view.records import Records, Span, extent

QUIET_SECONDS = 1.0  # the wait for more of a trace that has its root
ROOTLESS_SECONDS = 10.0  # the same for one without: twice the SDKs' delay between batches
LONGEST_SECONDS = 30.0  # the wait for a trace that never goes quiet
PART_BYTES = 4 << 20  # a larger trace, of some 50,000 spans, is drawn in parts

_ROW_BYTES = 100  # about what the database adds to each piece
_LATEST = 2**63 - 1  # SQLite's integers are signed
_ENCODE, _DECODE = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Records).decode

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE pieces (position INTEGER PRIMARY KEY, trace BLOB, records BLOB);
CREATE INDEX pieces_by_trace ON pieces (trace);
CREATE TABLE traces (
    id BLOB PRIMARY KEY,
    first_time, start, finish,          -- of any record, and of the spans
    has_error, quiet,                   -- quiet: the seconds to wait after the latest piece
    waiting_since, waiting_position,    -- of the oldest piece that has not been released, or NULL
    latest_at, latest_position,
    drawn_position                      -- the pieces before it have been drawn
) WITHOUT ROWID;
CREATE INDEX waiting ON traces (waiting_position) WHERE waiting_position IS NOT NULL;
BEGIN;
"""
_ADD = """
INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0) ON CONFLICT (id) DO UPDATE SET
    first_time = min(first_time, excluded.first_time),
    start = min(start, excluded.start), finish = max(finish, excluded.finish),
    has_error = max(has_error, excluded.has_error), quiet = min(quiet, excluded.quiet),
    waiting_since = coalesce(waiting_since, excluded.waiting_since),
    waiting_position = coalesce(waiting_position, excluded.waiting_position),
    latest_at = excluded.latest_at, latest_position = excluded.latest_position
"""
_DUE = f"""waiting_position IS NOT NULL
    AND (latest_at + quiet <= :now OR waiting_since + {LONGEST_SECONDS} <= :now
        OR waiting_position < :position)"""
_WANTED = "has_error >= :errors AND (:slow IS NULL OR finish - start >= :slow)"
_RELEASED = f"""
UPDATE traces SET waiting_since = NULL, waiting_position = NULL,
    drawn_position = CASE WHEN {_WANTED} THEN latest_position + 1 ELSE drawn_position END WHERE {_DUE}
"""


class Part(NamedTuple):
    """What is drawn in one go: usually a whole trace."""

    trace_id: bytes | None
    records: Records
    late: bool  # some of the trace was drawn before these records came
    earlier: list[Span]  # the spans that were, as far as they are still known
    number: int  # from 1 if the trace is too large for one part, and otherwise 0


class Held:
    """It holds about *max_bytes* at most, and releases a trace early once half as many have come after it.

    With *errors* or *slow_nanos*, a trace is released only if all of it so far has an error, or is that long.
    One thread at a time may use it. Any method may raise `sqlite3.Error` if the disk is full.
    """

    def __init__(self, max_bytes: float, *, spills: bool, errors: bool, slow_nanos: float | None) -> None:
        self._db = sqlite3.connect(
            "" if spills else ":memory:", isolation_level=None, check_same_thread=False
        )
        self._db.executescript(_SCHEMA)
        self._max_bytes = max_bytes
        self._wanted = {"errors": errors, "slow": slow_nanos}
        self._position = self._trimmed_at = 0
        self.is_waiting = False

    @property
    def needs_trimming(self) -> bool:
        return self._position - self._trimmed_at > self._max_bytes / 8

    def add(self, found: ByTrace, now: float) -> None:
        pieces, traces = [], []
        for trace_id, records in found.items():
            data = _ENCODE(records)
            if trace_id is None:  # each such piece stands alone, under a key that is no trace id
                key, quiet = self._position.to_bytes(8, "big"), 0.0
            else:
                key = trace_id
                quiet = ROOTLESS_SECONDS if all(span.parent_id for span in records.spans) else QUIET_SECONDS
            pieces.append((self._position, key, data))
            arrival = now, self._position
            traces.append((key, *_times(records), records.has_error(), quiet, *arrival, *arrival))
            self._position += len(data) + _ROW_BYTES
            self.is_waiting = True
        self._db.executemany("INSERT INTO pieces VALUES (?, ?, ?)", pieces)
        self._db.executemany(_ADD, traces)

    def release(self, now: float) -> Iterator[Part]:
        """What is due at *now*, earliest first. It stays due unless the caller takes every part.

        Infinity releases everything, and ends the use of this object.
        """
        values = self._wanted | {"now": now, "position": self._position - self._max_bytes / 2}
        due = f"SELECT id, drawn_position FROM traces WHERE {_DUE} AND {_WANTED}"
        for key, drawn_position in self._db.execute(f"{due} ORDER BY first_time, waiting_position", values):
            yield from self._parts(key, drawn_position)
        if now == math.inf:
            self.is_waiting = False
            return
        self._db.execute(_RELEASED, values)
        waiting = self._db.execute("SELECT 1 FROM traces WHERE waiting_position IS NOT NULL LIMIT 1")
        self.is_waiting = bool(waiting.fetchall())
        if self.needs_trimming:
            self._trimmed_at, oldest = self._position, [self._position - self._max_bytes]
            self._db.execute("DELETE FROM pieces WHERE position < ?", oldest)
            self._db.execute("DELETE FROM traces WHERE latest_position < ?", oldest)

    def close(self) -> None:
        self._db.close()

    def _parts(self, key: bytes, drawn_position: int) -> Iterator[Part]:
        trace_id, late = None if len(key) == 8 else key, drawn_position > 0
        earlier = self._earlier_spans(key, drawn_position) if late else []
        records, size, number = Records(), 0, 0
        query = "SELECT records FROM pieces WHERE trace = ? AND position >= ? ORDER BY position"
        for (data,) in self._db.execute(query, (key, drawn_position)):
            if size > PART_BYTES:
                yield Part(trace_id, records, late, earlier, number := number + 1)
                records, size = Records(), 0
            records.extend(_DECODE(data))
            size += len(data)
        yield Part(trace_id, records, late, earlier, number and number + 1)

    def _earlier_spans(self, key: bytes, drawn_position: int) -> list[Span]:
        spans, size = [], 0
        query = "SELECT records FROM pieces WHERE trace = ? AND position < ? ORDER BY position DESC"
        for (data,) in self._db.execute(query, (key, drawn_position)):
            spans += _DECODE(data).spans
            if (size := size + len(data)) > PART_BYTES:
                break
        return spans


def _times(records: Records) -> tuple[int, int, int]:
    """The columns `first_time`, `start` and `finish`."""
    if records.spans:
        start, finish = extent(records.spans)
        return (start := min(start or _LATEST, _LATEST)), start, min(finish, _LATEST)
    times = [log.time for log in records.logs] + [metric.time for metric in records.metrics]
    return min([*filter(None, times), _LATEST]), _LATEST, 0
