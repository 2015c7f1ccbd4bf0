"""OTLP over HTTP."""

import io
import json
from functools import lru_cache

from google.protobuf.json_format import MessageToJson

from batchproc.daemon import http
from batchproc.daemon.admission import Admission, AdmissionResult
from batchproc.daemon.decoding import WINDOW_BITS, Body, too_large
from batchproc.daemon.errors import RETRY_SECONDS, Reason, RequestError, partial_success
from batchproc.daemon.listening import Certificates, address_of, listen
from batchproc.otlp.sender import Tenant
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal

PROTOBUF, JSON = b"application/x-protobuf", b"application/json"
SMALL = 32 << 10
"""A request of this size is not charged, so that large uploads cannot crowd it out."""
LARGE = 256 << 10
"""A request of this size is refused unread if the store is full."""

_PATHS = {f"/v1/{signal.label}".encode(): signal for signal in Signal}
_RETRY = b"Retry-After: %d\r\n" % RETRY_SECONDS
_HEADERS = {
    Reason.UNAUTHENTICATED: b"WWW-Authenticate: Bearer\r\n",
    Reason.WRONG_METHOD: b"Allow: POST\r\n",
    Reason.UNSUPPORTED: b"Accept-Encoding: gzip, deflate\r\n",
}


class HttpReceiver:
    """A `Receiver`, and its server's `Handler`."""

    def __init__(self, settings: Settings, admission: Admission, certificates: Certificates | None) -> None:
        self.admission = admission
        self._settings = settings
        self._tls = certificates.context if certificates else None
        self._server = http.Server(self, settings.max_connections, settings.read_timeout_millis / 1000)
        self.stop = self._server.stop

    async def start(self) -> str:
        sockets = listen(self._settings, "http")
        self._server.start(sockets, self._tls)
        return f"HTTP on {address_of(sockets[0])}"

    def begin(self, request: http.Request) -> "_Upload":
        headers = request.headers
        tenant = self.admission.authenticator.admit(headers)
        form = _form(
            request.method, request.target, headers.get(b"content-type"), headers.get(b"content-encoding")
        )
        if (size := int(headers.get(b"content-length", b"").strip()[-32:] or 0)) > LARGE:
            self.admission.expect(form[0], size)
        return _Upload(self, request, form, tenant)

    def refuse(self, request: http.Request, error: RequestError) -> None:
        self.admission.count(error)
        status = error.status()
        headers = _RETRY if error.retryable else _HEADERS.get(error.reason, b"")
        kind = _media_type(request.headers.get(b"content-type"))
        if kind == PROTOBUF:
            body = status.SerializeToString()
        elif kind == JSON:
            body = json.dumps({"code": status.code, "message": status.message}).encode()
        else:
            kind, body = b"text/plain; charset=utf-8", f"{status.message}\n".encode()
        request.answer(error.http, kind, body, headers)


def _media_type(header: bytes | None) -> bytes:
    return (header or b"").partition(b";")[0].strip().lower()


@lru_cache(16)
def _form(
    method: bytes, target: bytes, kind: bytes | None, encoding: bytes | None
) -> tuple[Signal, int, bool]:
    """The fields of `Body` that the headers decide."""
    if (signal := _PATHS.get(target.partition(b"?")[0])) is None:
        raise RequestError(Reason.NOT_FOUND, "the path must be /v1/traces, /v1/logs or /v1/metrics")
    if method != b"POST":
        raise RequestError(Reason.WRONG_METHOD, "the method must be POST")
    if (kind := _media_type(kind)) not in (PROTOBUF, JSON):
        raise RequestError(
            Reason.UNSUPPORTED, "Content-Type must be application/x-protobuf or application/json"
        )
    encoding = (encoding or b"").strip().lower()
    if encoding not in (b"", b"identity", b"none", *WINDOW_BITS):
        raise RequestError(Reason.UNSUPPORTED, "Content-Encoding must be gzip or deflate, or absent")
    return signal, WINDOW_BITS.get(encoding, 0), kind == JSON


class _Upload:
    """One request's `BodyConsumer`."""

    __slots__ = ("_first", "_form", "_held", "_receiver", "_request", "_size", "_tenant", "_whole")

    def __init__(
        self, receiver: HttpReceiver, request: http.Request, form: tuple[Signal, int, bool], tenant: Tenant
    ) -> None:
        self._receiver = receiver
        self._request = request
        self._form = form
        self._tenant = tenant
        self._first = b""
        self._whole: io.BytesIO | None = None  # it hands over its bytes without a copy
        self._size = self._held = 0

    def feed(self, data: bytes) -> None:
        admission = self._receiver.admission
        self._size = size = self._size + len(data)
        if size > SMALL:
            if size > admission.max_bytes:
                raise too_large(admission.max_bytes)
            admission.hold(size - self._held, self._held)
            self._held = size
        if size == len(data):
            self._first = data
            return
        self._whole = self._whole or io.BytesIO()
        self._whole.writelines((self._first, data))
        self._first = b""

    def end(self) -> None:
        signal, window_bits, is_json = self._form
        body = Body(signal, self._whole.getvalue() if self._whole else self._first, window_bits, is_json)
        self.abandon()
        self._receiver.admission.receive(body, self._tenant, self._done)

    def abandon(self) -> None:
        self._receiver.admission.held -= self._held
        self._first, self._whole, self._held = b"", None, 0

    def _done(self, result: AdmissionResult) -> None:
        if isinstance(result, RequestError):
            self._receiver.refuse(self._request, result)
            return
        self._receiver.admission.count(result)
        if self._form[2]:
            body = MessageToJson(partial_success(result), indent=None).encode() if result else b"{}"
            self._request.answer(200, JSON, body)
        else:
            self._request.answer(
                200, PROTOBUF, partial_success(result).SerializeToString() if result else b""
            )
