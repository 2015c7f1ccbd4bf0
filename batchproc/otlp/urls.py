"""Addresses: endpoint and proxy URLs, and the standard proxy variables."""

import base64
import contextlib
import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from batchproc.host.diagnostics import warn

_PORTS = {"http": 80, "https": 443}
_URL_SAFE = "/%:@!$&'()*+,;=?"


@dataclass(frozen=True, slots=True)
class Url:
    """A parsed URL. `str` gives it without the parts that may be secret."""

    scheme: str
    host: str  # In ASCII. For the scheme "unix", the socket's path; for "grpc", an address for grpcio.
    port: int
    path: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    login: str = field(default="", repr=False)  # `user:password`, or empty

    @classmethod
    def parse(cls, text: str, what: str, schemes: tuple[str, ...] = ("http", "https")) -> "Url":
        """A `ValueError` names *what* and the cause, but never repeats the text."""
        try:
            parts = urlsplit(text)
            port, host = parts.port, (parts.hostname or "").encode("idna").decode()
        except ValueError:
            raise ValueError(f"{what} has an invalid host or port") from None
        if parts.scheme not in schemes:
            raise ValueError(f"{what} must start with http:// or https://")
        if not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
            raise ValueError(f"{what} has an invalid host or port")
        login = "" if parts.username is None else unquote(f"{parts.username}:{parts.password or ''}")
        path, query = quote(parts.path, _URL_SAFE), quote(parts.query, _URL_SAFE)
        return cls(parts.scheme, host, port or _PORTS.get(parts.scheme, 1080), path, query, login)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """What the Host header says."""
        if self.scheme == "unix":
            return "localhost"
        return self.address.removesuffix(f":{_PORTS.get(self.scheme)}")

    @property
    def resource(self) -> str:
        """What the request line says."""
        return (self.path or "/") + (f"?{self.query}" if self.query else "")

    @property
    def absolute(self) -> str:
        return f"{self.scheme}://{self.authority}{self.resource}"

    @property
    def authorization(self) -> str:
        return "Basic " + base64.b64encode(self.login.encode()).decode()

    @property
    def secrets(self) -> list[str]:
        """Some vendors put the key in the query, or in a long path segment."""
        found = [pair.rpartition("=")[2] for pair in self.query.split("&")]
        found += [segment for segment in self.path.split("/") if len(segment) > 24]
        if self.login:
            found += [*self.login.split(":", 1), self.authorization.removeprefix("Basic ")]
        return found + [unquote(secret) for secret in found]

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix:{self.host}"
        if self.scheme == "grpc":
            return self.host.rpartition("@")[2]
        return f"{self.scheme}://{self.authority}{re.sub('[^/]{25,}', '***', self.path)}"


def parse_proxy(text: str, what: str = "proxy") -> Url:
    schemes = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
    return Url.parse(text if "://" in text else f"http://{text}", what, schemes)


def proxy_from_environment(url: Url, *, grpc: bool) -> Url | None:
    """The proxy for *url*, from the variables that other clients of its protocol read."""
    exclusions = ["no_grpc_proxy"] if grpc else []
    if grpc:
        names = ["grpc_proxy", "https_proxy", "http_proxy"]
    else:
        names = [f"{url.scheme}_proxy", f"{url.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY"]
        if "REQUEST_METHOD" in os.environ and url.scheme == "http":
            names.remove("HTTP_PROXY")  # under CGI, a client's Proxy header sets it
    name, proxy = first_set(*names)
    excluded = first_set(*exclusions, "no_proxy", "NO_PROXY")[1].lower().replace(",", " ").split()
    if not proxy or url.scheme == "unix" or any(_covers(entry, url) for entry in excluded):
        return None
    via = parse_proxy(proxy, name)
    if grpc and via.scheme != "http":
        warn(f"ignoring {name}, as grpcio does: gRPC can use only an http:// proxy")
        return None
    return via


def first_set(*names: str) -> tuple[str, str]:
    """The name and value of the first variable that is not blank, or two empty strings.

    Quotes around the value are removed, since Docker's `--env-file` and Windows's `set` leave them in.
    """
    for name in names:
        if value := os.environ.get(name, "").strip():
            quoted = value[0] == value[-1] and value[0] in "\"'"
            return name, (quoted and value[1:-1].strip()) or value
    return "", ""


def _covers(entry: str, url: Url) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    suffix = "." + entry.lstrip("*.")
    return entry == "*" or f".{url.host}".endswith(suffix) or f".{url.address}".endswith(suffix)
