"""Reads a stock OTLP exporter's settings, so that we can send in its place.

All that we know of the exporters' internals is here and in patches.py. When in doubt we log why, and the
exporter's own `export` is used.
"""

import copy
import gc
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from batchproc.host.diagnostics import printable
from batchproc.host.once import warn_once
from batchproc.otlp import environment
from batchproc.otlp.headers import Headers, checked
from batchproc.otlp.patches import POOL_MANAGER, any_patched
from batchproc.otlp.route import Url, parse_proxy, proxy_from_environment
from batchproc.otlp.sender import Target
from batchproc.otlp.signals import Signal
from batchproc.sdk.patches import find_change, stock_classes

if TYPE_CHECKING:
    from batchproc.otlp.target import OtlpTarget

_PACKAGE = "opentelemetry.exporter.otlp.proto."
_MODULE = re.compile(r"opentelemetry\.exporter\.otlp\.proto\.(grpc|http)\._?(trace|log|metric)_exporter")

# These tune grpcio's pings, buffers and backoff. Any other option may change who is at the far end.
_TUNING_OPTION = re.compile(
    r"grpc\.(keepalive_|http2\.|max_|.*reconnect_backoff|.*user_agent|enable_retries|use_local_subchannel)"
)


class _Unfamiliar(Exception):
    """Its text completes "because ...", and holds no secret."""


def adopt(exporter: object, signal: Signal, *, timeout: float | None = None) -> Target | None:
    """A target that sends what *exporter* would, where and how it would. *timeout* caps an attempt."""
    home = next((cls.__module__ for cls in stock_classes(exporter)), "")
    if not home.startswith(_PACKAGE):
        return None
    from batchproc.otlp.target import attempt_timeout

    try:
        match = _MODULE.fullmatch(home)
        if not match or not signal.label.startswith(match[2]):
            raise _Unfamiliar(f"it is not an exporter of {signal.noun} that batchproc knows")
        if change := find_patch(exporter):
            raise _Unfamiliar(change)
        _require(not vars(exporter).get("_shutdown"), "it is already shut down")
        _require(not vars(exporter).get("_max_export_batch_size"), "it has its own `max_export_batch_size`")
        target = (_adopt_grpc if match[1] == "grpc" else _adopt_http)(exporter, signal)
        target.headers()
        return replace(target, timeout=attempt_timeout(target.timeout, timeout))
    except _Unfamiliar as error:
        cause = str(error)
    except Exception as error:  # its message may hold a secret
        cause = f"its endpoint, headers or other settings cannot be read ({type(error).__name__})"
    warn_once(explain(exporter, signal, cause))
    return None


def parts_of(exporter: object) -> list[object]:
    """A stock exporter, with its HTTP client and transport if it has them."""
    client = vars(exporter).get("_client")
    if ".http." in stock_classes(exporter)[0].__module__ and client is not None:
        return [exporter, client, getattr(client, "_transport", None)]
    return [exporter]


def find_patch(exporter: object) -> str | None:
    """As `find_change`, for all the parts of a stock exporter and the connections that they hold."""
    parts = parts_of(exporter)
    if change := find_change(*parts):
        return change
    stub = type(vars(exporter).get("_client"))
    if ".grpc." in stock_classes(exporter)[0].__module__ and not stub.__name__.endswith(("Stub", "_Parked")):
        return f"it sends through a {stub.__name__}"
    pool = vars(parts[-1]).get("_pool")
    if pool is not None and (any_patched(POOL_MANAGER) or {"request", "urlopen"} & vars(pool).keys()):
        return "its `PoolManager` is patched"
    return None


def connection_of(exporter: object) -> list[object]:
    """What adoption read only once. If any of it is replaced, our target is out of date."""
    parts = filter(stock_classes, parts_of(exporter))
    return [vars(part).get(name) for part in parts for name in ("_endpoint", "_session", "_pool")]


def explain(exporter: object, signal: Signal, cause: str) -> str:
    """The warning for a stock exporter in whose place we do not send."""
    return (
        f"{signal.noun} go through {printable(type(exporter).__name__)}'s own `export`, without the spool, "
        f"our retries or native encoding, because {printable(cause)}. To have those, use an unmodified "
        "exporter or a batchproc.Destination, and filter records in a processor"
    )


def _require(condition: object, cause: str = "its connection has been customised") -> None:
    if not condition:
        raise _Unfamiliar(cause)


def _following(read: Callable[[], Any], convert: Callable[[Any], Headers]) -> Callable[[], Headers]:
    """Headers that follow the exporter's, since people refresh tokens by changing those in place."""
    latest: tuple[object, Headers] = (None, {})

    def headers() -> Headers:
        nonlocal latest
        if (source := read()) != latest[0]:
            latest = source, convert(source)
        return latest[1]

    return headers


def _adopt_http(exporter: Any, signal: Signal) -> "OtlpTarget":
    from batchproc.otlp.http import HttpTransport
    from batchproc.otlp.target import OtlpTarget

    client = vars(exporter).get("_client", exporter)  # a separate object since 1.45
    limit = vars(exporter).get("_max_request_size", 0)
    target = OtlpTarget(
        signal=signal,
        protocol="http/protobuf",
        url=Url.parse(client._endpoint, "endpoint"),
        transport=partial(HttpTransport, session_method="post" if client is exporter else "request"),
        timeout=client._timeout,
        headers=_following(lambda: dict(client._headers), checked),
        compression=client._compression.value,
        max_request_bytes=limit if limit > 0 else None,
    )
    _require(target.compression in environment.COMPRESSIONS, "its compression is not gzip or deflate")
    if client is exporter:
        options = {"verify": exporter._certificate_file, "cert": exporter._client_cert}
        return _adopt_session(target, exporter, exporter._endpoint, dict, options)
    transport = client._transport
    kind = stock_classes(transport)[0].__name__
    if kind == "RequestsHTTPTransport":
        return _adopt_session(target, transport, client._endpoint, lambda: dict(client._headers), {})
    _require(kind == "Urllib3HTTPTransport")
    target = replace(target, transport=partial(HttpTransport, session_method=None))
    pool = transport._pool.connection_pool_kw
    _require(type(transport._pool).__name__ == "PoolManager" and pool["cert_reqs"] == "CERT_REQUIRED")
    _require(pool.keys() <= {"retries", "maxsize", "cert_reqs", "ca_certs", "cert_file", "key_file"})
    proxy = transport._get_proxy(client._endpoint) if hasattr(transport, "_get_proxy") else None
    return _with_route(target, proxy, pool.get("ca_certs"), pool.get("cert_file"), pool.get("key_file"))


def _with_route(target: "OtlpTarget", proxy: str | None, *files: Any) -> "OtlpTarget":
    via = parse_proxy(proxy) if proxy else None
    _require(via is None or via.scheme in ("http", "https"))
    if target.url.scheme != "https":
        return replace(target, proxy=via)
    from batchproc.otlp.tls import Tls

    paths = [os.path.abspath(file) if file else None for file in files]
    return replace(target, proxy=via, tls=Tls(*paths, system_only=True))


def _adopt_session(
    target: "OtlpTarget", holder: Any, url: str, extra: Callable[[], dict[str, str]], options: dict[str, Any]
) -> "OtlpTarget":
    """Ask `requests` what it would do with a session that nobody has customised; use any other as it is."""
    requests = sys.modules["requests"]
    control = SimpleNamespace(_session=object())
    shared = sys.getrefcount(holder._session) > sys.getrefcount(control._session)
    session = holder._session
    _require(isinstance(session, requests.Session))
    if not shared and _is_plain(session, requests):
        settings = session.merge_environment_settings(
            url, {}, None, options.get("verify"), options.get("cert")
        )
        proxy = requests.utils.select_proxy(url, settings["proxies"])
        if settings["verify"] and not str(proxy).startswith("socks"):

            def prepare(_: object) -> Headers:  # adds the login from the URL or from netrc
                return checked(
                    holder._session.prepare_request(requests.Request("POST", url, extra())).headers
                )

            headers = _following(lambda: (list(holder._session.headers.lower_items()), extra()), prepare)
            roots = (
                requests.utils.DEFAULT_CA_BUNDLE_PATH if settings["verify"] is True else settings["verify"]
            )
            pair = settings["cert"] if isinstance(settings["cert"], tuple) else (settings["cert"], None)
            return _with_route(replace(target, headers=headers), proxy, roots, *pair)
    from batchproc.otlp.session import SessionTransports

    transports = SessionTransports(session, url, **options)
    return replace(target, transport=transports, headers=_following(extra, checked), identifiable=False)


def _is_plain(session: Any, requests: Any) -> bool:
    def describe(one: Any) -> object:
        adapters = [
            (prefix, type(x), vars(x).keys(), vars(x.max_retries), x.poolmanager.connection_pool_kw)
            for prefix, x in one.adapters.items()
        ]
        return type(one), vars(one).keys(), one.auth, one.hooks, one.params, len(one.cookies), adapters

    stock_adapters = all(type(x) is requests.adapters.HTTPAdapter for x in session.adapters.values())
    return stock_adapters and describe(session) == describe(requests.Session())


def _adopt_grpc(exporter: Any, signal: Signal) -> "OtlpTarget":
    from batchproc.otlp import answers
    from batchproc.otlp.channel import COMPRESSIONS, Channels, open_channel
    from batchproc.otlp.forks import gate
    from batchproc.otlp.target import OtlpTarget

    state, grpc = vars(exporter), sys.modules["grpc"]
    export, address = exporter._client.Export, exporter._endpoint
    _require(type(export) is grpc._channel._UnaryUnaryMultiCallable and export._target == address.encode())
    core = export._channel
    _require("_channel" not in state or exporter._channel._channel is core)
    # In older exporters only the channel knows the compression. Only `gc` can see its arguments.
    pairs = next(held for held in gc.get_referents(core) if isinstance(held, tuple))
    arguments = {os.fsdecode(name): value for name, value in pairs}  # an older grpcio's names are bytes
    algorithm = arguments.get("grpc.default_compression_algorithm", 0)
    options = dict(state.get("_channel_options", ()))
    routing = {name: value for name, value in sorted(options.items()) if not _TUNING_OPTION.match(name)}
    codes = state.get("_retryable_error_codes")
    limit = options.get("grpc.max_send_message_length", 0)
    credentials = None if state.get("_insecure") else state.get("_credentials")
    url = _grpc_url(address, secure=credentials is not None)
    target = OtlpTarget(
        signal=signal,
        protocol="grpc",
        url=url or Url("grpc", address, 0),
        transport=Channels(borrowed=_Borrowed(core, export)),
        timeout=exporter._timeout,
        headers=_following(lambda: copy.copy(exporter._headers), checked),
        compression=next(name for name, number in COMPRESSIONS.items() if number == algorithm),
        retryable=answers.RETRYABLE_GRPC if codes is None else {code.name for code in codes},
        max_request_bytes=limit if limit > 0 else None,
        routing=",".join(f"{name}={value}" for name, value in routing.items()),
    )
    mixin = sys.modules[f"{_PACKAGE}grpc.exporter"].OTLPExporterMixin
    if "_insecure" not in state and "_credentials" not in mixin.__init__.__code__.co_names:
        # Up to 1.36 nothing tells whether the channel has TLS, or whose certificate it shows.
        return replace(target, identifiable=False)

    if credentials:
        target = _with_grpc_tls(target, credentials._credentials)
    if url and not routing:
        target = replace(target, proxy=proxy_from_environment(url, grpc=True))
    channels = Channels(credentials, options, None if url and not routing else address)
    reopen = partial(open_channel, address, credentials, options, target.compression)
    idle, exporter._client = exporter._channel, _Parked(exporter, reopen)
    with gate.closing():
        idle.close()
    return replace(target, transport=channels)


class _Parked:
    """Stands in for an adopted exporter's stub, and opens a new channel if anyone still uses the exporter.

    Even an idle channel keeps grpcio's threads alive, and they abort a forked child that closes descriptors.
    """

    def __init__(self, exporter: Any, reopen: Callable[[], Any]) -> None:
        self._exporter, self._reopen, self._stub = exporter, reopen, type(exporter._client)

    @property
    def Export(self) -> Any:
        self._exporter._channel = opened = self._reopen()
        self._exporter._client = stub = self._stub(opened)
        return stub.Export


class _Borrowed:
    """An old exporter's channel. The oldest exporters keep only a method that is bound to it."""

    def __init__(self, core: Any, export: Any) -> None:
        self._channel = core
        self._export = copy.copy(export)
        self._export._request_serializer = self._export._response_deserializer = None

    def unary_unary(self, method: str) -> Any:
        return self._export

    def close(self) -> None:
        self._channel.close(sys.modules["grpc"].StatusCode.CANCELLED.value[0], "Channel closed!")


def _grpc_url(address: str, *, secure: bool) -> Url | None:
    """None for an address that needs one of grpcio's other resolvers."""
    if not secure and (unix := re.fullmatch(r"unix:(?://)?(.+)", address)):
        return Url("unix", unix[1], 0)
    if plain := re.fullmatch(r"(?:dns:/{3})?([\w.-]+|\[[\w:.]+\])(?::(\d+))?", address):
        return Url.parse(f"{'https' if secure else 'http'}://{plain[1]}:{plain[2] or 443}", "endpoint")
    return None


def _with_grpc_tls(target: "OtlpTarget", core: Any) -> "OtlpTarget":
    """The exporter keeps what it read from its files. Go back to the files, so that rotation works."""
    from batchproc.otlp.tls import Tls

    if type(core).__name__ != "SSLChannelCredentials" or getattr(core, "_private_key_signer", None):
        return replace(target, identifiable=False)
    pems = [core._pem_root_certificates, core._certificate_chain, core._private_key]
    settings = ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    paths = [Path(environment.variable(target.signal, setting)[1]).absolute() for setting in settings]
    files = [str(path) if pem else None for pem, path in zip(pems, paths, strict=True)]
    held = [
        path.read_bytes() if pem and path.is_file() else None for pem, path in zip(pems, paths, strict=True)
    ]
    if pems[0] and held == [pem or None for pem in pems]:
        return replace(target, tls=Tls(*files, grpc=True))
    return replace(target, routing=target.routing + "".join((pems[1] or b"").decode().split()))
