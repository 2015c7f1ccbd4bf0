"""An operator's view of a shared store."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from batchproc.stores.backlog import Busy, Item, ItemState, Queue
from batchproc.stores.contract import Batch, StoreError
from batchproc.stores.shared_server import connect, meta_of, place_of, queue_name, signal_of

LEASE_MS = 120_000
"""Taking is a lease, so a command that is killed keeps an item from the fleet for this long."""


class SharedBacklog:
    """See `Backlog`. An item is one stored batch, and its handle is the batch's id."""

    def __init__(self, url: str) -> None:
        self._server = connect(url, "operate")
        self._token = os.urandom(8).hex()
        self._taken: set[Item] = set()
        self.location = self._server.location.shown

    def items(self) -> Iterator[Item]:
        for name, about in self._server.queues().items():
            queue = Queue(name, signal_of(name), about["endpoint"], about["service"])
            for meta in self._server.metas(name):
                reason, key, held = meta.get("reason") or "", meta["id"], meta.get("held")
                state = ItemState.DEAD if reason else ItemState.LIVE if held else ItemState.WAITING
                yield Item(key[32:], queue, state, *place_of(key), meta["count"], meta["size"], reason, key)

    def notes(self) -> list[str]:
        """Nothing is passed over: a store in another format is refused whole."""
        return []

    def meant_for(self, queue: Queue, identity: bytes) -> bool:
        return queue.id == queue_name(queue.signal, identity, self._server.location.prefix)

    def read(self, item: Item) -> list[Batch] | None:
        batch = self._server.read(item.queue.id, str(item.handle))
        return [replace(batch, attempts=0, expiries=0)] if batch else None  # a replay starts afresh

    def take(self, item: Item) -> bool:
        reply = self._server.call(item.queue.id, "take", id=item.handle, token=self._token, millis=LEASE_MS)
        if reply.get("busy"):
            raise Busy
        if reply["batches"]:
            self._taken.add(item)
        return bool(reply["batches"])

    def remove(self, item: Item) -> None:
        self._settle(item, "acknowledge")

    def put_back(self, item: Item, rest: Sequence[Batch] = ()) -> None:
        metas = [meta_of(batch, item.created) for batch in rest]
        self._settle(item, "release", [batch.request.data for batch in rest], batches=metas, millis=0)

    def _settle(self, item: Item, operation: str, payloads: Sequence[bytes] = (), **request: Any) -> None:
        """If our lease has run out, the item is the fleet's again, which at worst delivers it twice."""
        self._taken.discard(item)
        self._server.call(item.queue.id, operation, payloads, ids=[item.handle], token=self._token, **request)

    def close(self) -> None:
        with contextlib.suppress(StoreError):
            for item in list(self._taken):
                self.put_back(item)
        self._server.disconnect()
