"""An HTTP/1.1 server on httptools, with limits on connections, headers and time."""

import asyncio
import contextlib
import math
import socket
import ssl
from collections import deque
from functools import lru_cache
from http import HTTPStatus
from typing import Protocol, cast

import httptools

from batchproc.daemon.errors import Reason, RequestError
from batchproc.host import clock

MAX_HEAD_BYTES = 64 << 10
IDLE_SECONDS = 300.0
"""Longer than clients keep an idle connection, so that they are the ones to close it."""
FIRST_REQUEST_SECONDS = 1.0
"""A new connection does not count as idle for this long, since its first request is probably on its way."""
LINGER_SECONDS = 5.0
HANDSHAKE_SECONDS = 10.0
SWEEP_SECONDS = 0.25


@lru_cache(32)
def _head(status: int, kind: bytes, length: int, headers: bytes) -> bytes:
    line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n".encode()
    return b"%bContent-Type: %b\r\nContent-Length: %d\r\n%b\r\n" % (line, kind, length, headers)


class Request:
    """A handler answers it once, at any time after its headers. The rest of its body is then discarded."""

    method = target = b""
    response: bytes | None = None
    complete = False
    keep_alive = True

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self.headers: dict[bytes, bytes] = {}
        """Names are in lower case. A repeated name holds its values joined by commas."""

    def answer(self, status: int, kind: bytes, body: bytes, headers: bytes = b"") -> None:
        connection = self._connection
        if not (self.complete and self.keep_alive) or connection.server.stopping:
            self.keep_alive = False
            headers += b"Connection: close\r\n"
        self.response = _head(status, kind, len(body), headers) + (b"" if self.method == b"HEAD" else body)
        connection.flush()


class BodyConsumer(Protocol):
    """Takes one request's body. `feed` may raise `RequestError`. Either `end` or `abandon` comes last."""

    def feed(self, data: bytes) -> None: ...
    def end(self) -> None: ...
    def abandon(self) -> None: ...


class Handler(Protocol):
    def begin(self, request: Request) -> BodyConsumer:
        """The headers are in. It may raise `RequestError`."""

    def refuse(self, request: Request, error: RequestError) -> None: ...


def _hang_up(sock: socket.socket) -> None:
    """Fails a handshake. Were its task cancelled instead, uvloop might never call `connection_lost`."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class Server:
    def __init__(self, handler: Handler, max_connections: int, read_timeout: float) -> None:
        self.handler = handler
        self.max_connections = max_connections
        self.read_timeout = read_timeout
        self.connections: set[Connection] = set()
        self.stopping = False
        self._listeners: dict[asyncio.Task[None], socket.socket] = {}
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}
        self._emptied = asyncio.Event()
        self._sweep: asyncio.TimerHandle | None = None

    def start(self, sockets: list[socket.socket], tls: ssl.SSLContext | None = None) -> None:
        self._listeners = {asyncio.create_task(self._accept(sock, tls)): sock for sock in sockets}

    async def stop(self, deadline: float) -> None:
        """Requests that have begun are read and answered, until *deadline*."""
        self.stopping = True
        for task in self._listeners:
            task.cancel()
        await asyncio.gather(*self._listeners, return_exceptions=True)
        for sock in self._listeners.values():
            sock.close()
        for sock in self._handshakes.values():
            _hang_up(sock)
        await asyncio.gather(*self._handshakes, return_exceptions=True)
        for connection in list(self.connections):
            connection.wind_down(deadline)
        if self.connections:
            self._emptied.clear()
            await self._emptied.wait()

    async def _accept(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        """The loop's own servers take any number of connections that have not finished a TLS handshake."""
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, perhaps
                await asyncio.sleep(SWEEP_SECONDS)
                continue
            if tls and len(self._handshakes) >= self.max_connections:  # silent ones must not keep others out
                _hang_up(self._handshakes.pop(next(iter(self._handshakes))))
            task = asyncio.create_task(self._connect(sock, tls))
            self._handshakes[task] = sock
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))

    async def _connect(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        timeout = min(HANDSHAKE_SECONDS, self.read_timeout) if tls else None
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self), sock, ssl=tls, ssl_handshake_timeout=timeout
            )

    def add(self, connection: "Connection") -> None:
        self.connections.add(connection)
        if self._sweep is None:
            self._expire()

    def remove(self, connection: "Connection") -> None:
        self.connections.discard(connection)
        if not self.connections:
            self._emptied.set()

    def evict_idle(self) -> bool:
        """Close the connection that has been idle longest, to make room for a new one. False if none is."""
        idle = (one for one in self.connections if one.is_idle())
        oldest = min(idle, key=lambda one: one.idle_since, default=None)
        if oldest is None:
            return False
        self.remove(oldest)
        oldest.abort()
        return True

    def _expire(self) -> None:
        """One timer for all, so that a request sets none."""
        loop, now = asyncio.get_running_loop(), clock.monotonic()
        self._sweep = loop.call_later(SWEEP_SECONDS, self._expire) if self.connections else None
        for connection in [one for one in self.connections if one.deadline < now or one.cut_off < now]:
            connection.expire(now)


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, server: Server) -> None:
        self.server = server
        self.deadline = clock.monotonic() + server.read_timeout
        self.cut_off = math.inf
        self.idle_since = clock.monotonic() + FIRST_REQUEST_SECONDS
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._request: Request | None = None  # the one being read
        self._consumer: BodyConsumer | None = None
        self._error: RequestError | None = None
        self._unanswered: deque[Request] = deque()
        self._head_bytes = 0
        self._paused = self._congested = self._ended = self._lingering = False

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        server = self.server
        surplus = len(server.connections) - server.max_connections
        if surplus >= 0 and not server.stopping and server.evict_idle():
            server.add(self)
            return
        if server.stopping or surplus >= server.max_connections:
            self._transport.abort()
            return
        server.add(self)
        if surplus >= 0:
            self._fail(RequestError(Reason.BUSY, "there are too many connections; try again later"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_reading()
        self._unanswered.clear()
        self.server.remove(self)

    def eof_received(self) -> bool:
        """A client may close its half, and still wait for the answer."""
        self._ended = True
        waiting = any(request.complete for request in self._unanswered)
        return waiting and self._request is None and self._transport.can_write_eof()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self.flush()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        waiting = self._congested or (self._unanswered and self._unanswered[0].complete)
        if waiting and not self._paused:  # it sends ahead of our answers
            self._paused = True
            self._transport.pause_reading()
        while data and self._parser:
            self._head_bytes += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError:
                raise
            except httptools.HttpParserError as error:
                self._fail(
                    RequestError(Reason.INVALID, f"this port speaks HTTP/1.1, and that is not it: {error}")
                )
        if self._error:
            self._fail(self._error)
        elif self._head_bytes > MAX_HEAD_BYTES:
            self._fail(RequestError(Reason.HEADERS_TOO_LARGE, f"the headers are over {MAX_HEAD_BYTES} bytes"))

    # From the parser

    def on_message_begin(self) -> None:
        self._request = Request(self)
        self.deadline = clock.monotonic() + self.server.read_timeout

    def on_url(self, part: bytes) -> None:
        if self._request:
            self._request.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request and not self._request.method:  # trailers are ignored
            headers, name = self._request.headers, name.lower()
            headers[name] = headers[name] + b"," + value if name in headers else value

    def on_headers_complete(self) -> None:
        request, parser = self._request, self._parser
        if request is None or parser is None:
            return
        request.method = parser.get_method()
        if parser.should_upgrade():
            return
        request.keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        self._unanswered.append(request)
        try:
            self._consumer = self.server.handler.begin(request)
        except RequestError as error:
            self._error = error.bare()
            return
        if b"expect" in request.headers and len(self._unanswered) == 1:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        self._head_bytes = 0
        if self._consumer:
            try:
                self._consumer.feed(data)
            except RequestError as error:
                self._error = error.bare()
                self._consumer.abandon()
                self._consumer = None

    def on_message_complete(self) -> None:
        request, consumer, error = self._request, self._consumer, self._error
        if request is None or not (consumer or error):
            return
        self._request = self._consumer = self._error = None
        self._head_bytes = 0
        self.idle_since = now = clock.monotonic()
        self.deadline = now + IDLE_SECONDS
        request.complete = True
        if consumer:
            consumer.end()
        elif error:
            self.server.handler.refuse(request, error)

    # Answers and endings

    def flush(self) -> None:
        """Write the answers that are ready, in the order of their requests."""
        unanswered, transport = self._unanswered, self._transport
        while unanswered and (response := unanswered[0].response) and not transport.is_closing():
            transport.write(response)
            if not unanswered.popleft().keep_alive:
                self._linger()
        if self._ended and not unanswered:
            transport.close()
        elif self._paused and not self._congested and not (unanswered and unanswered[0].complete):
            self._paused = False
            transport.resume_reading()

    def is_idle(self) -> bool:
        """Whether it waits for a next request, with every answer written."""
        if self._request or self._unanswered or self._lingering or self._transport.is_closing():
            return False
        return self.idle_since <= clock.monotonic() and not self._transport.get_write_buffer_size()

    def abort(self) -> None:
        self._transport.abort()

    def wind_down(self, deadline: float) -> None:
        self.cut_off = deadline
        if self._lingering or not (self._request or self._unanswered):
            self._transport.close()
            self.cut_off = min(deadline, clock.monotonic())

    def expire(self, now: float) -> None:
        if self._parser and self._request and now < self.cut_off:
            self._fail(RequestError(Reason.TOO_SLOW, "the request took too long to arrive"))
        else:
            self._transport.abort()

    def _fail(self, error: RequestError) -> None:
        """Refuse the request that is being read, and end the connection."""
        request = self._request or Request(self)
        if self._parser is not None:
            self._stop_reading()
            self.deadline = clock.monotonic() + LINGER_SECONDS
            if request not in self._unanswered:
                self._unanswered.append(request)
            self.server.handler.refuse(request, error)

    def _stop_reading(self) -> None:
        if self._consumer:
            self._consumer.abandon()
        self._parser = self._request = self._consumer = self._error = None

    def _linger(self) -> None:
        """Closing on unread data resets the connection, and the client could miss our answer."""
        unread = self._parser is None or self._request is not None
        self._stop_reading()
        self._unanswered.clear()
        self._lingering = True
        self.deadline = clock.monotonic() + LINGER_SECONDS
        if not unread:
            self._transport.close()
        elif self._transport.can_write_eof():
            self._transport.write_eof()

    def _decline_upgrade(self) -> bytes:
        """Java's client and curl offer HTTP/2 this way. The parser would skip the body, so a new one starts
        again from the head that this returns.
        """
        request, self._request = self._request, None
        if request is None or request.headers.pop(b"upgrade", None) is None:
            self._fail(RequestError(Reason.WRONG_METHOD, "this is not a proxy"))
            return b""
        self._parser, self._head_bytes = httptools.HttpRequestParser(self), 0
        headers = map(b": ".join, request.headers.items())
        return b"\r\n".join([b"%b %b HTTP/1.1" % (request.method, request.target), *headers, b"", b""])
