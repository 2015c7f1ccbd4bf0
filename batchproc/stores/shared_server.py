"""Talking to the server of a shared store, whichever kind it is.

Every transition is one request, which the server performs atomically and by its own clock. A request is a
JSON object, with payloads beside it. Every reply carries the queue's totals, so a store need not ask.
"""

import contextlib
import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol
from urllib.parse import unquote

from batchproc.host import clock, diagnostics
from batchproc.host.threads import Latch, Mutex, spawn
from batchproc.otlp.payloads import Encoded
from batchproc.signals import Signal
from batchproc.stores.contract import UNSERVED, Batch, Observer, StoreError
from batchproc.stores.sealing import decode_tenant, encode_tenant

VERSION = 1
CALL_SECONDS = 5
"""The longest wait for any answer. After one such wait, calls fail at once until the server is back."""
POLL_SECONDS = 1.0
LISTEN_SECONDS = 0.25
ABANDONED_SECONDS = 60
KEEPALIVE_SECONDS = 30
"""Of silence before a TCP keepalive, without which a NAT or load balancer forgets an idle connection."""
REACH = 256
"""The most batches that one request joins, lists or removes, since the server does nothing else meanwhile."""

_KINDS = {"redis": "redis", "rediss": "redis", "postgresql": "postgres", "postgres": "postgres"}

Reply = dict[str, Any]
Purpose = Literal["serve", "check", "operate"]
"""Only "serve" creates the store. An operator may drain a server that is unfit to take more."""


class StoreUnavailable(StoreError):
    """The server does not answer, or cannot take data now. That can pass with no change to our settings."""


class Watched(Protocol):
    """An open store, as the thread that watches the server sees it."""

    queue: str
    observer: Observer
    ready: Callable[[], None]

    def poll(self) -> bool: ...


class Location(NamedTuple):
    url: str  # for the client library, so without our own parameter
    prefix: str
    shown: str
    secrets: tuple[str, ...]


def locate(scheme: str, rest: str) -> Location:
    match = re.fullmatch(r"(?:([^@/?#]*)@)?([^@?#]*)(?:\?([^@#]*))?", rest)
    if match is None:  # part of a password could be taken for the host, and shown
        raise StoreError(f"the {scheme}:// URL is ambiguous; percent-encode any @, /, ? or # in its password")
    pairs = [pair.partition("=") for pair in (match[3] or "").split("&") if pair]
    prefix = next((unquote(value) for name, _, value in pairs if name == "prefix"), "batchproc")
    if not re.fullmatch(r"[\w.:{}-]{1,63}", prefix, re.ASCII):
        raise StoreError(
            f"the {scheme}:// URL's prefix must be 1 to 63 letters, digits or any of _ . : - {{ }}"
        )
    query = "&".join("".join(pair) for pair in pairs if pair[0] != "prefix")
    secrets = [(match[1] or "").partition(":")[2], *(value for name, _, value in pairs if "password" in name)]
    return Location(
        f"{scheme}://{rest.partition('?')[0]}{'?' * bool(query)}{query}",
        prefix,
        f"{scheme}://{match[2]}" + f"?prefix={prefix}" * (prefix != "batchproc"),
        tuple(form for secret in secrets if secret for form in (secret, unquote(secret))),
    )


def connect(url: str, purpose: Purpose = "serve") -> "Server":
    """Raises `StoreUnavailable` if a later try may succeed, or `StoreError` for a mistake in the settings."""
    scheme, _, rest = url.strip().partition("://")
    if (kind := _KINDS.get(scheme := scheme.lower())) is None:
        known = ", ".join(f"{name}://" for name in _KINDS)
        raise StoreError(f"there is no kind of store called {diagnostics.printable(scheme)}://; use {known}")
    try:
        module = import_module(f"batchproc.stores.{kind}")
    except ImportError as error:
        raise StoreError(f'a {scheme}:// store needs the "{kind}" extra of batchproc: {error}') from None
    server: Server = module.SERVER(locate(scheme, rest))
    server.reconnect(purpose)
    return server


class Server(ABC):
    """One process's connections to a server, and the thread that watches it for all our open stores.

    `_mutex` guards `_stores` and `_watcher`. Any thread may set `failure`, and only a reconnect clears it.
    """

    errors: tuple[type[Exception], ...]  # what the client library raises

    def __init__(self, location: Location) -> None:
        self.location = location
        self.promise = ""  # what an acknowledgement is worth, given the server's settings
        self.failure: str | None = None
        self._sender = os.urandom(8).hex()
        self._mutex = Mutex()
        self._stores: tuple[Watched, ...] = ()
        self._watcher: Latch | None = None
        self._log = diagnostics.Throttle()

    @abstractmethod
    def _connect(self, purpose: Purpose) -> str:
        """Check the server and its format, and listen for notifications. Returns the promise."""

    @abstractmethod
    def _exchange(self, queue: str, request: str, payloads: Sequence[bytes]) -> tuple[Reply, bytes]: ...

    @abstractmethod
    def _notifications(self, seconds: float) -> Iterable[str]:
        """Wait that long at most, for one or more."""

    @abstractmethod
    def _is_full(self, error: Exception) -> bool: ...

    @abstractmethod
    def _is_mistake(self, error: Exception) -> bool:
        """Whether the client library's error shows a wrong URL, login or privilege, rather than an outage."""

    @abstractmethod
    def disconnect(self) -> None:
        """Close every connection that is not in use."""

    def _check_version(self, version: str | None, purpose: Purpose) -> None:
        if version is None and purpose != "check":
            raise StoreError("no daemon has stored anything there")
        if version not in (None, str(VERSION)):
            raise StoreError(
                f"it holds format {version}, and this batchproc knows only {VERSION}; "
                "use the fleet's version, or another ?prefix="
            )

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except self.errors + (StoreError, OSError) as error:  # noqa: RUF005
            cause = " ".join(str(error).split()) or type(error).__name__
            for secret in self.location.secrets:
                cause = cause.replace(secret, "***")
            text = diagnostics.printable(f"cannot use {self.location.shown}: {cause}", 500)
            if not self._is_full(error):  # a full server must still be drained
                self.failure = text
            if isinstance(error, StoreError):
                mistake = not isinstance(error, StoreUnavailable)
            else:
                mistake = self._is_mistake(error)
            raise (StoreError if mistake else StoreUnavailable)(text) from None

    def reconnect(self, purpose: Purpose = "serve") -> None:
        self.disconnect()
        try:
            with self._guard():
                self.promise = self._connect(purpose)
        except StoreError:
            self.disconnect()
            raise
        self.failure = None

    def call(self, queue: str, operation: str, payloads: Sequence[bytes] = (), **request: Any) -> Reply:
        """The reply's "payload" is that of all its "batches", joined."""
        if failure := self.failure:
            raise StoreError(failure)
        ordered = queue.startswith(Signal.METRICS.label)
        request.update(queue=queue, operation=operation, ordered=ordered, sender=self._sender, reach=REACH)
        with self._guard():
            reply, payload = self._exchange(queue, json.dumps(request, ensure_ascii=False), payloads)
        reply["payload"] = payload
        return reply

    def queues(self) -> dict[str, dict[str, Any]]:
        """What each queue's daemons last said about it."""
        return {name: json.loads(about) for name, about in self.call("", "queues")["queues"].items()}

    def metas(self, queue: str) -> Iterator[Reply]:
        """Each of the queue's batches once, without its payload."""
        seen: set[str] = set()
        position: dict[str, Any] = {}
        while True:
            reply = self.call(queue, "list", **position)
            yield from (meta for meta in reply["batches"] if meta["id"] not in seen)
            seen.update(meta["id"] for meta in reply["batches"])
            if not reply.get("cursor"):
                return
            position = {"cursor": reply["cursor"]}

    def read(self, queue: str, batch_id: str) -> Batch | None:
        return batch_in(queue, self.call(queue, "read", id=batch_id))

    def watch(self, store: Watched) -> None:
        with self._mutex:
            self._stores += (store,)
            self._watcher = self._watcher or spawn("batchproc-store", self._watch)

    def forget(self, store: Watched) -> None:
        with self._mutex:
            self._stores = tuple(other for other in self._stores if other is not store)

    def _watch(self) -> None:
        poll_at, sweep_at = 0.0, clock.monotonic() + ABANDONED_SECONDS
        while True:
            with self._mutex:
                if not (stores := self._stores):
                    self._watcher = None
                    self.disconnect()
                    return
            try:
                if self.failure:
                    self._log.warn("down", f"{self.failure}; clients are told to retry meanwhile")
                    self.reconnect()
                    self._log.warn("up", f"{self.location.shown} answers again")
                    poll_at = 0.0
                if clock.monotonic() >= poll_at:
                    has_more = [store.poll() for store in stores]
                    poll_at = clock.monotonic() + POLL_SECONDS * (not any(has_more))
                if clock.monotonic() >= sweep_at:
                    sweep_at = clock.monotonic() + ABANDONED_SECONDS
                    self.sweep(stores[0].observer)
                with self._guard():
                    heard = set(self._notifications(min(max(poll_at - clock.monotonic(), 0), LISTEN_SECONDS)))
                queues = {line.partition(" ")[0] for line in heard if not line.endswith(self._sender)}
                for store in stores:
                    if store.queue in queues:
                        store.ready()
            except Exception as error:  # nothing else would reconnect
                self.failure = self.failure or f"cannot use {self.location.shown}: {type(error).__name__}"
                Latch().wait(clock.monotonic() + LISTEN_SECONDS)

    def sweep(self, observer: Observer, idle: float = ABANDONED_SECONDS) -> None:
        """Apply their own limits to the queues that no daemon has tidied for *idle* seconds, and say so."""
        for queue, about in self.queues().items():
            reply: Reply = {"more": True}
            while reply.get("more"):
                reply = self.call(queue, "tidy", **tidying(about, idle))
                if reply.get("expired"):
                    observer.cleared(reply["expired"], "expired", UNSERVED)
                if reply.get("discarded"):
                    observer.discarded(reply["discarded"])
            if "expired" in reply and reply["size"]:  # the turn was ours, so nobody else is taking it
                line = (
                    f"no daemon serves the queue {queue}, so its {reply['size']} bytes for "
                    f"{about['endpoint']} will expire unless `batchproc spool replay` sends them"
                )
                self._log.warn(queue, diagnostics.printable(line, 1000))


def tidying(about: dict[str, Any], idle: float = 0, used: int = 0) -> dict[str, Any]:
    """Dead letters have the room that the *used* bytes of live data leave."""
    return {
        "about": json.dumps(about),
        "max_age": about["max_age_millis"],
        "max_dead_bytes": max(about["max_bytes"] - used, 0),
        "millis": int(POLL_SECONDS * 900),
        "overdue": int(idle * 1000),
    }


def queue_name(signal: Signal, identity: bytes, prefix: str) -> str:
    """The identity holds credentials, and a server may forget a random salt, so the digest is slow."""
    key = hashlib.pbkdf2_hmac("sha256", identity, f"batchproc {prefix} {signal.label}".encode(), 50_000, 16)
    return f"{signal.label}-{key.hex()}"


def signal_of(queue: str) -> Signal:
    return Signal[queue.partition("-")[0].upper()]


def place_of(batch_id: str) -> tuple[int, int]:
    """When it was created, by the server's clock, and its offset."""
    return int(batch_id[:20]), int(batch_id[21:31])


def meta_of(batch: Batch, created: int) -> dict[str, Any]:
    """What the server keeps beside a new batch's payload."""
    return {
        "id": f"{created:020d}-{batch.offset:010d}-{os.urandom(8).hex()}",
        "lane": batch.priority,
        "count": batch.count,
        "size": batch.size,
        "attempts": batch.attempts,
        "tenant": encode_tenant(batch.tenant).decode(),
    }


def batch_in(queue: str, reply: Reply) -> Batch | None:
    """The reply's batches as one."""
    if not (metas := reply["batches"]):
        return None
    first = metas[0]
    return Batch(
        Encoded.of(signal_of(queue), reply["payload"], sum(meta["count"] for meta in metas)),
        first["lane"],
        *place_of(first["id"]),
        tenant=decode_tenant(first["tenant"].encode()),
        attempts=first["attempts"],
        expiries=first["expiries"],
    )
