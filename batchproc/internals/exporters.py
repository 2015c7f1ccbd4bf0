"""Reading a stock OTLP exporter's settings."""

import copy
import gc
import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from batchproc.internals.patches import find_change, stock_classes
from batchproc.signals import Signal

_PACKAGE = "opentelemetry.exporter.otlp.proto."
_MODULE = re.compile(r"opentelemetry\.exporter\.otlp\.proto\.(grpc|http)\._?(trace|log|metric)_exporter")
MOST_WRAPPED = 64


class Unfamiliar(Exception):
    """We cannot send as the exporter would. The text completes "because ...", and holds no secret."""


def require(condition: object, cause: str = "its connection has been customised") -> None:
    if not condition:
        raise Unfamiliar(cause)


class HttpSettings(NamedTuple):
    endpoint: str
    timeout: float
    compression: str
    max_request_bytes: int
    headers: Callable[[], dict[str, str]]  # those that it adds to its session's, if it has one
    session: Any = None
    session_method: str | None = None
    session_options: dict[str, Any] = {}  # noqa: RUF012
    proxy: str | None = None
    tls_files: tuple[str | None, ...] = ()
    """The roots, the certificate and the key. With a session, `requests` decides these and the proxy."""


class GrpcSettings(NamedTuple):
    address: str
    timeout: float
    compression: int
    headers: Callable[[], Any]
    options: dict[str, Any]
    retryable: set[str] | None
    credentials: Any
    pems: list[bytes | None] | None
    """The roots, the chain and the key. None unless the credentials are plain TLS."""
    channel: Any  # the exporter's own, if we cannot tell whether it has TLS, as up to SDK 1.36


def is_stock_exporter(exporter: object) -> bool:
    return any(cls.__module__.startswith(_PACKAGE) for cls in stock_classes(exporter)[:1])


def signal_of(cls: type) -> Signal | None:
    """The signal of a stock OTLP exporter's own class. None for any other class."""
    if (match := _MODULE.fullmatch(cls.__module__)) and re.fullmatch(r"OTLP\w+Exporter", cls.__name__):
        return next(signal for signal in Signal if signal.label.startswith(match[2]))
    return None


def exporters_in(holder: object) -> list[Any]:
    """The exporters that a processor, reader or exporter has as attributes, and those that they wrap."""
    return parts_with("export", holder)


def parts_with(method: str, holder: object) -> list[Any]:
    """The holder's attributes that have the method, and theirs in turn. It runs none of their code."""
    found: dict[int, object] = {}
    holders = [holder]
    for one in holders:  # it grows as parts are met
        state = getattr(one, "__dict__", {})
        values = [*state.values(), *getattr(state.get("_batch_processor"), "__dict__", {}).values()]
        for part in [*values, *(item for value in values for item in _items_of(value))]:
            has_method = inspect.getattr_static(part, method, None) is not None
            if has_method and id(part) not in found and len(found) < MOST_WRAPPED:
                holders.append(found.setdefault(id(part), part))
    return holders[1:]


def _items_of(value: Any) -> list[object]:
    """A wrapper that fans out keeps its exporters in a small container."""
    if type(value) not in (list, tuple, set, dict) or len(value) > MOST_WRAPPED:
        return []
    return list(value.values() if type(value) is dict else value)


def settings_of(exporter: Any, signal: Signal, export: object = None) -> HttpSettings | GrpcSettings:
    """Raises `Unfamiliar`, or anything else if this SDK keeps them elsewhere. See `find_change`."""
    match = _MODULE.fullmatch(stock_classes(exporter)[0].__module__)
    if not match or not signal.label.startswith(match[2]):
        raise Unfamiliar(f"it is not an exporter of {signal.noun} that batchproc knows")
    if change := find_change(exporter, export):
        raise Unfamiliar(change)
    require(not vars(exporter).get("_max_export_batch_size"), "it has its own `max_export_batch_size`")
    return _grpc_settings(exporter) if match[1] == "grpc" else _http_settings(exporter)


def _http_settings(exporter: Any) -> HttpSettings:
    client = vars(exporter).get("_client", exporter)  # a separate object since 1.45
    limit = vars(exporter).get("_max_request_size", 0)
    common = client._endpoint, client._timeout, client._compression.value, limit
    if client is exporter:
        options = {"verify": exporter._certificate_file, "cert": exporter._client_cert}
        return HttpSettings(*common, dict, exporter._session, "post", options)
    transport, settings = client._transport, HttpSettings(*common, lambda: dict(client._headers))
    if (kind := stock_classes(transport)[0].__name__) == "RequestsHTTPTransport":
        return settings._replace(session=transport._session, session_method="request")
    require(kind == "Urllib3HTTPTransport")
    pool = transport._pool.connection_pool_kw
    require(type(transport._pool).__name__ == "PoolManager" and pool["cert_reqs"] == "CERT_REQUIRED")
    files = "ca_certs", "cert_file", "key_file"
    require(pool.keys() <= {"retries", "maxsize", "cert_reqs", *files})
    proxy = transport._get_proxy(client._endpoint) if hasattr(transport, "_get_proxy") else None
    return settings._replace(proxy=proxy, tls_files=tuple(map(pool.get, files)))


def _grpc_settings(exporter: Any) -> GrpcSettings:
    state, export, address = vars(exporter), exporter._client.Export, exporter._endpoint
    export = export.method if isinstance(export, _LazyExport) else export  # a second processor shares it
    require(type(export) is sys.modules["grpc"]._channel._UnaryUnaryMultiCallable)
    require(export._target == address.encode())
    core = export._channel
    require("_channel" not in state or exporter._channel._channel is core)
    # In older exporters only the channel knows the compression. Only `gc` can see its arguments.
    pairs = next(held for held in gc.get_referents(core) if isinstance(held, tuple))
    arguments = {os.fsdecode(name): value for name, value in pairs}  # an older grpcio's names are bytes
    codes = state.get("_retryable_error_codes")
    credentials = None if state.get("_insecure") else state.get("_credentials")
    tls: Any = credentials and credentials._credentials
    plain = type(tls).__name__ == "SSLChannelCredentials" and not getattr(tls, "_private_key_signer", None)
    mixin = sys.modules[f"{_PACKAGE}grpc.exporter"].OTLPExporterMixin
    opaque = "_insecure" not in state and "_credentials" not in mixin.__init__.__code__.co_names
    return GrpcSettings(
        address,
        exporter._timeout,
        arguments.get("grpc.default_compression_algorithm", 0),
        lambda: copy.copy(exporter._headers),
        dict(state.get("_channel_options", ())),
        None if codes is None else {code.name for code in codes},
        credentials,
        [tls._pem_root_certificates, tls._certificate_chain, tls._private_key] if plain else None,
        _BorrowedChannel(core, export) if opaque else None,
    )


def detach_channel(exporter: Any, reopen: Callable[[], Any]) -> Any:
    """Returns the exporter's channel, to be closed. The exporter calls *reopen* if anyone still uses it.

    Even an idle channel keeps grpcio's threads alive, and they abort a forked child that closes descriptors.
    """
    exporter._client.Export = _LazyExport(exporter, reopen)
    return exporter._channel


class _LazyExport:
    def __init__(self, exporter: Any, reopen: Callable[[], Any]) -> None:
        self._exporter, self._reopen, self._stub = exporter, reopen, type(exporter._client)

    @cached_property
    def method(self) -> Any:
        self._exporter._channel = channel = self._reopen()
        return self._stub(channel).Export

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)


class _BorrowedChannel:
    """An old exporter's channel. The oldest exporters keep only a method that is bound to it."""

    def __init__(self, core: Any, export: Any) -> None:
        self._channel = core
        self._export = copy.copy(export)
        self._export._request_serializer = self._export._response_deserializer = None

    def unary_unary(self, method: str) -> Any:
        return self._export

    def close(self) -> None:
        self._channel.close(sys.modules["grpc"].StatusCode.CANCELLED.value[0], "Channel closed!")
