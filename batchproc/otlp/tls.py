"""TLS settings, and TLS over a `Stream`. Certificate files are read again when they change."""

import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import certifi

from batchproc.host import diagnostics
from batchproc.host.forks import PerProcess
from batchproc.otlp.streams import Stream

_ENCRYPT_BYTES = 256 << 10  # OpenSSL's buffer never shrinks from the largest write
_process: PerProcess[object] = PerProcess()


class _Encrypted(Stream):
    """TLS in memory. An `SSLSocket` would take the descriptor for itself, and the deadline would be lost."""

    def __init__(self, stream: Stream, context: ssl.SSLContext, host: str) -> None:
        self._stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._complete(self._tls.do_handshake)

    def sendall(self, data: Any) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._complete(self._tls.write, rest[:_ENCRYPT_BYTES]) :]

    def recv(self, size: int) -> bytes:
        try:
            data: bytes = self._complete(self._tls.read, size)
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            return b""
        return data

    def _complete(self, operation: Callable[..., Any], *args: Any) -> Any:
        while True:
            try:
                return operation(*args)
            except ssl.SSLWantReadError:
                pass
            finally:
                self._stream.sendall(self._outgoing.read())
            if data := self._stream.recv(65536):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()


class Certificates(NamedTuple):
    stamp: object
    context: ssl.SSLContext
    pems: tuple[bytes | None, ...]  # for gRPC: the roots, the key and the chain

    def wrap(self, stream: Stream, host: str) -> Stream:
        return _Encrypted(stream, self.context, host.partition("%")[0].rstrip("."))


class Tls:
    """With no *roots*, it trusts the system's authorities and certifi's.

    A target's senders share it without a lock: `_loaded` is replaced whole, and a race only loads twice.
    """

    def __init__(
        self,
        roots: str | None = None,
        certificate: str | None = None,
        key: str | None = None,
        *,
        grpc: bool = False,
        system_only: bool = False,
    ) -> None:
        self.roots, self.certificate, self.key = roots, certificate, key
        self._grpc = grpc
        self._bundle = None if roots or system_only else certifi.where()
        self._loaded: Certificates | None = None
        self._throttle = diagnostics.Throttle()

    def client_certificate(self) -> bytes | None:
        """Empty when there is none, and None when it cannot be read."""
        try:
            return _read(self.certificate) or b""
        except OSError:
            return None

    def load(self) -> Certificates:
        """The files as they are now or, while they do not load, as they last were."""
        loaded = self._loaded
        try:
            stamp = self._stamp()
            if loaded is None or loaded.stamp != stamp:
                pems = self._pems() if self._grpc else ()
                self._loaded = loaded = Certificates(stamp, self._context(), pems)
        except (OSError, ValueError) as error:
            if loaded is None:
                raise OSError(f"cannot load the TLS certificates: {error}") from None
            message = f"keeping the previous TLS certificates; the new ones do not load: {error}"
            self._throttle.warn("load", message)
        return loaded

    def _stamp(self) -> object:
        files = [os.stat(path) for path in (self.roots, self.certificate, self.key) if path]
        # A forked child builds its own context: another thread may have held this one's locks.
        process = _process.get_or_make(object)
        return process, [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in files]

    def _context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.set_alpn_protocols(["h2" if self._grpc else "http/1.1"])
        if self.roots and os.path.isdir(self.roots):
            context.load_verify_locations(capath=self.roots)
        elif self.roots:
            context.load_verify_locations(self.roots)
        else:
            context.load_default_certs()
        if self._bundle:
            context.load_verify_locations(self._bundle)
        if self.certificate:
            context.post_handshake_auth = not self._grpc
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(self.certificate, self.key, password="")
        return context

    def _pems(self) -> tuple[bytes | None, ...]:
        files = [self.roots] if self.roots else [ssl.get_default_verify_paths().cafile, self._bundle]
        if self.roots and os.path.isdir(self.roots):
            files = [str(path) for path in Path(self.roots).glob("*.[0-9]")]  # OpenSSL's hashed names
        roots = b"\n".join(_read(file) or b"" for file in files)
        return roots, _read(self.key or self.certificate), _read(self.certificate)


def _read(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None
