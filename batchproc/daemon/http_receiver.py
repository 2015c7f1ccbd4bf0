"""OTLP over HTTP."""

import io
import json
from functools import lru_cache, partial

from google.protobuf.json_format import MessageToJson

from batchproc.daemon import http
from batchproc.daemon.admission import Admission, AdmissionResult
from batchproc.daemon.cors import Cors
from batchproc.daemon.decoding import WINDOW_BITS, Body, too_large
from batchproc.daemon.errors import RETRY_SECONDS, Reason, RequestError, partial_success
from batchproc.daemon.listening import Certificates
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal

PROTOBUF, JSON = b"application/x-protobuf", b"application/json"
SMALL = 32 << 10
"""A request up to this size does not count toward --max-reading-bytes, so large ones cannot crowd it out."""
LARGE = 256 << 10  # A request over this size is refused unread if the store is full

_PATHS = {f"/v1/{signal.label}".encode(): signal for signal in Signal}
_RETRY = b"Retry-After: %d\r\n" % RETRY_SECONDS
_HEADERS = {
    Reason.UNAUTHENTICATED: b"WWW-Authenticate: Bearer\r\n",
    Reason.WRONG_METHOD: b"Allow: POST\r\n",
    Reason.UNSUPPORTED: b"Accept-Encoding: gzip, deflate\r\n",
}


def http_receiver(settings: Settings, admission: Admission, certificates: Certificates | None) -> http.Server:
    server = http.Server(
        settings, "http", partial(_Export, admission, Cors(settings) if settings.cors_origin else None)
    )
    server.tls = certificates.context if certificates else None
    return server


def _media_type(header: bytes | None) -> bytes:
    return (header or b"").partition(b";")[0].strip().lower()


@lru_cache(16)
def _format(method: bytes, path: bytes, kind: bytes | None, coding: bytes | None) -> tuple[Signal, int, bool]:
    """The fields of `Body` that the headers decide."""
    if (signal := _PATHS.get(path.partition(b"?")[0])) is None:
        raise RequestError(Reason.NOT_FOUND, "the path must be /v1/traces, /v1/logs or /v1/metrics")
    if method != b"POST":
        raise RequestError(Reason.WRONG_METHOD, "the method must be POST")
    if (kind := _media_type(kind)) not in (PROTOBUF, JSON):
        raise RequestError(
            Reason.UNSUPPORTED, "Content-Type must be application/x-protobuf or application/json"
        )
    encoding = (coding or b"").strip().lower()
    if encoding not in (b"", b"identity", b"none", *WINDOW_BITS):
        raise RequestError(Reason.UNSUPPORTED, "Content-Encoding must be gzip or deflate, or absent")
    return signal, WINDOW_BITS.get(encoding, 0), kind == JSON


class _Export(http.Request):
    """One OTLP export request."""

    # A body usually comes in one piece, which needs no buffer. BytesIO gives up its bytes without a copy.
    _first = b""
    _buffer: io.BytesIO | None = None
    _size = _held = 0

    def __init__(self, admission: Admission, cors: Cors | None, connection: http.Connection) -> None:
        super().__init__(connection)
        self._admission = admission
        self._cors = cors

    def answer(self, status: int, kind: bytes, body: bytes, headers: bytes = b"") -> None:
        super().answer(
            status, kind, body, headers + self._cors.headers_for(self.headers) if self._cors else headers
        )

    def begin(self) -> None:
        headers = self.headers
        if self.method == b"OPTIONS" and b"origin" in headers:  # a preflight, which never has the token
            if not (self._cors and self._cors.headers_for(headers)):
                origin = headers[b"origin"].decode(errors="replace")[:200]
                raise RequestError(
                    Reason.WRONG_METHOD, f"a browser at {origin} may not send; see --cors-origin"
                )
            return
        self._tenant = self._admission.authenticator.admit(headers)
        self._signal, self._window_bits, self._is_json = _format(
            self.method, self.target, headers.get(b"content-type"), headers.get(b"content-encoding")
        )
        self._admission.check_signal(self._signal)
        if (size := int(headers.get(b"content-length", b"").strip()[-32:] or 0)) > LARGE:
            self._admission.check_size(self._signal, size)

    def feed(self, data: bytes) -> None:
        self._size = size = self._size + len(data)
        if size > SMALL:
            if self.method == b"OPTIONS":
                raise RequestError(Reason.INVALID, "a preflight request has no body")
            if size > self._admission.max_bytes:
                raise too_large(self._admission.max_bytes)
            self._admission.hold(size - self._held, self._held)
            self._held = size
        if size == len(data):
            self._first = data
            return
        self._buffer = self._buffer or io.BytesIO()
        self._buffer.writelines((self._first, data))
        self._first = b""

    def end(self) -> None:
        data = self._buffer.getvalue() if self._buffer else self._first
        self.abandon()
        if self._cors and self.method == b"OPTIONS":
            self.answer(200, http.TEXT, b"", self._cors.preflight(self.headers))
            return
        body = Body(self._signal, data, self._window_bits, self._is_json)
        self._admission.receive(body, self._tenant, self._done)

    def abandon(self) -> None:
        self._admission.release(self._held)
        self._first, self._buffer, self._held = b"", None, 0

    def refuse(self, error: RequestError) -> None:
        self._admission.count(error, self.client)
        status = error.status()
        kind = _media_type(self.headers.get(b"content-type"))
        if kind == PROTOBUF:
            body = status.SerializeToString()
        elif kind == JSON:
            body = json.dumps({"code": status.code, "message": status.message}).encode()
        else:
            kind, body = http.TEXT, f"{status.message}\n".encode()
        self.answer(error.http, kind, body, _RETRY if error.retryable else _HEADERS.get(error.reason, b""))

    def _done(self, result: AdmissionResult) -> None:
        if isinstance(result, RequestError):
            self.refuse(result)
            return
        self._admission.count(result, self.client)
        if self._is_json:
            body = MessageToJson(partial_success(result), indent=None).encode() if result else b"{}"
        else:
            body = partial_success(result).SerializeToString() if result else b""
        self.answer(200, JSON if self._is_json else PROTOBUF, body)
