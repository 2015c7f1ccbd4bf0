"""OTLP over HTTP, on urllib3's connections. A worker has one to itself, so it needs no pool."""

import http.client
import io
from functools import partial
from types import SimpleNamespace
from typing import Any

from urllib3 import HTTPHeaderDict, HTTPResponse
from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig
from urllib3.util.ssltransport import SSLTransport

from batchproc.host import clock
from batchproc.otlp import answers
from batchproc.otlp.headers import Headers
from batchproc.otlp.sender import Answer
from batchproc.otlp.target import USER_AGENT, OtlpTarget, Upkeep
from batchproc.otlp.wire import Wire

_READ_BYTES = answers.MAX_RESPONSE_BYTES + 1
_ENCRYPT_BYTES = 256 << 10


def with_content_headers(target: OtlpTarget, headers: Headers) -> Headers:
    content = {"user-agent": USER_AGENT.encode(), "content-type": b"application/x-protobuf"}
    if target.compression != "none":
        content["content-encoding"] = target.compression.encode()
    return content | headers


class HttpTransport:
    compresses = False

    def __init__(self, target: OtlpTarget) -> None:
        self._target = target
        self._wire = Wire()
        self._upkeep = Upkeep(target)
        self._connection: HTTPConnection | None = None
        url, proxy = target.url, target.proxy
        self._login = {"proxy-authorization": proxy.authorization} if proxy and proxy.login else {}
        forwarded = proxy and not target.tls
        self._resource = url.absolute if forwarded else url.resource
        self._addressing = {"host": url.authority} | (self._login if forwarded else {})

    def exchange(self, headers: Headers, body: Any, deadline: float) -> Answer:
        self._wire.deadline = deadline
        try:
            if self._connection and self._upkeep.trusted():
                try:
                    response = self._post(self._connection, headers, body)
                except OSError as error:  # the backend may have closed the connection while it was idle
                    if isinstance(error, TimeoutError | InterruptedError):
                        raise
                else:
                    return self._read(response)
            self.close()
            self._connection = self._connect()
            return self._read(self._post(self._connection, headers, body))
        except Exception as error:
            connected = self._connection is not None
            self.close()
            if type(error) is http.client.BadStatusLine:
                error = answers.ProtocolError("the peer does not speak HTTP/1.1; is this a gRPC or TLS port?")
            return answers.from_error(error, connected=connected)
        finally:
            self._upkeep.used = clock.monotonic()

    def cancel(self) -> None:
        self._wire.cancel()

    def close(self) -> None:
        self._connection = None
        self._wire.disconnect()

    def _connect(self) -> HTTPConnection:
        target = self._target
        url, proxy, first = target.url, target.proxy, target.proxy or target.url
        ours, proxys = self._upkeep.renew(), target.proxy_tls.load() if target.proxy_tls else None
        connection: HTTPConnection
        if innermost := ours or proxys:
            config = ProxyConfig(_in_memory(proxys.context), False, None, None) if proxys else None
            context = _in_memory(innermost.context)
            connection = HTTPSConnection(first.host, first.port, ssl_context=context, proxy_config=config)
        else:
            connection = HTTPConnection(first.host, first.port)
        if proxy and ours:
            connection.set_tunnel(url.host, url.port, {"Host": url.address} | self._login, proxy.scheme)
        connection._new_conn = partial(self._wire.connect, first)  # type: ignore[method-assign,assignment]
        connection.connect()
        return connection

    def _post(self, connection: HTTPConnection, headers: Headers, body: Any) -> http.client.HTTPResponse:
        connection.putrequest("POST", self._resource, skip_host=True, skip_accept_encoding=True)
        fields: dict[str, Any] = self._addressing | with_content_headers(self._target, headers)
        fields["content-length"] = b"%d" % len(body)
        for name, value in fields.items():
            connection.putheader(name, value)
        connection.endheaders()
        connection.send(body)
        # urllib3's wrapper around this method costs CPU, and may log the URL, secrets and all.
        return http.client.HTTPConnection.getresponse(connection)

    def _read(self, response: http.client.HTTPResponse) -> Answer:
        with response:
            while response.status < 200:  # an interim answer, such as 103
                response.headers = None  # type: ignore[assignment]
                response.begin()
            body = response.read(_READ_BYTES)
        headers = {name.lower(): value for name, value in response.headers.raw_items()}
        if len(body) == _READ_BYTES:
            self.close()
            return answers.OVERSIZED
        if response.length:
            raise ConnectionResetError("the connection was closed in the middle of the answer")
        if response.will_close:
            self.close()
        if "content-encoding" in headers:
            decoder = HTTPResponse(io.BytesIO(body), HTTPHeaderDict(headers), preload_content=False)
            body = decoder.read(_READ_BYTES)
        return answers.from_http(response.status, headers, body)


class _Encrypted(SSLTransport):
    _io_refs = 0  # as on a socket, so that it can carry a tunnel's TLS in turn

    def send(self, data: bytes, flags: int = 0) -> int:
        """A part at a time, since OpenSSL's buffer never shrinks from the largest write."""
        return super().send(data[:_ENCRYPT_BYTES], flags)


def _in_memory(context: Any) -> Any:
    """Has urllib3 run TLS as it does inside a tunnel, so that all reads and writes go through the wire.

    An `SSLSocket` would take the descriptor for itself, and the deadline would be lost.
    """
    return SimpleNamespace(
        verify_mode=context.verify_mode,
        check_hostname=context.check_hostname,
        set_alpn_protocols=lambda _: None,  # the context is shared, and has its own
        wrap_bio=context.wrap_bio,
        wrap_socket=lambda wire, server_hostname: _Encrypted(wire, context, server_hostname),
    )
