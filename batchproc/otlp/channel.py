"""OTLP over gRPC, by grpcio with raw bytes. Each worker has its own channel.

"The core" is grpcio's C library. forks.py explains why no channel may be open during a fork.
"""

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc

from batchproc.host import clock
from batchproc.host.threads import Latch, Mutex, spawn
from batchproc.internals.grpcio import ALLOWS_PRECOMPRESSED, expect_precompressed, is_ready, open_channel
from batchproc.otlp import results
from batchproc.otlp.forks import gate, poll
from batchproc.otlp.headers import Headers
from batchproc.otlp.sender import ExportResult
from batchproc.otlp.streams import SocketStream
from batchproc.otlp.target import USER_AGENT, ConnectionExpiry, OtlpTarget, Transport

_DEFAULTS = {
    "grpc.use_local_subchannel_pool": 1,  # the shared pool would hand a new channel an old one's backoff
    "grpc.initial_reconnect_backoff_ms": 100,  # before 1.83, this timer outlives its channel
    "grpc.enable_retries": 0,
    "grpc.enable_channelz": 0,
}
_DIRECT = {"grpc.enable_http_proxy": 0}
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"  # how any HTTP/2 client begins
_FRESH_SECONDS = 1.0
_BROKEN = re.compile("Socket closed|Connection reset|Broken pipe|Stream removed|GOAWAY|failed to connect")


@dataclass(frozen=True, repr=False, eq=False)
class Channels:
    """Makes a target's transports. *credentials* are used if the target has no certificate files."""

    credentials: grpc.ChannelCredentials | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    address: str | None = None  # set when grpcio must resolve the address and choose a proxy by itself
    borrowed: Any = None  # Someone else's channel, which cannot be opened again. Only `cancel` closes it.

    def __call__(self, target: OtlpTarget) -> Transport:
        return _ChannelTransport(target, self)

    def open(self, target: OtlpTarget, pems: tuple[bytes | None, ...] = ()) -> Any:
        url, proxy, headers = target.url, target.proxy, target.headers()
        options: dict[str, Any] = _DEFAULTS | {
            "grpc.primary_user_agent": headers.get("user-agent", USER_AGENT),
            "grpc.min_reconnect_backoff_ms": int(min(target.timeout, 20) * 1000) + 100,  # limits a connect
        }
        if not (address := self.address):
            address = str(url) if url.scheme == "unix" else f"dns:///{(proxy or url).address}"
            options |= _DIRECT  # the target has already applied the proxy variables
            if proxy:
                options |= {"grpc.http_connect_server": url.address, "grpc.default_authority": url.address}
            if proxy and proxy.login:
                options["grpc.http_connect_headers"] = f"proxy-authorization:{proxy.authorization}"
        if "host" in headers:
            options["grpc.default_authority"] = headers["host"]
        credentials = grpc.ssl_channel_credentials(*pems) if pems else self.credentials
        return open_channel(address, credentials, options | dict(self.options), target.compression)


class _ChannelTransport:
    """The worker opens the channel, and a short-lived thread closes it. Any thread may ask for that.

    `_mutex` guards replacing `_released`, so that one close runs at a time. No call starts until it is done.
    """

    def __init__(self, target: OtlpTarget, channels: Channels) -> None:
        # An unfamiliar channel option may change the algorithm that the core announces.
        self.compresses = not ALLOWS_PRECOMPRESSED or bool(target.routing or channels.borrowed)
        self._target, self._channels = target, channels
        self._expiry = ConnectionExpiry(target)
        self._raw_stream = SocketStream()
        self._channel: Any = None
        self._export: Callable[..., bytes]
        self._reached_at = -_FRESH_SECONDS  # when the backend last responded
        self._cancelled = Latch()
        self._mutex = Mutex()
        self.idle = self._released = Latch()
        self.idle.set()

    def exchange(self, headers: Headers, body: Any, deadline: float) -> ExportResult:
        metadata = [
            (name, base64.b64decode(value + b"==") if name.endswith("-bin") else value)
            for name, value in headers.items()
            if name not in ("host", "user-agent")
        ]
        while not self._cancelled.is_set:
            if (now := clock.monotonic()) >= deadline:
                raise TimeoutError
            if not gate.is_open or not self._released.is_set:
                self._cancelled.wait(now + 0.002, exclusive=True)
            elif self._channel is None and now > self._reached_at + _FRESH_SECONDS:
                self._probe(deadline)
            elif result := self._call_inside_gate(metadata, bytes(body), deadline):
                return result
        return results.CANCELLED

    def cancel(self) -> None:
        self._cancelled.set()
        self._raw_stream.cancel()
        self._release()

    def close(self) -> None:
        self.release().wait(clock.monotonic() + 2, exclusive=True)

    def release(self) -> Latch:
        return self.idle if self._channels.borrowed else self._release()

    def _release(self) -> Latch:
        def close() -> None:
            try:
                # The worker may be opening a channel, which it will not use.
                while self._channel or (self._await_idle() and self._channel):
                    # A connect that is cut short would go on without its channel, and keep the core running.
                    poll(lambda: self.idle.is_set or is_ready(self._channel), clock.monotonic() + 1)
                    channel, self._channel = self._channel, None
                    # A spare channel keeps the core running until the cancelled call has left it.
                    with gate.closing(), open_channel("unix:unused", None, _DIRECT, "none"):
                        channel.close()
                        self._await_idle()
            finally:
                gate.holders.discard(self)
                released.set()

        with self._mutex:
            if not self._released.is_set or self not in gate.holders:
                return self._released
            self._released = released = Latch()
        try:
            spawn("batchproc-grpc", close)  # closing blocks, and takes locks that gevent may have patched
        except RuntimeError:
            close()
        return released

    def _await_idle(self) -> bool:
        return self.idle.wait(clock.monotonic() + 1, exclusive=True)

    def _probe(self, deadline: float) -> None:
        """Check that the backend is reachable before the core tries to connect.

        The core cannot abandon a connect, even for a fork, and it reports failed handshakes on stderr.
        """
        target = self._target
        if not self._channels.address and not self._channels.borrowed:
            certificates = target.tls.load() if target.tls else None
            self._raw_stream.deadline = deadline
            try:
                stream: Any = self._raw_stream.connect(target.proxy or target.url)
                if not target.proxy and (certificates or target.url.scheme != "https"):
                    stream = certificates.wrap(stream, target.url.host) if certificates else stream
                    stream.sendall(_PREFACE)
                    if not (reply := stream.makefile("rb").read(4)):
                        raise ConnectionResetError("the connection was closed; is this an HTTP or TLS port?")
                    if reply[3:] != b"\4":  # a server begins with its settings
                        raise results.ProtocolError("the peer does not speak gRPC")
            finally:
                self._raw_stream.disconnect()
        self._reached_at = clock.monotonic()

    def _call_inside_gate(self, metadata: Any, body: bytes, deadline: float) -> ExportResult | None:
        self.idle = Latch()
        gate.holders.add(self)
        try:
            ready = gate.is_open and self._released.is_set and self in gate.holders
            return self._call(metadata, body, deadline) if ready else None
        finally:
            self.idle.set()

    def _call(self, metadata: Any, body: bytes, deadline: float) -> ExportResult | None:
        """None means that the call should be made again, on a new channel."""
        if reused := (channel := self._channel) is not None:
            quiet = clock.monotonic() > self._reached_at + _FRESH_SECONDS
            ours = not self._channels.borrowed
            if ours and (not self._expiry.is_usable() or (quiet and not is_ready(channel))):
                return self._discard_channel()
        else:
            certificates = self._expiry.renew()
            gate.opening(self)
            pems = certificates.pems if certificates else ()
            channel = self._channels.borrowed or self._channels.open(self._target, pems)
            self._export = channel.unary_unary(self._target.grpc_method)
            if self._target.compress and not self.compresses:
                expect_precompressed(self._export)
            self._channel = channel
        if self._cancelled.is_set or not self._released.is_set:
            return None
        try:
            response = self._export(body, deadline - clock.monotonic(), metadata)
        except ValueError:
            if self._channel is not channel:
                return self._discard_channel()
            return results.header_error("gRPC does not allow one of the headers")
        except grpc.RpcError as error:
            return self._classify(error, channel, reused)
        self._reached_at = self._expiry.used = clock.monotonic()
        return results.from_grpc("OK", "", {}, response, ()) if response else results.GRPC_OK

    def _classify(self, error: Any, channel: Any, reused: bool) -> ExportResult | None:
        code, message = error.code().name, error.details() or ""
        if code == "CANCELLED" and self._channel is not channel:
            return self._discard_channel()
        if message.startswith("Getting metadata from plugin failed"):
            return results.header_error("the call credentials failed")
        ready, trailers = is_ready(channel), dict(error.trailing_metadata() or ())
        # With trailers, the error is a proxy's report of its own broken connection, and may ask us to wait.
        broken = code == "UNAVAILABLE" and not trailers and (not ready or bool(_BROKEN.search(message)))
        if broken or code == "DEADLINE_EXCEEDED":
            self._discard_channel()  # a new channel resolves and connects at once
            if broken and reused and not self._channels.borrowed:
                return None
            if not broken and not ready:
                raise TimeoutError
        return results.from_grpc(code, message, trailers, b"", self._target.retryable)

    def _discard_channel(self) -> ExportResult | None:
        self._reached_at = -_FRESH_SECONDS
        self.release()
        return None
