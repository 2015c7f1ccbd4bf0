"""OTLP over HTTP/1.1. A worker has a connection to itself, and `http.client` parses the responses."""

import http.client
import zlib
from typing import Any

from batchproc.host import clock
from batchproc.otlp import patches, results
from batchproc.otlp.headers import Headers
from batchproc.otlp.sender import ExportResult
from batchproc.otlp.streams import SocketStream, Stream
from batchproc.otlp.target import ConnectionExpiry, OtlpTarget, Transport

_READ_BYTES = results.MAX_RESPONSE_BYTES + 1
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


class HttpTransport:
    """One worker's connection. Other threads call only `cancel`.

    While the libraries that the stock exporter uses are patched, it sends through them instead.
    """

    compresses = False

    def __init__(self, target: OtlpTarget, session_method: str | None = "request") -> None:
        """*session_method* is the method of `requests.Session` that the stock exporter calls, if any."""
        self._target = target
        self._raw_stream = SocketStream()
        self._expiry = ConnectionExpiry(target)
        self._connection: Stream | None = None
        self._session_method = session_method
        self._sending = patches.sending(session_method)
        self._fallback: Transport | None = None
        self._cancelled = False
        url, proxy = target.url, target.proxy
        self._login = {"proxy-authorization": proxy.authorization.encode()} if proxy and proxy.login else {}
        forwarded = proxy and not target.tls
        self._resource = url.absolute if forwarded else url.resource
        self._addressing = {"host": url.authority.encode()} | (self._login if forwarded else {})

    def exchange(self, headers: Headers, body: Any, deadline: float) -> ExportResult:
        self._raw_stream.deadline = deadline
        headers = self._target.http_headers(headers)
        try:
            if self._is_patched(self._sending):
                return self._through_requests(headers, body, deadline)
            if self._connection and self._expiry.is_usable():
                try:
                    response = self._post(self._connection, headers, body)
                except OSError as error:  # the backend may have closed the connection while it was idle
                    if isinstance(error, TimeoutError | InterruptedError):
                        raise
                else:
                    return self._read(response)
            if self._is_patched(patches.CONNECTING):
                return self._through_requests(headers, body, deadline)
            self.close()
            self._connection = self._connect()
            return self._read(self._post(self._connection, headers, body))
        except Exception as error:
            connected = self._connection is not None
            self.close()
            if type(error) is http.client.BadStatusLine:
                error = results.ProtocolError("the peer does not speak HTTP/1.1")
            return results.from_error(error, connected=connected)
        finally:
            self._expiry.used = clock.monotonic()

    def cancel(self) -> None:
        self._cancelled = True
        self._raw_stream.cancel()
        if fallback := self._fallback:
            fallback.cancel()

    def close(self) -> None:
        self._disconnect()
        fallback, self._fallback = self._fallback, None
        if fallback:
            fallback.close()

    def _disconnect(self) -> None:
        self._connection = None
        self._raw_stream.disconnect()

    def _is_patched(self, points: patches.PatchPoints) -> bool:
        return self._target.url.scheme != "unix" and patches.any_patched(points)

    def _through_requests(self, headers: Headers, body: Any, deadline: float) -> ExportResult:
        from batchproc.otlp.session import through_patches

        self._disconnect()
        self._fallback = self._fallback or through_patches(self._target, self._session_method or "request")
        return results.CANCELLED if self._cancelled else self._fallback.exchange(headers, body, deadline)

    def _connect(self) -> Stream:
        target = self._target
        url, proxy = target.url, target.proxy
        certificates = self._expiry.renew()
        stream: Stream = self._raw_stream.connect(proxy or url)
        if proxy and target.proxy_tls:
            stream = target.proxy_tls.load().wrap(stream, proxy.host)
        if proxy and certificates:
            fields = {"host": url.address.encode()} | self._login
            with _request(stream, "CONNECT", url.address, fields) as response:
                if response.status != 200:
                    raise OSError(f"the proxy answered {response.status}")
        return certificates.wrap(stream, url.host) if certificates else stream

    def _post(self, stream: Stream, headers: Headers, body: Any) -> http.client.HTTPResponse:
        fields = self._addressing | headers | {"content-length": b"%d" % len(body)}
        return _request(stream, "POST", self._resource, fields, body)

    def _read(self, response: http.client.HTTPResponse) -> ExportResult:
        with response:
            while response.status < 200:  # an interim response, such as 103
                response.headers = None  # type: ignore[assignment]
                response.begin()
            body = response.read(_READ_BYTES)
        headers = {name.lower(): value for name, value in response.headers.raw_items()}
        if len(body) == _READ_BYTES:
            self.close()
            return results.OVERSIZED
        if response.length:
            raise ConnectionResetError("the connection was closed in the middle of the answer")
        if response.will_close:
            self.close()
        if headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            body = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(body, _READ_BYTES)
        return results.from_http(response.status, headers, body)


def _request(
    stream: Stream, method: str, resource: str, fields: Headers, body: Any = b""
) -> http.client.HTTPResponse:
    """Send a request, and read the head of its response. `Url` and `checked` have validated the parts."""
    lines = [b"%b: %b\r\n" % (name.encode(), value) for name, value in fields.items()]
    stream.sendall(b"".join([f"{method} {resource} HTTP/1.1\r\n".encode(), *lines, b"\r\n"]))
    stream.sendall(body)
    response = http.client.HTTPResponse(stream, method=method)  # type: ignore[arg-type]
    response.begin()
    return response
