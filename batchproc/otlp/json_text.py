"""Parsing JSON as clients really write it, with errors that name the cause and the place."""

import json
import re
from typing import Any

import msgspec

from batchproc.otlp.requests import MAX_NESTING, fault_at

# What msgspec refuses and clients write: JavaScript's half of an emoji, and Python's bare NaN.
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LAX = re.compile(rb"%b(?!%b)|(?<!%b)%b|(NaN|-?Infinity)" % (_HIGH, _LOW, _HIGH, _LOW))


def parse(data: bytes | str, decoder: "msgspec.json.Decoder[Any]") -> Any:
    """Raises `json.JSONDecodeError` for bad syntax, and ValueError for any other fault."""
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError as error:
        raise ValueError(f"invalid JSON: {error}") from None
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeEncodeError, RecursionError):
        strict = _mended(text.removeprefix("\ufeff").encode(errors="backslashreplace"))
    try:
        msgspec.json.decode(strict, type=msgspec.Raw)  # bad syntax is the cause, wherever it comes
        return decoder.decode(strict)
    except RecursionError:
        raise ValueError(f"messages are nested more than {MAX_NESTING} deep") from None
    except msgspec.ValidationError as error:
        raise _bad_value(str(error)) from None
    except msgspec.DecodeError as error:
        raise _bad_syntax(str(error), strict) from None


def _mended(data: bytes) -> bytearray:
    """The text with U+FFFD for each lone surrogate, and with quotes around each NaN and Infinity."""
    plain = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")  # now every quote starts or ends a string
    mended, at, quotes = bytearray(), 0, 0
    for match in _LAX.finditer(plain):
        quotes += plain.count(b'"', at, match.start())
        mended += data[at : match.start()]
        mended += rb"\ufffd" if not match[1] else match[1] if quotes % 2 else b'"%b"' % match[1]
        at = match.end()
    return mended + data[at:]


def _bad_value(message: str) -> ValueError:
    cause, _, path = message.removesuffix("`").partition(" - at `$.")
    if not path:
        return ValueError("expected a JSON object at the top level")
    container = re.match(r"Expected `(object|array)", cause)
    return fault_at(path.split("."), f"expected an {container[1]}" if container else cause.lower())


def _bad_syntax(message: str, data: bytearray) -> json.JSONDecodeError:
    found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", message)
    cause, end = (found[1], int(found[2])) if found else ("it is cut short", len(data))
    before = data[:end].decode(errors="ignore")
    return json.JSONDecodeError(f"invalid JSON: {cause}", before, len(before))
