"""Where to send OTLP: the public `Destination`, and its resolution against the environment."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

from batchproc.host.diagnostics import printable, warn_once
from batchproc.otlp import environment
from batchproc.otlp.environment import PastedKeyError, VariableError, blaming_variables
from batchproc.otlp.headers import checked
from batchproc.otlp.sender import Target
from batchproc.otlp.urls import Url, first_set, parse_proxy, proxy_from_environment
from batchproc.signals import Signal

if TYPE_CHECKING:
    from batchproc.otlp.target import OtlpTarget
    from batchproc.otlp.tls import Tls

_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http/protobuf", "http": "http/protobuf"}
_FILES = {
    "certificate_file": "CERTIFICATE",
    "client_certificate_file": "CLIENT_CERTIFICATE",
    "client_key_file": "CLIENT_KEY",
}
_GRPC_ROOTS = ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",)
_HTTP_ROOTS = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


@dataclass(frozen=True, repr=False, eq=False)
class Destination:
    """An OTLP backend. Arguments win over the OTEL_EXPORTER_OTLP_* variables, which fill in the rest.

    With an *endpoint*, the variables that were meant for another one (protocol, headers, certificates
    and credential providers) are left out, unless *inherit_environment* is true.
    """

    endpoint: str | None = None
    """A URL. For HTTP, `/v1/<signal>` is appended unless it is there. A bare `host:port` uses TLS,
    except on loopback. gRPC also takes `unix:/path`."""
    _: KW_ONLY
    protocol: str | None = None
    """Either "grpc" or "http/protobuf". By default, gRPC for port 4317 and HTTP for any other."""
    headers: Mapping[str, str] | Callable[[], Mapping[str, str]] | None = None
    """A function is called on a worker thread before each attempt, and once more after a 401."""
    compression: str | None = None
    """One of "gzip", "deflate" and "none"."""
    timeout_millis: float | None = None
    """For one attempt."""
    certificate_file: str | os.PathLike[str] | None = None
    client_key_file: str | os.PathLike[str] | None = None
    client_certificate_file: str | os.PathLike[str] | None = None
    proxy: str | None = None
    """A URL, or "" for none. By default, the standard proxy variables decide."""
    inherit_environment: bool = False
    exact_url: bool = False
    """For HTTP, nothing is appended to the endpoint."""

    def __post_init__(self) -> None:
        for name in ("endpoint", "protocol", "compression", "proxy"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"{name} must be text, not {type(value).__name__}")
        if self.endpoint is not None:
            _parse_endpoint(self.endpoint, "endpoint")
        if self.protocol is not None:
            if (protocol := _PROTOCOLS.get(self.protocol.strip().lower())) is None:
                raise ValueError(f"protocol must be grpc or http/protobuf, not {self.protocol!r}")
            object.__setattr__(self, "protocol", protocol)
        if self.compression is not None:
            object.__setattr__(self, "compression", self.compression.strip().lower())
            if self.compression not in environment.COMPRESSIONS:
                raise ValueError(f"compression must be gzip, deflate or none, not {self.compression!r}")
        if self.headers is not None and not callable(self.headers):
            if not isinstance(self.headers, Mapping):
                kind = type(self.headers).__name__
                raise ValueError(f"headers must be a mapping or a function, not {kind}")
            checked(self.headers)
            object.__setattr__(self, "headers", dict(self.headers))
        millis = self.timeout_millis
        if millis is not None and not (isinstance(millis, int | float) and millis > 0):
            raise ValueError(f"timeout_millis must be a positive number, not {millis!r}")
        for name in _FILES:
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name} must be a path, not {type(value).__name__}")
        if self.proxy and self.proxy.strip():
            parse_proxy(self.proxy.strip())

    def __repr__(self) -> str:
        endpoint = self.endpoint and str(_parse_endpoint(self.endpoint, "endpoint"))
        return f"Destination({endpoint!r}, protocol={self.protocol!r})"


def resolve(destination: Destination | None, signal: Signal, *, timeout: float | None = None) -> Target:
    """Resolve every setting, and import what sending needs. *timeout*, in seconds, caps an attempt.

    A bad argument raises `ValueError`, and a variable that makes the destination unusable `VariableError`.
    """
    from batchproc.otlp import results
    from batchproc.otlp.target import OtlpTarget, attempt_timeout

    given = destination or Destination()
    inherit = given.endpoint is None or given.inherit_environment
    with blaming_variables():  # the arguments are already checked
        protocol, url = _locate(given, signal, inherit, by_port=destination is not None)
    grpc = protocol == "grpc"
    if grpc:
        try:
            from batchproc.otlp.channel import Channels
        except ModuleNotFoundError as error:
            raise (ValueError if given.protocol or given.endpoint else VariableError)(
                "gRPC needs grpcio, which has no free-threaded build; "
                "set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or give an HTTP Destination"
            ) from error
    else:
        from batchproc.otlp.http import HttpTransport

    headers = environment.headers(signal) if inherit else {}
    if url.login:
        headers |= checked({"authorization": url.authorization})
    if isinstance(given.headers, Mapping):
        headers |= checked(given.headers)
    if given.proxy is None:
        with blaming_variables():
            proxy = proxy_from_environment(url, grpc=grpc)
    else:
        proxy = parse_proxy(given.proxy.strip()) if given.proxy.strip() else None
    seconds = given.timeout_millis / 1000 if given.timeout_millis else environment.timeout(signal)
    target = OtlpTarget(
        signal=signal,
        protocol=protocol,
        url=url,
        transport=Channels() if grpc else HttpTransport,
        timeout=attempt_timeout(seconds, timeout),
        headers=lambda: headers,
        header_function=given.headers if callable(given.headers) else None,
        compression=given.compression or environment.compression(signal),
        tls=_tls(given, signal, url, inherit, grpc),
        proxy=proxy,
        retryable=(grpc and environment.retryable_codes(results.GRPC_CODES)) or results.RETRYABLE_GRPC,
    )
    credentials = environment.provided_credentials(signal, protocol) if inherit else None
    return _with_grpc_credentials(target, credentials) if grpc else _with_session(target, credentials)


def protocol_from_environment(signal: Signal) -> str | None:
    """None if the variable is unset or unusable."""
    name, text = environment.variable(signal, "PROTOCOL")
    if text.lower() == "http/json":
        warn_once(f"{name}={text} is not supported, so the same endpoint gets http/protobuf")
        return "http/protobuf"
    if text and text.lower() not in _PROTOCOLS:
        warn_once(f"ignoring {name}={printable(text)}: it must be grpc or http/protobuf")
    return _PROTOCOLS.get(text.lower())


def _parse_endpoint(text: str, what: str, insecure: bool | None = None) -> Url:
    text = re.sub(r"(?i)^(grpcs|tls)://", "https://", text.strip())
    text = re.sub(r"(?i)^(dns:/*|grpc://)", "", text)
    if not text:
        raise ValueError(f"{what} is empty")
    if unix := re.fullmatch(r"unix:(?://)?(.+)", text):
        return Url("unix", unix[1], 0)
    if "://" not in text:
        if insecure is None:
            insecure = bool(re.match(r"(?i)(localhost|127(\.\d+){3}|\[::1\])($|[:/])", text))
        text = f"{'http' if insecure else 'https'}://{text}"
    return Url.parse(text, what)


def _locate(given: Destination, signal: Signal, inherit: bool, *, by_port: bool) -> tuple[str, Url]:
    protocol = given.protocol
    if not protocol and inherit and environment.variable(signal, "PROTOCOL")[1]:
        protocol, by_port = protocol_from_environment(signal), True
    name, text = ("endpoint", given.endpoint) if given.endpoint else environment.variable(signal, "ENDPOINT")
    text = text or f"http://localhost:{4318 if protocol == 'http/protobuf' else 4317}"
    flag = environment.variable(signal, "INSECURE")[1].lower() if inherit else ""
    # The SDK takes a bare address in a variable to mean TLS, even on loopback.
    url = _parse_endpoint(text, name, flag == "true" if flag or not given.endpoint else None)
    if protocol is None:
        protocol = "grpc" if not by_port or url.port == 4317 or url.scheme == "unix" else "http/protobuf"
    if protocol == "grpc":
        scheme = "https" if flag == "false" and url.scheme == "http" else url.scheme
        return protocol, replace(url, scheme=scheme, path="", query="")
    if given.exact_url or signal.name in name:  # the signal's own variable is used as it stands
        return protocol, url
    # A URL that names one signal serves the others too.
    base = re.sub(r"(/v1/(traces|logs|metrics))?/*$", "", url.path, count=1)
    return protocol, replace(url, path=f"{base}/v1/{signal.label}")


def _tls(given: Destination, signal: Signal, url: Url, inherit: bool, grpc: bool) -> "Tls | None":
    if url.scheme != "https":
        if named := [name for name in _FILES if getattr(given, name)]:
            with blaming_variables(not given.endpoint):
                raise ValueError(f"{named[0]} needs an https:// endpoint, not {url}")
        return None
    from batchproc.otlp.tls import Tls

    paths: list[str | None] = []
    for name, setting in _FILES.items():
        path = getattr(given, name)
        if not path and inherit:
            name, path = environment.variable(signal, setting)
        if not path and setting == "CERTIFICATE":
            name, path = first_set(*(_GRPC_ROOTS if grpc else _HTTP_ROOTS))
        if path and not os.access(path, os.R_OK):
            pasted = "-----" in str(path)  # people paste the key itself where its path belongs
            shown = "(it holds PEM text, not a path)" if pasted else repr(os.fspath(path))
            kind = ValueError if name in _FILES else PastedKeyError if pasted else VariableError
            raise kind(f"{name}: cannot read the file {shown}")
        paths.append(os.path.abspath(path) if path else None)
    roots, certificate, key = paths
    if key and not certificate:
        with blaming_variables(not given.client_key_file):
            raise ValueError("a client key needs a client certificate too")
    return Tls(roots, certificate, key, grpc=grpc)


def _with_grpc_credentials(target: "OtlpTarget", credentials: Any) -> "OtlpTarget":
    if target.proxy and target.proxy.scheme != "http":
        raise ValueError(f"gRPC cannot use a {target.proxy.scheme.upper()} proxy, only an http:// one")
    if credentials is None or target.tls is None:
        return target
    from batchproc.otlp.channel import Channels

    return replace(target, transport=Channels(credentials), tls=None, identifiable=False)


def _with_session(target: "OtlpTarget", session: Any) -> "OtlpTarget":
    """A credential provider's session carries the requests. SOCKS proxies need one too."""
    proxy = target.proxy
    if session is None and not (proxy and proxy.scheme.startswith("socks")):
        return target
    import requests

    from batchproc.otlp.session import SessionTransports, route_options

    carrier = session or requests.Session()
    transports = SessionTransports(carrier, target.url.absolute, **route_options(target, carrier))
    return replace(target, transport=transports, identifiable=session is None)
