"""A connection with one deadline for all its calls, that another thread can interrupt.

Each blocking call gives up the GIL and may wait a switch interval to get it back, so writes are gathered,
and the kernel keeps the timeouts: Python's own would cost two more such calls for each read or write.
"""

import _socket
import contextlib
import errno
import io
import struct
import sys
import weakref
from abc import ABC, abstractmethod
from typing import Any

from batchproc import _native
from batchproc.host import clock
from batchproc.host.forks import on_fork
from batchproc.host.threads import Latch, Mutex, spawn
from batchproc.otlp.urls import Url

_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)


class Socket(_socket.socket):
    """Call `verify` before each use, since a daemonising library may have closed the descriptor."""

    __slots__ = ("_identity",)

    def __init__(self, family: int) -> None:
        self._identity = None
        super().__init__(family, _socket.SOCK_STREAM)
        self._identity = _native.descriptor_identity(self.fileno())

    def verify(self) -> None:
        """Raises OSError, and gives the number up, if it no longer refers to this socket."""
        if self._identity is None or _native.descriptor_identity(self.fileno()) != self._identity:
            self.detach()
            raise OSError(errno.EBADF, "the application closed our socket")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.verify()
            super().close()

    __del__ = close


class Stream(ABC):
    """The part of a socket's interface that TLS and `http.client.HTTPResponse` need."""

    @abstractmethod
    def sendall(self, data: Any) -> None: ...

    @abstractmethod
    def recv(self, size: int) -> bytes: ...

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_RawReader(self))


class _RawReader(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.recv(min(len(buffer), 65536))
        buffer[: len(data)] = data
        return len(data)


class SocketStream(Stream):
    """One worker's socket. Any thread may call `cancel`, after which it cannot connect again."""

    def __init__(self) -> None:
        self.deadline = 0.0
        self._socket: Any = None
        self._pending: list[Any] = []
        self._cancelled = False
        self._lookup = Latch()
        self._closing = Mutex()  # keeps `cancel` from using a descriptor number that has been reused
        _streams.add(self)

    def connect(self, url: Url) -> "SocketStream":
        """Look the name up afresh, and try each of its addresses."""
        addresses = self._resolve(url)
        for left in range(len(addresses), 0, -1):
            family, address = addresses[-left]
            try:
                self._socket = Socket(family)
                self._socket.settimeout(self._remaining() / left)
                self._socket.connect(address)
                self._socket.verify()
                break
            except OSError:
                self.disconnect()
                if left == 1:
                    raise
        self._socket.settimeout(None)
        if url.scheme != "unix":
            self._socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        return self

    def sendall(self, data: Any) -> None:
        """Queue *data*, uncopied, until the next `recv`."""
        if data:
            self._pending.append(data)

    def recv(self, size: int) -> bytes:
        try:
            try:
                self._flush()
            except ConnectionError:
                # A server may refuse a request and hang up without reading it. Its response is still there.
                self._pending.clear()
            _prepare(self._socket, _socket.SO_RCVTIMEO, self._remaining())
            data: bytes = self._socket.recv(size)
        except BlockingIOError:
            raise TimeoutError from None
        return data

    def cancel(self) -> None:
        self._cancelled = True
        self._lookup.set()
        if self._closing.acquire(blocking=False):
            self._hang_up()
            self._closing.release()

    def disconnect(self) -> None:
        self._pending.clear()
        with self._closing:
            self._hang_up()
            self._release()

    def _hang_up(self) -> None:
        if (socket := self._socket) is not None:
            with contextlib.suppress(OSError):
                socket.verify()
                socket.shutdown(_socket.SHUT_RDWR)

    def _release(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            socket.close()

    def _remaining(self) -> float:
        if self._cancelled:
            raise InterruptedError("cancelled")
        if (seconds := self.deadline - clock.monotonic()) <= 0:
            raise TimeoutError
        return seconds

    def _flush(self) -> None:
        pending = self._pending
        while pending:
            _prepare(self._socket, _socket.SO_SNDTIMEO, self._remaining())
            if sys.platform == "win32":
                sent = self._socket.send(b"".join(pending))
            else:
                sent = self._socket.sendmsg(pending, (), _NO_SIGPIPE)
            while pending and sent >= len(pending[0]):
                sent -= len(pending.pop(0))
            if sent:
                pending[0] = memoryview(pending[0])[sent:]

    def _resolve(self, url: Url) -> list[tuple[int, Any]]:
        if url.scheme == "unix":
            if sys.platform == "win32":
                raise OSError("Python has no Unix sockets on Windows")
            return [(_socket.AF_UNIX, url.host)]

        def look_up(flags: int) -> list[tuple[int, Any]]:
            found = _socket.getaddrinfo(url.host.encode(), url.port, 0, _socket.SOCK_STREAM, 0, flags)
            return [(entry[0], entry[4]) for entry in found]

        with contextlib.suppress(_socket.gaierror):
            return look_up(_socket.AI_NUMERICHOST)

        # The resolver has no timeout and cannot be interrupted, so it gets a thread that we can abandon.
        self._lookup = done = Latch()
        outcome: list[Any] = []

        def run() -> None:
            try:
                outcome.append(look_up(0))
            except OSError as error:
                outcome.append(error)
            done.set()

        self._remaining()
        spawn("batchproc-dns", run)
        done.wait(self.deadline, exclusive=True)
        self._remaining()
        if isinstance(outcome[0], OSError):
            raise outcome.pop()
        return list(outcome[0])


def _prepare(socket: Socket, option: int, seconds: float) -> None:
    """Before a read or a write, check that the descriptor is still ours, and set the call's timeout."""
    micros = int(seconds * 1e6) + 1000
    value = micros // 1000 if sys.platform == "win32" else struct.pack("ll", *divmod(micros, 1_000_000))
    socket.verify()
    socket.setsockopt(_socket.SOL_SOCKET, option, value)


_streams: "weakref.WeakSet[SocketStream]" = weakref.WeakSet()


def _release_inherited() -> None:
    """Close the child's copies. The parent's connections stay up."""
    for stream in list(_streams):
        stream._release()


on_fork(after_in_child=_release_inherited)
