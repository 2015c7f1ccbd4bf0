"""Checks a request's bearer token, and reads the forwarded headers that make up its tenant."""

import hmac
import math
import re
from collections.abc import Callable, Mapping
from functools import partial

from batchproc.daemon.errors import Reason, RequestError
from batchproc.host import clock
from batchproc.otlp.sender import Tenant
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.settings.references import Rotating, read_secret

REREAD_SECONDS = 1.0  # how long a token that has left its file may still be accepted

_TENANT_VALUE = re.compile(rb"[ -~]{0,1024}")
_CREDENTIAL = re.compile(
    r"auth|cookie|token|secret|passw|credential|session|signature|jwt|key|dsn|honeycomb-team"
)


class Authenticator:
    """It belongs to one thread."""

    def __init__(self, settings: Settings) -> None:
        self._source = _token_source(settings)
        self._tokens: list[bytes] = []
        self._read_at = -math.inf
        self._forwarded = [(name, name.encode()) for name in sorted(set(settings.forward_header))]
        self.reads_headers = bool(self._source or self._forwarded)
        for name, _ in self._forwarded:
            source = f"{settings.source('forward_header')} {name}"
            if name == "host" or name.endswith("-bin"):
                raise SettingsError(f"{source}: this header cannot be forwarded; remove it")
            if _CREDENTIAL.search(name) and settings.store != "memory":
                raise SettingsError(
                    f"{source}: it looks like a credential, and forwarded values are stored with the data; "
                    "use --store memory, or give the backend's credential with --header"
                )

    def admit(self, headers: Mapping[bytes, bytes]) -> Tenant:
        if self._source:
            scheme, _, token = headers.get(b"authorization", b"").strip().partition(b" ")
            if scheme.lower() != b"bearer" or not self._accepts(token.strip(), self._source):
                raise RequestError(Reason.UNAUTHENTICATED, "the bearer token is missing or wrong")
        tenant = []
        for name, key in self._forwarded:
            if value := headers.get(key, b"").strip():
                if not _TENANT_VALUE.fullmatch(value):
                    message = f"the header {name} must be ASCII, of at most 1024 bytes"
                    raise RequestError(Reason.INVALID, message)
                tenant.append((name, value.decode()))
        return tuple(tenant)

    def _accepts(self, token: bytes, source: Callable[[], str]) -> bool:
        """An unknown token is looked for again at once, since clients do not retry a 401."""

        def is_known() -> bool:
            return any(hmac.compare_digest(token, known) for known in self._tokens)

        if clock.monotonic() < self._read_at + REREAD_SECONDS and is_known():
            return True
        self._tokens = [
            line.strip().encode(errors="surrogateescape") for line in source().split("\n") if line.strip()
        ]
        self._read_at = clock.monotonic()
        return is_known()


def _token_source(settings: Settings) -> Callable[[], str] | None:
    """It gives the tokens, one to a line."""
    token, path, source = settings.token, settings.token_file, settings.source("token_file")
    if path and token:
        raise SettingsError(f"{source} and {settings.source('token')} are both set; remove one")
    if path:
        return Rotating(path, partial(_read_tokens, path, source)).read
    if isinstance(token, Rotating):
        return token.read
    return (lambda: token) if token else None


def _read_tokens(path: str, source: str) -> str:
    lines = read_secret(path, source).splitlines()
    tokens = [line for line in lines if line.strip() and (len(lines) == 1 or line.lstrip()[0] != "#")]
    if not tokens or any(len(line.split()) > 1 for line in tokens):
        raise SettingsError(f"{source}: {path} must hold one token on each line, and nothing else")
    return "\n".join(tokens)
