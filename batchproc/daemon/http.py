"""An HTTP/1.1 server on httptools, with limits on connections, headers and time.

The event loop's thread owns all of its state.
"""

import asyncio
import contextlib
import math
import socket
import ssl
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from http import HTTPStatus
from typing import cast

import httptools

from batchproc.daemon.errors import Reason, RequestError
from batchproc.daemon.listening import address_of, listen
from batchproc.host import clock
from batchproc.settings.daemon import Settings

MAX_HEAD_BYTES = 64 << 10
IDLE_SECONDS = 300.0  # longer than clients keep an idle connection, so that they are the ones to close it
FIRST_REQUEST_SECONDS = 1.0
"""A new connection does not count as idle for this long, since its first request is probably on its way."""
LINGER_SECONDS = 5.0
HANDSHAKE_SECONDS = 10.0
SWEEP_SECONDS = 0.25
TEXT = b"text/plain; charset=utf-8"


@lru_cache(32)
def _head(status: int, kind: bytes, length: int, headers: bytes) -> bytes:
    line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n".encode()
    return b"%bContent-Type: %b\r\nContent-Length: %d\r\n%b\r\n" % (line, kind, length, headers)


class Request:
    """One request. A subclass handles it, by overriding the last five methods and calling `answer` once."""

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

    def client(self) -> str:
        agent = self.headers.get(b"user-agent", b"").decode(errors="replace")
        return f"{self._connection.peer} ({agent})" if agent else self._connection.peer

    def begin(self) -> None:
        """The headers have arrived. It may raise `RequestError`."""

    def feed(self, data: bytes) -> None:
        """More of the body has arrived. It may raise `RequestError`."""

    def end(self) -> None:
        """All of the body has arrived."""

    def abandon(self) -> None:
        """Free the body, since `end` will not be called. It may be called twice, or before `begin`."""

    def refuse(self, error: RequestError) -> None:
        self.answer(error.http, TEXT, f"{error.message}\n".encode())


def _hang_up(sock: socket.socket) -> None:
    """Make a handshake fail. If its task were cancelled, uvloop might never call `connection_lost`."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class Server:
    """Listens on the address in the setting *name*. The HTTP receiver and the admin port are each one."""

    def __init__(self, settings: Settings, name: str, new_request: "Callable[[Connection], Request]") -> None:
        self._settings, self._name = settings, name
        self.new_request = new_request
        self.max_connections = settings.max_connections
        self.read_timeout = settings.read_timeout_millis / 1000
        self.tls: ssl.SSLContext | None = None
        self.connections: set[Connection] = set()
        self.stopping = False
        self._listeners: dict[asyncio.Task[None], socket.socket] = {}
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}
        self._emptied = asyncio.Event()
        self._sweep: asyncio.TimerHandle | None = None

    async def start(self) -> str:
        sockets = listen(self._settings, self._name)
        self._listeners = {asyncio.create_task(self._accept(sock)): sock for sock in sockets}
        return f"{self._name.replace('http', 'HTTP')} on {address_of(sockets[0])}"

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

    async def _accept(self, listener: socket.socket) -> None:
        """Used in place of asyncio's server, which does not limit the TLS handshakes in progress."""
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, perhaps
                await asyncio.sleep(SWEEP_SECONDS)
                continue
            if self.tls and len(self._handshakes) >= self.max_connections:  # drop the oldest, likely stalled
                _hang_up(self._handshakes.pop(next(iter(self._handshakes))))
            task = asyncio.create_task(self._connect(sock))
            self._handshakes[task] = sock
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))

    async def _connect(self, sock: socket.socket) -> None:
        timeout = min(HANDSHAKE_SECONDS, self.read_timeout) if self.tls else None
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self), sock, ssl=self.tls, ssl_handshake_timeout=timeout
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
        oldest.transport.abort()
        return True

    def _expire(self) -> None:
        """One timer checks every connection's deadline, which is cheaper than a timer for each request."""
        loop, now = asyncio.get_running_loop(), clock.monotonic()
        self._sweep = loop.call_later(SWEEP_SECONDS, self._expire) if self.connections else None
        for connection in [one for one in self.connections if one.deadline < now or one.cut_off < now]:
            connection.expire(now)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: Server) -> None:
        self.server = server
        self.deadline = clock.monotonic() + server.read_timeout
        self.cut_off = math.inf
        self.idle_since = clock.monotonic() + FIRST_REQUEST_SECONDS
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._request: Request | None = None  # the one being read
        self._error: RequestError | None = None  # why that one will be refused
        self._unanswered: deque[Request] = deque()
        self._head_bytes = 0
        self._paused = self._congested = self._ended = self._lingering = False

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer: str = (transport.get_extra_info("peername") or ["a closed connection"])[0]
        server = self.server
        surplus = len(server.connections) - server.max_connections
        evicted = surplus >= 0 and not server.stopping and server.evict_idle()
        if not evicted and (server.stopping or surplus >= server.max_connections):
            self.transport.abort()
            return
        server.add(self)
        if surplus >= 0 and not evicted:
            self._fail(Reason.BUSY, "there are too many connections; try again later")

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_reading()
        self._unanswered.clear()
        self.server.remove(self)

    def eof_received(self) -> bool:
        """A client may close its half, and still wait for the answer."""
        self._ended = True
        waiting = any(request.complete for request in self._unanswered)
        return waiting and self._request is None and self.transport.can_write_eof()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self.flush()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        waiting = self._congested or (self._unanswered and self._unanswered[0].complete)
        if waiting and not self._paused:  # the client is pipelining faster than we answer
            self._paused = True
            self.transport.pause_reading()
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
                self._fail(Reason.INVALID, f"this port speaks HTTP/1.1, and that is not it: {error}")
        if self._error:
            self._fail(self._error.reason, self._error.message)
        elif self._head_bytes > MAX_HEAD_BYTES:
            self._fail(Reason.HEADERS_TOO_LARGE, f"the headers are over {MAX_HEAD_BYTES} bytes")

    # From the parser, which goes on calling until the end of its input, even after `_stop_reading`

    def on_message_begin(self) -> None:
        self._request = self.server.new_request(self)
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
            request.begin()
        except RequestError as error:
            self._error = error.bare()
            return
        if b"expect" in request.headers and len(self._unanswered) == 1:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        self._head_bytes = 0
        if self._parser and self._request and not self._error:
            try:
                self._request.feed(data)
            except RequestError as error:
                self._error = error.bare()
                self._request.abandon()

    def on_message_complete(self) -> None:
        request, parser, error = self._request, self._parser, self._error
        if request is None or parser is None or parser.should_upgrade():
            return
        self._request = self._error = None
        self._head_bytes = 0
        self.idle_since = now = clock.monotonic()
        self.deadline = now + IDLE_SECONDS
        request.complete = True
        if error:
            request.refuse(error)
        else:
            request.end()

    # Answering and closing

    def flush(self) -> None:
        """Write the answers that are ready, in the order of their requests."""
        unanswered, transport = self._unanswered, self.transport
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
        if self._request or self._unanswered or self._lingering or self.transport.is_closing():
            return False
        return self.idle_since <= clock.monotonic() and not self.transport.get_write_buffer_size()

    def wind_down(self, deadline: float) -> None:
        self.cut_off = deadline
        if self._lingering or not (self._request or self._unanswered):
            self.transport.close()
            self.cut_off = min(deadline, clock.monotonic())

    def expire(self, now: float) -> None:
        if self._parser and self._request and now < self.cut_off:
            self._fail(Reason.TOO_SLOW, "the request took too long to arrive")
        else:
            self.transport.abort()

    def _fail(self, reason: Reason, message: str) -> None:
        """Refuse the request that is being read, and end the connection."""
        request = self._request or self.server.new_request(self)
        if self._parser is not None:
            self._stop_reading()
            self.deadline = clock.monotonic() + LINGER_SECONDS
            if request not in self._unanswered:
                self._unanswered.append(request)
            request.refuse(RequestError(reason, message))

    def _stop_reading(self) -> None:
        if self._request:
            self._request.abandon()
        self._parser = self._request = self._error = None

    def _linger(self) -> None:
        """Close, but drain any unread data first. Otherwise a TCP reset could destroy our answer."""
        unread = self._parser is None or self._request is not None
        self._stop_reading()
        self._unanswered.clear()
        self._lingering = True
        self.deadline = clock.monotonic() + LINGER_SECONDS
        if not unread:
            self.transport.close()
        elif self.transport.can_write_eof():
            self.transport.write_eof()

    def _decline_upgrade(self) -> bytes:
        """Ignore an `Upgrade` header, with which Java's client and curl offer HTTP/2. The parser would skip
        the body, so this starts a new parser and returns the request's head to feed it, without that header.
        """
        request, self._request = self._request, None
        if request is None or request.headers.pop(b"upgrade", None) is None:
            self._fail(Reason.WRONG_METHOD, "this is not a proxy")
            return b""
        self._parser, self._head_bytes = httptools.HttpRequestParser(self), 0
        headers = map(b": ".join, request.headers.items())
        return b"\r\n".join([b"%b %b HTTP/1.1" % (request.method, request.target), *headers, b"", b""])
