"""Redis or Valkey as a shared store's server. redis.lua does the work."""

import contextlib
import json
import re
import socket
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from batchproc.stores import shared_server as shared
from batchproc.stores.contract import StoreError
from batchproc.stores.shared_server import CALL_SECONDS, Location, Purpose, Reply, Server, StoreUnavailable

_KEYS = ("state", "metas", "payloads", "delayed", "leased", "dead", "lane0", "lane1", "lane2")
_KEEPALIVE = {socket.TCP_KEEPIDLE: shared.KEEPALIVE_SECONDS} if hasattr(socket, "TCP_KEEPIDLE") else {}
_WRITE_NOTHING = "return redis.call('HDEL', KEYS[1], '')"
"""A script that counts as a write, though no queue has that name. Even a full server runs it."""
_MISTAKE = re.compile(
    "NOAUTH|NOPERM|WRONGPASS|password|no permissions|can't run this command|unknown command"
    "|DB index|not allowed in cluster mode|certificate|No such file"
)


class RedisServer(Server):
    errors = (redis.RedisError, TypeError)  # the second for an unknown parameter in the URL

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        prefix = location.prefix
        self._prefix = prefix if re.match(r"[^{]*\{[^}]+\}", prefix) else f"{{{prefix}}}"
        self._queues = f"{self._prefix}:queues"
        try:
            self._client: Any = redis.Redis.from_url(
                location.url,
                socket_timeout=CALL_SECONDS,
                socket_connect_timeout=CALL_SECONDS,
                socket_keepalive=True,
                socket_keepalive_options=_KEEPALIVE,
                # The server or a proxy may have closed an idle connection. A timeout is not tried again.
                retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
            )
        except ValueError:  # its text may quote the URL
            raise StoreError("a Redis URL is redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE]") from None
        # An application's URL often has this, and payloads are not text.
        self._client.connection_pool.connection_kwargs.pop("decode_responses", None)
        self._script = self._client.register_script(files(__package__).joinpath("redis.lua").read_bytes())
        self._listener: Any = None

    def _connect(self, purpose: Purpose) -> str:
        info, format_key = self._info(), f"{self._prefix}:format"
        policy = info.get("maxmemory_policy") or self._config("maxmemory-policy") or ""
        if purpose != "operate" and policy.startswith("allkeys"):  # volatile-* spares keys with no expiry
            raise StoreError(
                f"its maxmemory-policy, {policy}, could discard the backlog; set it to noeviction"
            )
        if purpose != "operate" and (info.get("role") == "slave" or not self._is_writable()):
            raise StoreUnavailable("it is a read-only replica; give the address of the primary")
        if purpose == "serve" and not self._client.exists(format_key):
            self._client.set(format_key, shared.VERSION, nx=True)
        version = self._client.get(format_key)
        self._check_version(version and version.decode(errors="replace"), purpose)
        if purpose == "serve":
            self._listener = self._client.pubsub(ignore_subscribe_messages=True)
            self._listener.subscribe(self._queues)
            self._listener.get_message(timeout=CALL_SECONDS)
        unchecked = "" if policy else "; its maxmemory-policy cannot be read, and must not be allkeys-*"
        return self._promise(info) + unchecked

    def _info(self) -> dict[str, Any]:
        with contextlib.suppress(redis.ResponseError):  # an ACL may deny INFO, which is in @dangerous
            return dict(self._client.info())
        return {}

    def _config(self, name: str) -> str | None:
        with contextlib.suppress(redis.ResponseError):  # managed servers forbid CONFIG
            value: str | None = self._client.config_get(name).get(name)
            return value
        return None

    def _is_writable(self) -> bool:
        """Raises if the user may not run scripts on our keys."""
        try:
            self._client.register_script(_WRITE_NOTHING)([self._queues])
        except redis.ResponseError as error:
            if "read only" not in str(error):
                raise
            return False
        return True

    def _promise(self, info: dict[str, Any]) -> str:
        appends = info.get("aof_enabled", {"yes": 1, "no": 0}.get(self._config("appendonly") or ""))
        if appends is None:
            return "INFO and CONFIG are denied, so what Redis loses in a restart is unknown"
        if not appends:
            return "appendonly is off, so if Redis restarts it loses all acknowledged since its last snapshot"
        sync = self._config("appendfsync")
        if sync == "always":
            return "appendfsync is always, so acknowledged data is on the disk of the Redis host"
        lost = "second or two" if sync == "everysec" else "half minute"
        return f"appendfsync is {sync or 'unknown'}, so if the Redis host fails it can lose the last {lost}"

    def _exchange(self, queue: str, request: str, payloads: Sequence[bytes]) -> tuple[Reply, bytes]:
        keys = [self._queues, *(f"{self._prefix}:{queue}:{key}" for key in _KEYS)]
        reply, *found = self._script(keys, [request, *payloads])
        return json.loads(reply), b"".join(found)

    def _notifications(self, seconds: float) -> Iterable[str]:
        message = self._listener.get_message(timeout=seconds)
        return [message["data"].decode(errors="replace")] if message else []

    def _is_full(self, error: Exception) -> bool:
        return isinstance(error, redis.ResponseError) and "'maxmemory'" in str(error)

    def _is_mistake(self, error: Exception) -> bool:
        kinds = TypeError, redis.AuthenticationError, redis.exceptions.NoPermissionError
        return isinstance(error, kinds) or bool(_MISTAKE.search(str(error)))

    def disconnect(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()
        self._client.connection_pool.disconnect(inuse_connections=False)


SERVER = RedisServer
