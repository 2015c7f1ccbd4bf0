"""Cross-origin resource sharing, which lets the listed origins' pages send from a browser."""

import re

from batchproc.settings.daemon import Settings

PREFLIGHT_SECONDS = 7200  # the longest that Chromium remembers one
_HEADER_NAMES = re.compile(rb"[\w-]+(, ?[\w-]+)*")


class Cors:
    def __init__(self, settings: Settings) -> None:
        label = r"[a-z0-9.-]+"
        anywhere = r"[a-z][a-z0-9+.-]*://[][a-z0-9.:_-]+"
        choices = [
            anywhere if one == "*" else re.escape(one).replace(r"\*", label) for one in settings.cors_origin
        ]
        self._allowed = re.compile("|".join(choices).encode()).fullmatch

    def headers_for(self, request: dict[bytes, bytes]) -> bytes:
        """What any response must have. A beacon always carries credentials, so those are allowed."""
        if not self._allowed(origin := request.get(b"origin", b"").strip()):
            return b""
        return (
            b"Access-Control-Allow-Origin: %b\r\nAccess-Control-Allow-Credentials: true\r\n"
            b"Access-Control-Expose-Headers: Retry-After\r\nVary: Origin\r\n" % origin
        )

    def preflight(self, request: dict[bytes, bytes]) -> bytes:
        """The further headers for an OPTIONS request from an origin that is allowed."""
        names = request.get(b"access-control-request-headers", b"").strip()
        allowed = b"Access-Control-Allow-Headers: %b\r\n" % names if _HEADER_NAMES.fullmatch(names) else b""
        return b"Access-Control-Allow-Methods: POST\r\nAccess-Control-Max-Age: %d\r\n%b" % (
            PREFLIGHT_SECONDS,
            allowed,
        )
