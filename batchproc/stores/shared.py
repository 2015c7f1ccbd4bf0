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
from batchproc.signals import Signal
from batchproc.stores import shared_server
from batchproc.stores.contract import Batch, Observer, Pick, Store, StoreError, Usage, Victim
from batchproc.stores.shared_server import POLL_SECONDS, Reply, Server, meta_of, place_of

JOINED_BYTES = 1 << 20
MOST_KEPT_APART = 4096
MOST_GATHER_SECONDS, GATHER_BYTES, GATHER_RECORDS = 0.2, 128 << 10, 512
DUE_SPREAD = 0.05
"""The server dates each release by itself, so for this long it may offer a later batch before an earlier."""
IN_ORDER = "in order"
"""Every leased batch's `group`. The server has no groups, and offers a source's batches oldest first."""


class LeaseLost(StoreError):
    """A settlement came too late, and was ignored."""


class SharedStore(Store):
    """One signal's queue for one destination. A leased batch's handle is its ids and its lease's token.

    A batch is handed over to the fleet when it is put or released, and borrowed back when it is leased.
    It never sheds, since a client was told that every batch in it is safe: when full, it has no room.
    `_mutex` guards the fields, but `_usage`, `_due_at`, `_skew` and `_delivered` also have atomic uses.
    """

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
        gather_seconds: float = 0.0,
    ) -> None:
        """After a small batch, workers wait *gather_seconds* so that the following ones can be joined."""
        self.server = server
        self._gather_seconds = min(gather_seconds, MOST_GATHER_SECONDS)
        self.queue = shared_server.queue_name(signal, identity, server.location.prefix)
        self._ordered = signal is Signal.METRICS
        self._max_bytes = max_bytes
        self._about = {**about, "max_bytes": max_bytes, "max_age_millis": int(min(max_age * 1000, 1e13))}
        self._lease_millis = int(min(lease_seconds * 1000, 1e12))
        self._mutex = Mutex()
        self._asked_at = -math.inf
        self._usage = Usage(0, 0, 0, 0, 0, None)
        self._due_at = math.inf
        self._clock = 0  # the server's clock, less our monotonic one
        self._skew = 0
        self._delivered: deque[dict[str, Any]] = deque()  # acknowledgements that the server may have missed
        self._apart: dict[str, Any] = {}
        """By id, the histories of the batches that we split or saw fail. They must not be joined again."""
        self._joins = True
        self._gather_until = 0.0
        self._held_until: set[float] = set()  # when the backlogs of failing sources fall due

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

    def put(self, batch: Batch, dead_reason: str | None = None) -> None:
        if batch.handle is None:  # a second try keeps the id, in case the first took effect
            # Metrics go in the order that the fleet accepted them, which only the server's clock can tell.
            asks = self._ordered or not self._clock
            created = int(self._call("read", id="")["now"]) if asks else self._to_server(batch.created)
            batch.handle = meta_of(batch, max(created, 0))
        dead = {"reason": dead_reason} if dead_reason else {}
        self._call("put", [batch.request.data], batches=[batch.handle], about=json.dumps(self._about), **dead)
        batch.handle = None
        if not dead:
            self.observer.handed_over(batch)

    def lease(self, pick: Pick | Victim) -> Batch | None:
        if isinstance(pick, Victim) or self._pause(gathers=not pick.flush_pending) > 0:
            return None
        with self._mutex:
            joins = self._joins
        batch = self._lease(pick if joins else pick._replace(most_bytes=0))
        with self._mutex:
            ids = batch.handle["ids"] if batch else ()
            wrongly_joined = len(ids) > 1 and any(one in self._apart for one in ids)
        if batch and wrongly_joined:
            self._settle("release", batch, batches=[], millis=0)
            batch = self._lease(pick._replace(most_bytes=0))
        if batch:
            with self._mutex:
                first = batch.handle["ids"][0]
                self._joins, batch.history = first not in self._apart, self._apart.get(first)
                if not self._usage.batches and batch.count < min(pick.most_items, GATHER_RECORDS):
                    self._gather_until = clock.monotonic() + self._gather_seconds
            batch.group = IN_ORDER
            self.observer.borrowed(batch.count)
        return batch

    def _pause(self, *, gathers: bool) -> float:
        """Seconds for which leasing now would give needlessly small batches, or a source's out of order."""
        now = clock.monotonic()
        with self._mutex:
            self._held_until = {due for due in self._held_until if now < due + DUE_SPREAD}
            ends = [due + DUE_SPREAD for due in self._held_until if due <= now]
            if gathers and self._usage.size < GATHER_BYTES:
                ends.append(self._gather_until)
        return max(ends, default=now) - now

    def _lease(self, pick: Pick) -> Batch | None:
        token = os.urandom(8).hex()
        reply = self._call(
            "lease",
            token=token,
            millis=self._lease_millis,
            since=f"{max(self._to_server(pick.since), 0):020d}" if pick.since else "0",
            any_lane=pick.any_priority,
            early=False,  # version 1 of the PostgreSQL schema reads it
            most_bytes=min(pick.most_bytes, JOINED_BYTES),
            most_items=min(pick.most_items, JOINED_BYTES),
        )
        if batch := shared_server.batch_in(self.queue, reply):
            batch.handle = {"ids": [meta["id"] for meta in reply["batches"]], "token": token}
        return batch

    def due_in(self) -> float:
        """Never quite zero: what is due may be in the middle of being leased by another daemon."""
        return max(self._due_at - clock.monotonic(), self._pause(gathers=True), 0.01)

    def _settle(self, operation: str, batch: Batch, payloads: Sequence[bytes] = (), **request: Any) -> None:
        if self._call(operation, payloads, **batch.handle, **request).get("fenced"):
            raise LeaseLost(f"a lease in {self.location} ran out first, so its data may be delivered twice")

    def acknowledge(self, batch: Batch) -> None:
        try:
            self._settle("acknowledge", batch)
        except StoreError as error:
            if not isinstance(error, LeaseLost):
                self._delivered.append(batch.handle)
            raise

    def release(self, batch: Batch, delay: float, parts: Sequence[Batch] = ()) -> None:
        ids = batch.handle["ids"]
        # Each lease steps over every delayed batch, so a failing source's backlog is joined as it waits.
        held_back = batch.group not in (None, IN_ORDER) and delay > 0 and not batch.history
        if (batch.history or held_back) and len(ids) > 1 and not parts:
            parts = (batch,)
        metas = [meta_of(part, batch.created) for part in parts]
        with self._mutex:
            self._gather_until = 0.0
            if batch.group not in (None, IN_ORDER) and delay > 0:
                self._held_until.add(round(clock.monotonic() + delay, 2) - 0.01)
            if held_back:
                self._apart.pop(ids[0], None)
            elif parts:
                self._apart |= {meta["id"]: part.history for meta, part in zip(metas, parts, strict=True)}
            elif batch.history:
                self._apart[ids[0]] = batch.history
            while len(self._apart) > MOST_KEPT_APART:  # the oldest have long been settled
                del self._apart[next(iter(self._apart))]
        payloads, millis = [part.request.data for part in parts], math.ceil(delay * 1000)
        try:
            self._settle("release", batch, payloads, batches=metas, millis=millis, attempts=batch.attempts)
        finally:  # if that failed, the lease runs out
            self.observer.handed_over(batch)

    def dead_letter(self, batch: Batch, reason: str) -> None:
        try:
            self._settle("bury", batch, reason=diagnostics.printable(reason, 1000), attempts=batch.attempts)
        except StoreError:
            self.observer.handed_over(batch)
            raise

    def poll(self) -> bool:
        """Take the fleet's turn at housekeeping, if one is due. Returns whether more is due at once."""
        while self._delivered:
            self._call("acknowledge", **self._delivered[0])
            self._delivered.popleft()
        reply = self._call("tidy", **shared_server.tidying(self._about, used=self._usage.size))
        if expired := reply.get("expired"):
            self.observer.cleared(expired, "expired")
        if reply.get("discarded"):
            self.observer.discarded(reply["discarded"])
        if self.due_in() < POLL_SECONDS:
            self.ready()
        return bool(reply.get("more"))

    def maintain(self) -> float:
        """Expiry is `poll`'s work, by the server's clock. A wrong clock here must not cost the backlog."""
        return POLL_SECONDS

    def usage(self) -> Usage:
        return self._usage

    def has_room(self, size: int) -> bool:
        return self.server.failure is None and self._usage.size + size <= self._max_bytes

    def capacity(self) -> int:
        return self._max_bytes

    def dead_records(self) -> int:
        return sum(meta["count"] for meta in self.server.metas(self.queue) if meta.get("reason"))

    def close(self) -> None:
        self.server.forget(self)
