"""The spool's files: their names and their contents. docs/stored-formats.md is the specification."""

import contextlib
import errno
import json
import os
import re
import sys
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from batchproc import _native
from batchproc.host import files as host
from batchproc.signals import Signal
from batchproc.stores.contract import Batch
from batchproc.stores.sealing import batches_of, decode_tenant, encode_tenant

VERSION = 1
VERSION_FOLDER = f"v{VERSION}"
FRAME_BYTES = 64 << 10
BLOCK_BYTES = 4096
_NAME = r"(\d+)-(\d+)-([012])-(\d+)-(\d+)-([0-9a-f]{8})\.(batch|ring|open)"


class Kind(IntEnum):
    """The values are shared with the C extension."""

    HEADER = 1
    RESOURCE = 2
    SCOPE = 3
    TENANT = 4
    RECORD = 5
    REQUEST = 6
    BEGUN = 7


class Name(NamedTuple):
    """A file's name says enough to order, count and expire it unread."""

    created: int
    offset: int
    priority: int
    records: int
    size: int
    unique: str
    kind: str

    @classmethod
    def new(
        cls, kind: str, size: int, created: int, offset: int = 0, priority: int = 0, records: int = 0
    ) -> "Name":
        return cls(created, offset, int(priority), records, size, os.urandom(4).hex(), kind)

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        if (match := re.fullmatch(_NAME, text, re.ASCII)) is None:
            return None
        created, offset, priority, records, size = map(int, match.groups()[:5])
        name = cls(created, offset, priority, records, size, match[6], match[7])
        return name if str(name) == text else None

    def __str__(self) -> str:
        return "{}-{}-{}-{}-{}-{}.{}".format(*self)

    @property
    def room(self) -> int:
        return room_for(self.size)


def room_for(size: int) -> int:
    """What a file of this size takes on the disk."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def names_in(folder: str) -> list[Name]:
    """The spool files in a folder, oldest first. There are none in a folder that cannot be read."""
    try:
        return sorted(filter(None, map(Name.parse, host.names_in(folder))))
    except OSError:
        return []


def _header(about: Mapping[str, object]) -> tuple[int, int, bytes]:
    return Kind.HEADER, 0, json.dumps({"format": "batchproc", "version": VERSION, **about}).encode()


def ring_header(about: Mapping[str, object]) -> bytes:
    return _native.write_frames((_header(about),))


def encode(batch: Batch, about: Mapping[str, object]) -> bytes:
    """A batch's file. Every frame is a whole request, so damage to one costs no other."""
    frames = [_header(about)]
    for piece in batch.request.split(FRAME_BYTES):
        if batch.tenant:
            frames.append((Kind.TENANT, 0, encode_tenant(batch.tenant)))
        frames.append((Kind.REQUEST, batch.priority, piece.data))
    return _native.write_frames(tuple(frames))


def _first_frame(path: str, wanted: Kind) -> bytes:
    """The body of a frame near a file's start. Empty if it is lost."""
    with contextlib.suppress(OSError):
        frames, _ = _native.read_frames(host.read(path, FRAME_BYTES))
        return next((body for _, kind, _, _, body in frames if kind == wanted), b"")
    return b""


def header(path: str) -> dict[str, str]:
    """`Contents.about`, without reading the records."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(_first_frame(path, Kind.HEADER)))
    return {}


def begun(ring: str) -> int:
    """When a ring's file was last taken into use, which orders it among the others. 0 if that is lost."""
    return int.from_bytes(_first_frame(ring, Kind.BEGUN), "little")


class Contents(NamedTuple):
    about: dict[str, str]
    """The header: signal, endpoint, service and a dead letter's reason. Empty if it is damaged."""
    batches: list[Batch]  # one for each priority and tenant: so at most one from a batch's file
    damaged: bool


def read(signal: Signal, path: str, created: int = 0) -> Contents:
    """Every whole, unsettled record in a batch's file or a ring's. Raises OSError."""
    return parse(signal, host.read(path), Name.parse(os.path.basename(path)), created)


def read_if_sound(path: str) -> bytes | None:
    """None for a file that can never be read. Raises OSError for one that cannot be read now."""
    try:
        return host.read(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EIO, errno.EISDIR):
            raise
        return None


def parse(signal: Signal, data: bytes, name: Name | None, created: int = 0) -> Contents:
    frames, damaged = _native.read_frames(data)
    if name:  # a process may die before it sizes a new ring's file
        damaged += 0 < len(data) < name.size and bool(frames)
    ring = _native.Ring(_native.Notifier(), max_bytes=sys.maxsize, max_items=sys.maxsize)
    about: dict[str, str] = {}
    resources: dict[int, bytes] = {}
    parents = {(Kind.REQUEST.value, 0): ring.resource_scope(b"", None)}
    known: dict[tuple[bytes, bytes | None], _native.ResourceScope] = {}

    def shared(head: bytes, scope: bytes | None) -> _native.ResourceScope:
        return known.setdefault((head, scope), ring.resource_scope(head, scope))

    for offset, kind, parent, priority, body in frames:
        try:
            if kind == Kind.HEADER:
                about = dict(json.loads(body))
            elif kind == Kind.RESOURCE:
                resources[offset] = body
            elif kind == Kind.SCOPE:
                parents[Kind.RECORD, offset] = shared(resources[parent], body)
            elif kind == Kind.TENANT:
                parents[Kind.REQUEST, offset] = shared(encode_tenant(decode_tenant(body)), None)
            elif kind != Kind.BEGUN:
                count = 1 if kind == Kind.RECORD else sum(_native.survey(signal, body))
                ring.append(parents[kind, parent], body, count, priority, True)
        except (KeyError, ValueError, TypeError, RecursionError):  # it or its parent makes no sense
            damaged += len(body) + 1
    chunk = ring.take(sys.maxsize, sys.maxsize, True)
    return Contents(about, batches_of(signal, chunk, created, by_priority=True), damaged > 0)


def batch_name(batch: Batch, data: bytes) -> Name:
    return Name.new("batch", len(data), batch.created, batch.offset, batch.priority, batch.count)
