"""Request headers: checking them, and keeping their values out of messages."""

import base64
import contextlib
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

Headers = dict[str, bytes]
"""Checked, with names in lower case. A repeated name holds its values joined by commas."""

HeaderInput = Mapping[str, str | bytes] | Iterable[tuple[str, str | bytes]]

# The senders write these themselves.
_FRAMING = re.compile(
    "(grpc-)?accept-encoding|(proxy-)?connection|content-(encoding|length|type)|expect|keep-alive|te"
    "|grpc-(encoding|internal-encoding-request|timeout)|transfer-encoding|upgrade"
)
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def checked(headers: HeaderInput) -> Headers:
    """Raises a `ValueError` that holds no header value."""
    try:
        items = headers.items() if isinstance(headers, Mapping) else headers
        pairs = [(name, value) for name, value in items]
    except (TypeError, ValueError):
        raise ValueError(f"headers must map names to values, not be a {type(headers).__name__}") from None
    result: Headers = {}
    for name, value in pairs:
        if not isinstance(name, str) or not _NAME.fullmatch(name := name.strip().lower()):
            raise ValueError("a header name is empty, or holds more than letters, digits and dashes")
        if isinstance(value, str):
            value = value.strip().encode(errors="replace")
        elif not isinstance(value, bytes):
            raise ValueError(f"header {name} must be text, not {type(value).__name__}")
        elif name.endswith("-bin"):
            value = base64.b64encode(value)
        if _CONTROL.search(value):
            raise ValueError(f"header {name} holds a line break or another control character")
        if not _FRAMING.fullmatch(name):
            result[name] = result[name] + b"," + value if name in result else value
    return result


def redact(text: str, headers: Headers, secrets: Iterable[str]) -> str:
    """Mask *secrets* and header values, whole or in part, wherever a backend has echoed them."""
    hidden = set(secrets)
    for name, raw in headers.items():
        if name not in ("user-agent", "accept", "host"):
            value = raw.decode(errors="replace")
            hidden.update([value, quote(value, ""), *re.split(r"[\s,;=\"]+", value)])
            if value.lower().startswith("basic "):
                with contextlib.suppress(ValueError):
                    hidden.update(base64.b64decode(value[6:]).decode().split(":", 1))
    for secret in sorted(hidden - {"", "Basic", "Bearer"}, key=len, reverse=True):
        # A very short value would match inside ordinary words and numbers.
        if len(secret) > 3:
            text = text.replace(secret, "***")
        elif secret in text:
            text = re.sub(rf"(?<![\w.]){re.escape(secret)}(?!\.?\w)", "***", text)
    return text
