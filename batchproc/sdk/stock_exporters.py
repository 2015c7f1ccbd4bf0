"""A target that sends what a stock OTLP exporter would, where and how it would."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchproc._native import Snapshot
from batchproc.host import clock
from batchproc.host.diagnostics import printable, warn_once
from batchproc.internals import exporters, patches
from batchproc.internals.exporters import GrpcSettings, HttpSettings, Unfamiliar, require
from batchproc.otlp import environment
from batchproc.otlp.headers import Headers, checked
from batchproc.otlp.patches import is_pool_patched
from batchproc.otlp.urls import Url, parse_proxy, proxy_from_environment
from batchproc.signals import Signal

if TYPE_CHECKING:
    from batchproc.otlp.target import OtlpTarget

STALE = Snapshot({}, None, 1)  # it never holds

# These tune grpcio's pings, buffers and backoff. Any other option may change who is at the far end.
_TUNING_OPTION = re.compile(
    r"grpc\.(keepalive_|http2\.|max_|.*reconnect_backoff|.*user_agent|enable_retries|use_local_subchannel)"
)


def target_of(
    exporter: object, signal: Signal, *, timeout: float | None = None, export: object = None
) -> "OtlpTarget | None":
    """None if its own `export` must be used, which is logged if it is stock. *timeout* caps an attempt.

    A hook passes the *export* that it replaced.
    """
    if not exporters.is_stock_exporter(exporter):
        return None
    from batchproc.otlp.target import attempt_timeout

    try:
        settings = exporters.settings_of(exporter, signal, export)
        if isinstance(settings, HttpSettings):
            target = _http(settings, signal)
        else:
            target = _grpc(exporter, settings, signal)
        target.headers()
        return replace(target, timeout=attempt_timeout(target.timeout, timeout))
    except Unfamiliar as error:
        cause = str(error)
    except Exception as error:  # its message may hold a secret
        cause = f"its endpoint, headers or other settings cannot be read ({type(error).__name__})"
    if export or not _reaches_hook(exporter, cause):
        warn_of_own_export(exporter, signal, cause)
    return None


def _reaches_hook(exporter: object, cause: str) -> bool:
    """Whether only `export` itself is changed, and our hook beneath it keeps the spool."""
    return cause in ("its `export` is patched", "its class overrides `export`") and patches.has_hook(exporter)


def warn_of_patch(exporter: object, signal: Signal, cause: str) -> None:
    if not _reaches_hook(exporter, cause):
        warn_of_own_export(exporter, signal, cause)


class PatchWatch:
    """Notices changes to a stock exporter in whose place we send. Each field is replaced whole."""

    def __init__(self, exporter: object, signal: Signal, export: object = None) -> None:
        self._exporter, self._signal, self._export = exporter, signal, export
        self._connection = patches.connection_of(exporter)
        self._encoder_was_patched = patches.is_encoder_patched(signal)
        self._latest: tuple[Snapshot, str | None, float] = (STALE, None, 0.0)

    def look(self) -> tuple[Snapshot, str | None]:
        """A snapshot, and why records must go through the exporter's `export` while that holds, if at all."""
        snapshot = Snapshot(*patches.snapshot(self._exporter), *patches.encoder_snapshot(self._signal))
        patch = self.find()
        # Another thread may have patched or restored it meanwhile.
        return snapshot if snapshot.holds() else STALE, patch

    def find(self) -> str | None:
        if change := patches.find_change(self._exporter, self._export):
            return change
        if patches.connection_of(self._exporter) != self._connection:
            return "its endpoint or session has been replaced"
        if is_pool_patched(self._connection[-1]):
            return "its `PoolManager` is patched"
        if not self._encoder_was_patched and patches.is_encoder_patched(self._signal):
            return "the stock encoder is patched"
        return None

    def find_cheaply(self) -> str | None:
        """As `find`. A snapshot misses some of the encoder's helpers, so it is trusted for a second."""
        snapshot, patch, until = self._latest
        if clock.monotonic() > until or not snapshot.holds():
            self._latest = _, patch, _ = *self.look(), clock.monotonic() + 1.0
        return patch


def warn_of_own_export(exporter: object, signal: Signal, cause: str) -> None:
    warn_once(
        f"{signal.noun} go through {printable(type(exporter).__name__)}'s own `export`, without the spool, "
        f"our retries or native encoding, because {printable(cause)}. To have those, use an unmodified "
        "exporter or a batchproc.Destination, and filter records in a processor"
    )


def _following(read: Callable[[], Any], convert: Callable[[Any], Headers]) -> Callable[[], Headers]:
    """Headers that follow the exporter's, since people refresh tokens by changing those in place."""
    latest: tuple[object, Headers] = (None, {})

    def headers() -> Headers:
        nonlocal latest
        if (source := read()) != latest[0]:
            latest = source, convert(source)
        return latest[1]

    return headers


def _http(settings: HttpSettings, signal: Signal) -> "OtlpTarget":
    from batchproc.otlp.http import HttpTransport
    from batchproc.otlp.target import OtlpTarget

    require(settings.compression in environment.COMPRESSIONS, "its compression is not gzip or deflate")
    target = OtlpTarget(
        signal=signal,
        protocol="http/protobuf",
        url=Url.parse(settings.endpoint, "endpoint"),
        transport=partial(HttpTransport, session_method=settings.session_method),
        timeout=settings.timeout,
        headers=_following(settings.headers, checked),
        compression=settings.compression,
        max_request_bytes=max(settings.max_request_bytes, 0) or None,
    )
    if settings.session_method:
        return _with_session(target, settings)
    return _with_proxy_and_tls(target, settings.proxy, *settings.tls_files)


def _with_proxy_and_tls(target: "OtlpTarget", proxy: str | None, *files: Any) -> "OtlpTarget":
    via = parse_proxy(proxy) if proxy else None
    require(via is None or via.scheme in ("http", "https"))
    if target.url.scheme != "https":
        return replace(target, proxy=via)
    from batchproc.otlp.tls import Tls

    paths = [os.path.abspath(file) if file else None for file in files]
    return replace(target, proxy=via, tls=Tls(*paths, system_only=True))


def _with_session(target: "OtlpTarget", settings: HttpSettings) -> "OtlpTarget":
    """Do what `requests` would with a plain session. Send through one that is, or becomes, customised."""
    from batchproc.otlp.session import SessionTransports

    requests = sys.modules["requests"]
    session, url, options = settings.session, settings.endpoint, settings.session_options
    require(isinstance(session, requests.Session))
    transports = SessionTransports(session, url, **options)
    through_session = replace(target, transport=transports, identifiable=False)
    describe = partial(_describe, stock=requests.adapters.HTTPAdapter)
    plain = describe(requests.Session())
    merged = session.merge_environment_settings(url, {}, None, options.get("verify"), options.get("cert"))
    proxy = requests.utils.select_proxy(url, merged["proxies"])
    if describe(session) != plain or not merged["verify"] or str(proxy).startswith("socks"):
        return through_session

    def route() -> object:
        return session.verify, session.cert, session.trust_env, dict(session.proxies)

    def prepare(_: object) -> Headers:  # adds the login from the URL or from netrc
        return checked(session.prepare_request(requests.Request("POST", url, settings.headers())).headers)

    initial, roots, pair = route(), merged["verify"], merged["cert"]
    target = replace(
        target,
        headers=_following(lambda: (list(session.headers.lower_items()), settings.headers()), prepare),
        successor=lambda: None if (describe(session), route()) == (plain, initial) else through_session,
    )
    roots = requests.utils.DEFAULT_CA_BUNDLE_PATH if roots is True else roots
    return _with_proxy_and_tls(target, proxy, roots, *(pair if isinstance(pair, tuple) else (pair, None)))


def _describe(session: Any, stock: Any) -> object:
    """A value that differs from a new session's once the session has been customised."""
    adapters = [
        (prefix, type(x) is stock and (vars(x).keys(), vars(x.max_retries), x.poolmanager.connection_pool_kw))
        for prefix, x in list(session.adapters.items())
    ]
    additions = session.auth, session.hooks, session.params, len(session.cookies)
    return type(session), vars(session).keys(), additions, adapters


def _grpc(exporter: object, settings: GrpcSettings, signal: Signal) -> "OtlpTarget":
    from batchproc.internals.grpcio import COMPRESSIONS, open_channel
    from batchproc.otlp import results
    from batchproc.otlp.channel import Channels
    from batchproc.otlp.forks import gate
    from batchproc.otlp.target import OtlpTarget

    address, credentials, options = settings.address, settings.credentials, settings.options
    routing = [f"{name}={value}" for name, value in sorted(options.items()) if not _TUNING_OPTION.match(name)]
    url = _grpc_url(address, secure=credentials is not None)
    target = OtlpTarget(
        signal=signal,
        protocol="grpc",
        url=url or Url("grpc", address, 0),
        transport=Channels(credentials, options, None if url and not routing else address),
        timeout=settings.timeout,
        headers=_following(settings.headers, checked),
        compression=next(name for name, number in COMPRESSIONS.items() if number == settings.compression),
        retryable=results.RETRYABLE_GRPC if settings.retryable is None else settings.retryable,
        max_request_bytes=max(options.get("grpc.max_send_message_length", 0), 0) or None,
        routing=",".join(routing),
    )
    if settings.channel:
        return replace(target, transport=Channels(borrowed=settings.channel), identifiable=False)
    if pems := settings.pems:
        target = _with_grpc_tls(target, pems)
    elif credentials:
        target = replace(target, identifiable=False)
    if url and not routing:
        target = replace(target, proxy=proxy_from_environment(url, grpc=True))
    reopen = partial(open_channel, address, credentials, options, target.compression)
    idle = exporters.detach_channel(exporter, reopen)
    with gate.closing():
        idle.close()
    return target


def _grpc_url(address: str, *, secure: bool) -> Url | None:
    """None for an address that needs one of grpcio's other resolvers."""
    if not secure and (unix := re.fullmatch(r"unix:(?://)?(.+)", address)):
        return Url("unix", unix[1], 0)
    if plain := re.fullmatch(r"(?:dns:/{3})?([\w.-]+|\[[\w:.]+\])(?::(\d+))?", address):
        return Url.parse(f"{'https' if secure else 'http'}://{plain[1]}:{plain[2] or 443}", "endpoint")
    return None


def _with_grpc_tls(target: "OtlpTarget", pems: list[bytes | None]) -> "OtlpTarget":
    """The exporter keeps what it read from its files. Go back to the files, so that rotation works."""
    from batchproc.otlp.tls import Tls

    settings = ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    paths = [Path(environment.variable(target.signal, setting)[1]).absolute() for setting in settings]
    files = [str(path) if pem else None for pem, path in zip(pems, paths, strict=True)]
    held = [Path(file).read_bytes() if file and os.path.isfile(file) else None for file in files]
    if pems[0] and held == [pem or None for pem in pems]:
        return replace(target, tls=Tls(*files, grpc=True))
    return replace(target, routing=target.routing + "".join((pems[1] or b"").decode().split()))
