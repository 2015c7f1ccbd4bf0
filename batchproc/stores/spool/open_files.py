"""The files that hold a process's open spans, and the batch that they become once it has died.

docs/stored-formats.md is the specification.
"""

import errno
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from batchproc import _native
from batchproc.host import clock, diagnostics
from batchproc.host import files as host
from batchproc.otlp import interrupted
from batchproc.otlp.payloads import Encoded
from batchproc.otlp.requests import request_type
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, Priority
from batchproc.stores.spool import formats
from batchproc.stores.spool.formats import Kind, Name

VERSION = 2
WORD, FRAME_HEAD, SMALLEST_SLOT = 8, 16, 512
IDS_BYTES = 28  # an encoded span begins with its trace id and its span id
STATUS_ERROR = 2
CLOCK_STEP_NS = 3600 * 10**9
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class _Slot(NamedTuple):
    resource: bytes
    scope: bytes
    record: bytes
    earliest_end: int


class _File(NamedTuple):
    about: dict[str, Any]
    alive: int
    slots: list[_Slot]


class Converted(NamedTuple):
    """The batch file that holds a dead process's open spans."""

    name: Name
    data: bytes


def header(about: Mapping[str, str]) -> bytes:
    return formats.ring_header({**about, "version": VERSION}) + bytes(WORD)


def convert(folder: str) -> int:
    """Replace a locked, dead process's open files with a batch file. Returns the change in the room taken.

    Call it before any ring leaves the folder. If it is cut short, another call finishes it. Raises OSError.
    """
    names, room = _convertible(folder), 0
    if converted := preview(folder):
        path = os.path.join(folder, str(converted.name))
        host.remove(f"{path}.tmp")  # the draft of a process that was killed in this function
        try:
            host.write_durably(path, converted.data)
            room = converted.name.room
        except OSError as error:
            if error.errno not in _NO_ROOM:  # only sending the other files can make room
                raise
            lost = diagnostics.counted(converted.name.records, "open spans")
            diagnostics.warn(diagnostics.printable(f"lost {lost} of a dead process: {error}"))
    for name in names:
        with suppress(IsADirectoryError):
            os.unlink(os.path.join(folder, str(name)))
    return room - sum(name.room for name in names)


def preview(folder: str) -> Converted | None:
    """What `convert` would write, if anything. Raises OSError."""
    owner, names = os.path.basename(folder), formats.names_in(folder)
    unique = f"{zlib.crc32(os.fsencode(owner)):08x}"
    if any(name.kind == "batch" and name.unique == unique for name in names):
        return None
    files = [_read(os.path.join(folder, str(name))) for name in _convertible(folder)]
    # A span is in two slots, or in a slot and a ring, for an instant.
    slots = {slot.record[:IDS_BYTES]: slot for file in files for slot in file.slots}
    for ids in _ids_in(folder, [name for name in names if name.kind == "ring"]) if slots else ():
        slots.pop(ids, None)
    if not slots:
        return None
    cause = f"process {owner.partition('-')[0]} died without shutting down while this span was open"
    request = _request(list(slots.values()), max(file.alive for file in files), cause)
    written = max(os.stat(os.path.join(folder, str(name))).st_mtime_ns for name in _convertible(folder))
    created = max(written, *(file.alive for file in files))
    batch = Batch(Encoded.of(Signal.TRACES, request, len(slots)), Priority.HIGH, created)
    about = next(file.about for file in files if file.slots)
    data = formats.encode(batch, about | {"version": formats.VERSION})
    return Converted(formats.batch_name(batch, data)._replace(unique=unique), data)


def _convertible(folder: str) -> list[Name]:
    """A file of a later version is left for the release that knows it."""
    names = [name for name in formats.names_in(folder) if name.kind == "open"]
    versions = [formats.header(os.path.join(folder, str(name))).get("version", VERSION) for name in names]
    return [name for name, version in zip(names, versions, strict=True) if version == VERSION]


def _word(data: bytes, at: int, size: int = WORD) -> int:
    return int.from_bytes(data[at : at + size], "little")


def _frame_size(body: int) -> int:
    return -(-(FRAME_HEAD + body) // WORD) * WORD


def _read(path: str) -> _File:
    """What is damaged is left out."""
    data = formats.read_if_sound(path) or b""
    start = _frame_size(_word(data, 4, 4))
    alive = _word(data, start)  # it has no checksum
    alive = alive if alive < clock.time_ns() + CLOCK_STEP_NS else 0
    with suppress(ValueError, TypeError):
        ((*_, about),), _ = _native.read_frames(data[:start])
        return _File(dict(json.loads(about)), alive, list(_slots(data, start + WORD)))
    return _File({}, 0, [])


def _slots(data: bytes, at: int) -> Iterator[_Slot]:
    while (size := _word(data, at)) >= SMALLEST_SLOT:
        frames, _ = _native.read_frames(data[at + 2 * WORD : at + size])
        match frames:  # anything after these three is left from an earlier span
            case [(0, Kind.RESOURCE, *_, resource), (second, Kind.SCOPE, *_, scope), third, *_]:
                if third[:2] == (second + _frame_size(len(scope)), Kind.RECORD):
                    yield _Slot(resource, scope, third[4], _word(data, at + WORD))
        at += size


def _ids_in(folder: str, rings: list[Name]) -> Iterator[bytes]:
    for name in rings:
        with suppress(OSError):  # recovery reports an unreadable ring
            frames, _ = _native.read_frames(host.read(os.path.join(folder, str(name))))
            yield from (body[:IDS_BYTES] for _, kind, _, _, body in frames if kind == Kind.RECORD)


def _request(slots: list[_Slot], alive: int, cause: str) -> bytes:
    request: Any = request_type(Signal.TRACES)()
    resources: dict[bytes, Any] = {}
    scopes: dict[tuple[bytes, bytes], Any] = {}
    spans, started = {}, {}
    for resource, scope, record, earliest_end in slots:
        if resource not in resources:
            resources[resource] = request.resource_spans.add()
            resources[resource].MergeFromString(resource)
        if (resource, scope) not in scopes:
            scopes[resource, scope] = resources[resource].scope_spans.add()
            scopes[resource, scope].MergeFromString(scope)
        span = scopes[resource, scope].spans.add()
        span.MergeFromString(record)
        spans[ids := (span.trace_id, span.span_id)] = span
        earliest_end = max(earliest_end, span.start_time_unix_nano)
        started[ids] = interrupted.Started((span.trace_id, span.parent_span_id), earliest_end)
    for key, end in interrupted.end_times(started, alive).items():
        _mark(spans[key], end, cause)
    encoded: bytes = request.SerializeToString()
    return encoded


def _mark(span: Any, end: int, cause: str) -> None:
    if not (span.name or span.kind):  # it was stored without its text
        span.name = interrupted.ANONYMOUS_NAME
    span.end_time_unix_nano = end
    span.status.code, span.status.message = STATUS_ERROR, cause
    own = (pair for pair in span.attributes if pair.key == interrupted.ATTRIBUTE)
    (next(own, None) or span.attributes.add(key=interrupted.ATTRIBUTE)).value.bool_value = True
