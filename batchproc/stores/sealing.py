"""Turning the ring's records into batches."""

import json
from collections.abc import Iterator
from functools import partial

from batchproc._native import Chunk
from batchproc.otlp.sender import Tenant
from batchproc.stores.contract import Batch, Hold

# The export requests of all three signals share these: a list of resources, each with a list of scopes.
_RESOURCES, _SCOPES = 1, 2


def encode_tenant(tenant: Tenant) -> bytes:
    return json.dumps(tenant).encode() if tenant else b""


def decode_tenant(data: bytes) -> Tenant:
    return tuple((name, value) for name, value in json.loads(data)) if data else ()


def _field_start(number: int, length: int) -> bytes:
    start = [number << 3 | 2]
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes((*start, length))


class _Draft:
    """One request: a layout of envelopes and of the chunk's groups of records."""

    def __init__(self, lane: int) -> None:
        self.lane = lane
        self.count = 0
        self.requests: list[bytes | int] = []
        self.resources: dict[bytes, list[tuple[bytes, int, int]]] = {}

    def layout(self) -> tuple[bytes | int, ...]:
        parts = self.requests
        for resource, scopes in self.resources.items():
            inner: list[bytes | int] = []
            length = len(resource)
            for scope, group, size in scopes:
                envelope = _field_start(_SCOPES, len(scope) + size) + scope
                inner += (envelope, group)
                length += len(envelope) + size
            parts += (_field_start(_RESOURCES, length), resource, *inner)
        return tuple(parts)


def _drafts_of(chunk: Chunk, by_lane: bool) -> dict[tuple[bytes, int], _Draft]:
    drafts: dict[tuple[bytes, int], _Draft] = {}
    for group, (head, scope, lane, count, size) in enumerate(chunk.groups()):
        if not (count or size):  # all were damaged
            continue
        key = (head if scope is None else b"", lane if by_lane else 0)
        draft = drafts.get(key) or drafts.setdefault(key, _Draft(lane))
        draft.lane = max(draft.lane, lane)
        draft.count += count
        if scope is None:
            draft.requests.append(group)
        else:
            draft.resources.setdefault(head, []).append((scope, group, size))
    return drafts


def batches_of(chunk: Chunk, *, by_lane: bool, created: int, ticket: int | None) -> Iterator[Batch]:
    """One batch for each tenant, and for each lane if the chunk was taken by lane.

    A batch of mixed lanes is filed under the lowest. Records in a mapped file stay there, held by the batch.
    """
    while True:
        drafts = _drafts_of(chunk, by_lane)
        layouts = [draft.layout() for draft in drafts.values()]
        payloads = [chunk.render(layout) for layout in layouts]
        if not chunk.discard_damaged():  # after the copy, since a file can be truncated at any moment
            break
    for ((tenant, _), draft), layout, payload in zip(drafts.items(), layouts, payloads, strict=True):
        batch = Batch(payload, draft.count, len(payload), draft.lane, created, ticket=ticket)
        batch.tenant = decode_tenant(tenant)
        if chunk.mapped:
            batch.hold = Hold(partial(chunk.release, layout))
        else:
            chunk.release(layout)
        yield batch
