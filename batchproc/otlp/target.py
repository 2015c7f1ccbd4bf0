"""A resolved OTLP destination, and the part of an attempt that is the same on every transport."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from batchproc.host import clock, green
from batchproc.host.diagnostics import printable
from batchproc.otlp import results
from batchproc.otlp.headers import HeaderInput, Headers, checked, redact
from batchproc.otlp.sender import ExportResult, Outcome, Sender, Tenant
from batchproc.otlp.urls import Url
from batchproc.signals import Signal

if TYPE_CHECKING:
    from batchproc.otlp.tls import Certificates, Tls

USER_AGENT = "batchproc OTel-OTLP-Exporter-Python"
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_LONGEST_TIMEOUT = 86400.0
_IDLE_SECONDS = 50.0  # load balancers and NAT silently drop an unused connection
_CERTIFICATE_CHECK_SECONDS = 1.0
MAX_CONNECTION_SECONDS = 60.0
"""Only a new connection resolves the host name, so without a limit a busy one would miss a DNS change."""


class Transport(Protocol):
    """Carries one worker's requests."""

    compresses: bool  # whether it applies the target's compression by itself

    def exchange(self, headers: Headers, body: Any, deadline: float) -> ExportResult: ...
    def cancel(self) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class OtlpTarget:
    """See `Target`. Building one does every import that its senders need."""

    signal: Signal
    protocol: str
    url: Url
    transport: "Callable[[OtlpTarget], Transport]"
    timeout: float
    headers: Callable[[], Headers]  # gives the same object for as long as the headers are the same
    header_function: Callable[[], HeaderInput] | None = None
    compression: str = "none"
    tls: "Tls | None" = None
    proxy: Url | None = None
    proxy_tls: "Tls | None" = field(init=False, default=None)
    retryable: Collection[str] = results.RETRYABLE_GRPC
    max_request_bytes: int | None = None
    identifiable: bool = True  # false when the transport adds credentials that we cannot read
    routing: str = ""  # any further setting that decides who receives the data
    successor: "Callable[[], OtlpTarget | None]" = lambda: None
    """The target that takes over, once the application has customised the session that this one bypasses."""
    compress: Callable[[Any, int, int], bytes] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.compression != "none":
            # isal_zlib imports igzip_lib from C, where bundlers such as PyInstaller cannot see it.
            from isal import igzip_lib, isal_zlib  # noqa: F401

            object.__setattr__(self, "compress", isal_zlib.compress)
        if self.proxy and self.proxy.scheme == "https":
            from batchproc.otlp.tls import Tls

            object.__setattr__(self, "proxy_tls", Tls(self.tls.roots if self.tls else None))

    def __repr__(self) -> str:
        return f"<{self.protocol} target {self.name}>"

    @property
    def name(self) -> str:
        return str(self.url)

    @property
    def grpc_method(self) -> str:
        package = self.signal.package
        return f"/opentelemetry.proto.collector.{package}.v1.{package.title()}Service/Export"

    def http_headers(self, headers: Headers) -> Headers:
        """*headers*, with the user agent and those that describe the body."""
        content = {"user-agent": USER_AGENT.encode(), "content-type": b"application/x-protobuf"}
        if self.compression != "none":
            content["content-encoding"] = self.compression.encode()
        return content | headers

    def identity(self) -> bytes | None:
        certificate = self.tls.client_certificate() if self.tls else b""
        if self.header_function or not self.identifiable or self.successor() or certificate is None:
            return None
        url = self.url
        route = (self.protocol, url.scheme, url.address, url.resource, self.routing)
        parts = [*map(str.encode, route), b"".join(certificate.split())]
        for name, value in sorted(self.headers().items()):
            if name not in ("user-agent", "accept"):
                parts += [name.encode(), value]
        return b"".join(b"%d:%b" % (len(part), part) for part in parts)

    def open(self) -> Sender:
        return _Sender(self)


class ConnectionExpiry:
    """Tells when a connection should be replaced: it is old or long idle, or its certificates changed."""

    def __init__(self, target: OtlpTarget) -> None:
        self._tls = target.tls
        self._stamp: object = None
        self.used = self._checked = self._opened = 0.0

    def renew(self) -> "Certificates | None":
        """The certificates for a new connection."""
        self.used = self._checked = self._opened = clock.monotonic()
        certificates = self._tls.load() if self._tls else None
        self._stamp = certificates and certificates.stamp
        return certificates

    def is_usable(self) -> bool:
        now = clock.monotonic()
        if self._tls and now - self._checked > _CERTIFICATE_CHECK_SECONDS:
            self._checked = now
            if self._tls.load().stamp != self._stamp:
                return False
        return now - self.used < _IDLE_SECONDS and now - self._opened < MAX_CONNECTION_SECONDS


def attempt_timeout(*limits: float | None) -> float:
    """The smallest limit. None and zero set no limit."""
    return min([_LONGEST_TIMEOUT, *(limit for limit in limits if limit and limit > 0)])


class _Sender:
    """Belongs to one worker. Other threads call only `cancel`, which sets a flag and takes no lock."""

    def __init__(self, target: OtlpTarget) -> None:
        self._target = target
        self._transport = target.transport(target)
        self._cancelled = False

    def send(self, payload: Any, tenant: Tenant = (), /) -> ExportResult:
        if successor := self._target.successor():
            self._transport.close()
            self._target, self._transport = successor, successor.transport(successor)
        target = self._target
        deadline = clock.monotonic() + target.timeout
        if target.max_request_bytes and len(payload) > target.max_request_bytes:
            detail = f"the request is over the exporter's limit of {target.max_request_bytes} bytes"
            return ExportResult(Outcome.TOO_LARGE, detail, "RequestTooLarge")
        result = self._attempt(payload, tenant, deadline)
        if target.header_function and result.code in ("401", "UNAUTHENTICATED"):
            result = self._attempt(payload, tenant, deadline)
        return result

    def cancel(self) -> None:
        self._cancelled = True
        self._transport.cancel()

    def close(self) -> None:
        self._transport.close()

    def _attempt(self, payload: Any, tenant: Tenant, deadline: float) -> ExportResult:
        if self._cancelled:
            return results.CANCELLED
        target = self._target
        try:
            extra = green.call(target.header_function) if target.header_function else None
        except BaseException as error:  # its message may hold a secret
            return results.header_error(f"the headers function raised {type(error).__name__}")
        try:
            headers = target.headers()
            if target.header_function:
                headers = headers | checked(extra)  # type: ignore[arg-type]
            if tenant:
                headers = headers | checked(tenant)
        except Exception as error:
            if type(error) is ValueError:
                return results.header_error(printable(str(error)))
            return results.header_error(printable(f"reading the headers raised {type(error).__name__}"))
        try:
            if target.compress and not self._transport.compresses:
                payload = target.compress(payload, 1, _WINDOW_BITS[target.compression])
            result = self._transport.exchange(headers, payload, deadline)
        except Exception as error:
            result = results.from_error(error, connected=False)
        if not result.detail:
            return result
        if self._cancelled and result.outcome is not Outcome.DELIVERED:
            return results.CANCELLED
        secrets = target.url.secrets + (target.proxy.secrets if target.proxy else [])
        return result._replace(detail=printable(redact(result.detail, headers, secrets)))
