"""Turning the ring's records into batches."""

import json
from functools import partial

from batchproc._native import Chunk
from batchproc.otlp.payloads import Encoded
from batchproc.otlp.sender import Tenant
from batchproc.signals import Signal
from batchproc.stores.contract import Batch, WalRef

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

    def __init__(self, priority: int) -> None:
        self.priority = priority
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


def _drafts_of(chunk: Chunk, by_priority: bool) -> dict[tuple[bytes, int], _Draft]:
    drafts: dict[tuple[bytes, int], _Draft] = {}
    for group, (head, scope, priority, count, size) in enumerate(chunk.groups()):
        if not (count or size):  # all were damaged
            continue
        key = (head if scope is None else b"", priority if by_priority else 0)
        draft = drafts.get(key) or drafts.setdefault(key, _Draft(priority))
        draft.priority = max(draft.priority, priority)
        draft.count += count
        if scope is None:
            draft.requests.append(group)
        else:
            draft.resources.setdefault(head, []).append((scope, group, size))
    return drafts


def batches_of(
    signal: Signal, chunk: Chunk, created: int, sequence: int | None = None, *, by_priority: bool
) -> list[Batch]:
    """One batch for each tenant, and for each priority if the chunk was taken by priority.

    Records in a mapped segment stay there until their batch drops its `wal_ref`.
    """
    while True:
        drafts = _drafts_of(chunk, by_priority)
        layouts = [draft.layout() for draft in drafts.values()]
        requests = [chunk.render(layout) for layout in layouts]
        if not chunk.discard_damaged():  # after the copy, since a file can be truncated at any moment
            break
    batches = []
    for ((tenant, _), draft), layout, request in zip(drafts.items(), layouts, requests, strict=True):
        payload = Encoded.of(signal, request, draft.count)
        batch = Batch(payload, draft.priority, created, tenant=decode_tenant(tenant), sequence=sequence)
        if chunk.in_files:
            batch.wal_ref = WalRef(partial(chunk.release, layout), trusted=chunk.mapped)
        else:
            chunk.release(layout)
        batches.append(batch)
    return batches
