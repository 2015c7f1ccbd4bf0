"""The store that many daemons share, on any `Server`. docs/stored-formats.md is the specification."""

import contextlib
import json
import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from batchproc.host import clock, diagnostics
from batchproc.host.threads import Mutex
from batchproc.otlp.signals import Signal
from batchproc.stores.contract import (
    Batch,
    DeadLetter,
    Observer,
    Pick,
    Store,
    StoreError,
    Usage,
)
from batchproc.stores.shared_server import (
    POLL_SECONDS,
    Reply,
    Server,
    batch_in,
    meta_of,
    place_of,
    queue_name,
    tidying,
)

JOINED_BYTES = 1 << 20
MOST_KEPT_APART = 4096


class LeaseLost(StoreError):
    """A settlement came too late, and was ignored."""


class SharedStore(Store):
    """One signal's queue for one destination. A leased batch's receipt is its ids and its lease's token.

    It never sheds, since a client was told that every batch in it is safe: when full, it has no room.
    """

    shared = True

    def __init__(
        self,
        server: Server,
        signal: Signal,
        identity: bytes,
        about: dict[str, str],
        *,
        max_bytes: int,
        max_age: float,
        lease_seconds: float,
    ) -> None:
        self.server = server
        self.queue = queue_name(signal, identity, server.location.prefix)
        self._ordered = signal is Signal.METRICS
        self._max_bytes = max_bytes
        self._about = {**about, "max_bytes": max_bytes, "max_age_millis": int(min(max_age * 1000, 1e13))}
        self._lease_millis = int(min(lease_seconds * 1000, 1e12))
        self._mutex = Mutex()
        self._asked_at = -math.inf
        self._usage = Usage(0, 0, 0, 0, 0, None)
        self._due_at = math.inf
        self._clock = 0
        """The server's clock, less our monotonic one."""
        self._skew = 0
        self._delivered: deque[dict[str, Any]] = deque()
        """Acknowledgements that the server may have missed."""
        self._apart: dict[str, Any] = {}
        """By id, the histories of the batches that we split or saw fail. They must not be joined again."""
        self._joins = True

    def open(self, observer: Observer, ready: Callable[[], None]) -> None:
        super().open(observer, ready)
        self.ready = ready
        with contextlib.suppress(StoreError):
            self._call("read", id="")
        self.server.watch(self)

    @property
    def location(self) -> str:
        return self.server.location.shown

    def _call(self, operation: str, payloads: Sequence[bytes] = (), **request: Any) -> Reply:
        asked_at = clock.monotonic()
        reply = self.server.call(self.queue, operation, payloads, **request)
        with self._mutex:
            now = clock.monotonic()
            if now - asked_at < 0.5 or not self._clock:
                self._clock = int(reply["now"]) - int(clock.monotonic() * 1e9)
            if asked_at >= self._asked_at:
                self._asked_at = asked_at
                oldest = place_of(reply["oldest"])[0] - self._to_server(0) if reply.get("oldest") else None
                self._usage = Usage(reply["waiting"], reply["size"], 0, 0, reply["lowest"], oldest)
                self._due_at = math.inf if reply.get("due_in") is None else now + reply["due_in"] / 1000
        return reply

    def _to_server(self, moment: int) -> int:
        """A time on our clock, as one on the server's. The correction is steady, so that order is kept."""
        skew = self._clock + int(clock.monotonic() * 1e9) - clock.time_ns()
        if abs(skew - self._skew) > 1e9:
            self._skew = skew
        return moment + self._skew

    def put(self, batch: Batch, reason: str | None = None) -> None:
        if batch.receipt is None:  # a second try keeps the id, in case the first took effect
            # Metrics go in the order that the fleet accepted them, which only the server's clock can tell.
            asks = self._ordered or not self._clock
            created = int(self._call("read", id="")["now"]) if asks else self._to_server(batch.created)
            batch.receipt = meta_of(batch, max(created, 0))
        dead = {"reason": reason} if reason else {}
        self._call("put", [batch.payload], batches=[batch.receipt], about=json.dumps(self._about), **dead)
        batch.receipt = None

    def put_dead(self, batch: Batch, reason: str) -> bool:
        self.put(batch, reason)
        return True

    def lease(self, pick: Pick) -> Batch | None:
        batch = self._lease(pick if self._joins else pick._replace(most_bytes=0))
        if batch and len(ids := batch.receipt["ids"]) > 1 and any(one in self._apart for one in ids):
            self._settle("release", batch, batches=[], millis=0)
            batch = self._lease(pick._replace(most_bytes=0))
        if batch:
            first = batch.receipt["ids"][0]
            self._joins, batch.history = first not in self._apart, self._apart.get(first)
        return batch

    def _lease(self, pick: Pick) -> Batch | None:
        token = os.urandom(8).hex()
        reply = self._call(
            "lease",
            token=token,
            millis=self._lease_millis,
            since=f"{max(self._to_server(pick.since), 0):020d}" if pick.since else "0",
            any_lane=pick.any_lane,
            early=False,  # version 1 of the PostgreSQL schema reads it
            most_bytes=min(pick.most_bytes, JOINED_BYTES),
            most_items=min(pick.most_items, JOINED_BYTES),
        )
        if batch := batch_in(reply):
            batch.receipt = {"ids": [meta["id"] for meta in reply["batches"]], "token": token}
        return batch

    def due_in(self) -> float:
        """Never quite zero: what is due may be in the middle of being leased by another daemon."""
        return max(self._due_at - clock.monotonic(), 0.01)

    def _settle(self, operation: str, batch: Batch, payloads: Sequence[bytes] = (), **request: Any) -> None:
        if self._call(operation, payloads, **batch.receipt, **request).get("fenced"):
            raise LeaseLost(f"a lease in {self.location} ran out first, so its data may be delivered twice")

    def acknowledge(self, batch: Batch) -> None:
        try:
            self._settle("acknowledge", batch)
        except StoreError as error:
            if not isinstance(error, LeaseLost):
                self._delivered.append(batch.receipt)
            raise

    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        ids = batch.receipt["ids"]
        # Each lease steps over every delayed batch, so a failing source's backlog is joined as it waits.
        held_back = batch.group is not None and delay > 0 and not batch.history
        if (batch.history or held_back) and len(ids) > 1 and not parts:
            parts = (batch,)
        metas = [meta_of(part, batch.created) for part in parts]
        with self._mutex:
            if held_back:
                self._apart.pop(ids[0], None)
            elif parts:
                self._apart |= {meta["id"]: part.history for meta, part in zip(metas, parts, strict=True)}
            elif batch.history:
                self._apart[ids[0]] = batch.history
            while len(self._apart) > MOST_KEPT_APART:  # the oldest have long been settled
                del self._apart[next(iter(self._apart))]
        self._settle(
            "release",
            batch,
            [part.payload for part in parts],
            batches=metas,
            millis=math.ceil(delay * 1000),
            attempts=batch.attempts,
        )

    def bury(self, batch: Batch, reason: str) -> None:
        self._settle("bury", batch, reason=diagnostics.printable(reason, 1000), attempts=batch.attempts)

    def dead_letters(self) -> list[DeadLetter]:
        reasons = {meta["id"]: meta["reason"] for meta in self.server.metas(self.queue) if meta.get("reason")}
        batches = ((self.server.read(self.queue, one), reason) for one, reason in sorted(reasons.items()))
        return [DeadLetter(batch, reason) for batch, reason in batches if batch]

    def lease_to_shed(self, *, in_memory: bool) -> None:
        return None

    def expire(self, before: int) -> list[Batch]:
        """*before* is by our clock, which could cost the fleet its backlog. `poll` goes by the server's."""
        return []

    def poll(self) -> bool:
        """Take the fleet's turn at housekeeping, if one is due. Returns whether more is due at once."""
        while self._delivered:
            self._call("acknowledge", **self._delivered[0])
            self._delivered.popleft()
        reply = self._call("tidy", **tidying(self._about, used=self._usage.size))
        if expired := reply.get("expired"):
            self.observer.recovered(expired)
            self.observer.dropped(Batch(None, expired, 0, 0, 0), "expired")
        if reply.get("discarded"):
            self.observer.discarded(reply["discarded"])
        if self.due_in() < POLL_SECONDS:
            self.ready()
        return bool(reply.get("more"))

    def maintain(self) -> float:
        """The pipeline's figures follow the fleet's, even while this process is idle."""
        return POLL_SECONDS

    def usage(self) -> Usage:
        return self._usage

    def has_room(self, size: int) -> bool:
        return self.server.failure is None and self._usage.size + size <= self._max_bytes

    def close(self) -> None:
        self.server.forget(self)
