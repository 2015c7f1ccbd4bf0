"""Checks a request's bearer token, and reads the forwarded headers that make up its tenant."""

import hmac
import re
from collections.abc import Mapping
from pathlib import Path

from batchproc.daemon.errors import Reason, RequestError
from batchproc.otlp.sender import Tenant
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError

_TENANT_VALUE = re.compile(rb"[ -~]{0,1024}")
_CREDENTIAL = re.compile(
    r"auth|cookie|token|secret|passw|credential|session|signature|jwt|key|dsn|honeycomb-team"
)


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._token = _token(settings)
        self._forwarded = [(name, name.encode()) for name in sorted(set(settings.forward_header))]
        self.reads_headers = bool(self._token or self._forwarded)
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
        if self._token:
            scheme, _, token = headers.get(b"authorization", b"").strip().partition(b" ")
            if not hmac.compare_digest(token.strip(), self._token) or scheme.lower() != b"bearer":
                raise RequestError(Reason.UNAUTHENTICATED, "the bearer token is missing or wrong")
        tenant = []
        for name, key in self._forwarded:
            if value := headers.get(key, b"").strip():
                if not _TENANT_VALUE.fullmatch(value):
                    message = f"the header {name} must be ASCII, of at most 1024 bytes"
                    raise RequestError(Reason.INVALID, message)
                tenant.append((name, value.decode()))
        return tuple(tenant)


def _token(settings: Settings) -> bytes:
    if not settings.token_file:
        return (settings.token or "").encode(errors="surrogateescape")
    source = settings.source("token_file")
    if settings.token:
        raise SettingsError(f"{source} and {settings.source('token')} are both set; remove one")
    try:
        words = Path(settings.token_file).read_bytes().removeprefix(b"\xef\xbb\xbf").split()
    except OSError as error:
        raise SettingsError(f"{source}: cannot read {settings.token_file}: {error.strerror}") from None
    if len(words) != 1:
        raise SettingsError(f"{source}: {settings.token_file} must hold the token and nothing else")
    return words[0]
