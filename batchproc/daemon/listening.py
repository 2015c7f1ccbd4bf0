"""Ports and certificates for the servers."""

import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from batchproc.daemon.routes import Route
from batchproc.host import diagnostics
from batchproc.otlp.target import OtlpTarget
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.settings.options import flag
from batchproc.settings.values import Address

SERVERS = ("grpc", "http", "admin")
BACKLOG = 1024


def listen(settings: Settings, name: str) -> list[socket.socket]:
    """Listen on every address of the setting's host, since a client's localhost may be IPv4 or IPv6."""
    host, port = address = getattr(settings, name)
    sockets: list[socket.socket] = []
    try:
        places = _resolve(host)
        for place in places:
            try:
                family = socket.AF_INET6 if ":" in place else socket.AF_INET
                both = place == "::" and socket.has_dualstack_ipv6()
                one = socket.create_server((place, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)
                sockets.append(one)
                port = sockets[0].getsockname()[1]
            except OSError as error:
                if error.errno == errno.EADDRINUSE or (place == places[-1] and not sockets):
                    raise
    except (OSError, UnicodeError) as error:
        for one in sockets:
            one.close()
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number).lower() if number > 0 else "the host is unknown"
        raise SettingsError(
            f"cannot listen on {address} ({settings.source(name)}): {cause}; "
            f"choose another with {flag(name)} HOST:PORT, or {flag(name)} off"
        ) from None
    return sockets


def address_of(sock: socket.socket) -> Address:
    return Address(*sock.getsockname()[:2])


def _resolve(host: str) -> list[str]:
    if host == "localhost":
        return ["127.0.0.1", "::1"]
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def refuse_loops(settings: Settings, routes: list[Route]) -> None:
    """Raise if a destination is one of this daemon's own ports."""
    for target in (route.first_target for route in routes):
        for name in SERVERS:
            ours = getattr(settings, name)
            if ours and isinstance(target, OtlpTarget) and _reaches(target.url.host, target.url.port, ours):
                raise SettingsError(
                    f"{settings.source('to')} {target.name} is this daemon's own {flag(name)} {ours}; "
                    f"give the backend's URL, or move {flag(name)} to another port"
                )


def _reaches(host: str, port: int, ours: Address) -> bool:
    if port != ours.port:
        return False
    with contextlib.suppress(OSError, UnicodeError):
        listening = [ipaddress.ip_address(place) for place in _resolve(ours.host)]
        for place in map(ipaddress.ip_address, _resolve(host)):
            place = getattr(place, "ipv4_mapped", None) or place
            if place.is_unspecified:  # connecting to it reaches loopback
                place = ipaddress.ip_address("127.0.0.1" if place.version == 4 else "::1")
            if place in listening or (any(one.is_unspecified for one in listening) and _is_local(str(place))):
                return True
    return False


def _is_local(place: str) -> bool:
    family = socket.AF_INET6 if ":" in place else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family) as one:
        one.bind((place, 0))
        return True
    return False


class Pems(NamedTuple):
    certificate: bytes
    key: bytes
    authorities: bytes | None


class Certificates:
    """The receivers' TLS files. They are read again for each connection, and the last valid set is kept.

    The event loop and grpcio's threads both call `refresh`, with no lock. A race only repeats the load.
    """

    def __init__(self, settings: Settings) -> None:
        certificate = settings.tls_certificate_file or ""
        self._paths = certificate, settings.tls_key_file or certificate, settings.tls_client_ca_file
        self._log = diagnostics.Throttle()
        try:
            self.pems = self._read()
            self.context = self._load()
        except OSError as error:
            cause = f"cannot read {error.filename}" if error.filename else f"they do not load ({error})"
            raise SettingsError(
                f"{settings.source('tls_certificate_file')} and its key and authorities: {cause}; "
                "give PEM files, with the key that matches the certificate and no password"
            ) from None

    @classmethod
    def of(cls, settings: Settings) -> "Certificates | None":
        if settings.tls_certificate_file:
            return cls(settings)
        for name in ("tls_key_file", "tls_client_ca_file"):
            if getattr(settings, name):
                raise SettingsError(f"{settings.source(name)} needs {flag('tls_certificate_file')} too")
        return None

    def refresh(self) -> Pems:
        try:
            if (pems := self._read()) != self.pems:
                self.context, self.pems = self._load(), pems
        except OSError as error:
            line = f"keeping the previous TLS certificates; the new ones do not load: {error}"
            self._log.warn("load", line)
        return self.pems

    def _read(self) -> Pems:
        certificate, key, authorities = (Path(path).read_bytes() if path else None for path in self._paths)
        return Pems(certificate or b"", key or b"", authorities)

    def _load(self) -> ssl.SSLContext:
        certificate, key, authorities = self._paths
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.load_cert_chain(certificate, key, password="")
        if authorities:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(authorities)
        context.sni_callback = self._on_hello
        return context

    def _on_hello(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        self.refresh()
        connection.context = self.context
