"""Parsing JSON as clients really write it, with errors that name the cause and the place."""

import json
import re
from typing import Any

import msgspec

from batchproc.otlp.requests import MAX_NESTING, fault_at

# What msgspec refuses and clients write: JavaScript's half of an emoji, Python's bare NaN, and a number
# that may be beyond the range of a double.
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HUGE = rb"(?<![\w.+-])-?(?=[\d.]{100}|[\d.]+[eE]\+?\d{3})\d+(?:\.\d+)?(?:[eE][+-]?\d+)?"
_LAX = re.compile(rb"%b(?!%b)|(?<!%b)%b|(NaN|-?Infinity|%b)" % (_HIGH, _LOW, _HIGH, _LOW, _HUGE))

_STRING_OR_BRACKET = re.compile(rb'"[^"]*"?|([\[{])|([\]}])')
_MAX_DEPTH = 2 * MAX_NESTING + 2
"""Bracket depth. A message takes at most two, so anything deeper is an unknown field or is rejected."""

_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")


def is_json(request: bytes) -> bool:
    """Tell a request in JSON from one in protobuf.

    Protobuf starts with 0x0a, a line feed, and its next byte may be a brace. But its records are under
    the tag 0x12, which JSON never holds.
    """
    return bool(_JSON_OBJECT.match(request)) and not (request.startswith(b"\n") and b"\x12" in request)


def parse(data: bytes | str, decoder: "msgspec.json.Decoder[Any]") -> Any:
    """Raises `json.JSONDecodeError` for bad syntax, and ValueError for any other fault."""
    text = data if isinstance(data, str) else _decoded(data)
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeEncodeError, RecursionError):
        strict = _repaired(text.removeprefix("\ufeff").encode(errors="backslashreplace"))
    try:
        return _parse_strict(strict, decoder)
    except RecursionError:
        return _parse_strict(_pruned(strict), decoder)


def _parse_strict(data: bytearray, decoder: "msgspec.json.Decoder[Any]") -> Any:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)  # bad syntax is the cause, wherever it comes
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise _bad_value(str(error)) from None
    except msgspec.DecodeError as error:
        raise _bad_syntax(str(error), data) from None


def _decoded(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding, "surrogatepass")  # Java writes an emoji as two encoded surrogates
    except UnicodeDecodeError:
        return data.decode(encoding, "replace")


def _without_escapes(data: bytes | bytearray) -> bytes | bytearray:
    """A text of the same length, in which every quote starts or ends a string."""
    return data.replace(b"\\\\", b"..").replace(b'\\"', b"..")


def _repaired(data: bytes) -> bytearray:
    """The text with U+FFFD for each lone surrogate, and quotes around each NaN, Infinity and huge number."""
    plain = _without_escapes(data)
    repaired, at, quotes = bytearray(), 0, 0
    for match in _LAX.finditer(plain):
        quotes += plain.count(b'"', at, match.start())
        repaired += data[at : match.start()]
        found = data[match.start() : match.end()]
        repaired += rb"\ufffd" if not match[1] else found if quotes % 2 else b'"%b"' % found
        at = match.end()
    return repaired + data[at:]


def _pruned(data: bytearray) -> bytearray:
    """The text with null for each array and object that is too deep for the parser's stack."""
    pruned, at, depth = bytearray(), 0, 0
    for match in _STRING_OR_BRACKET.finditer(_without_escapes(data)):
        if match[1] and (depth := depth + 1) == _MAX_DEPTH + 1:
            pruned += data[at : match.start()] + b"null"
        elif match[2] and (depth := depth - 1) == _MAX_DEPTH:
            at = match.end()
    if depth > _MAX_DEPTH:
        raise ValueError(
            f"invalid JSON: it is cut short, and messages are nested more than {MAX_NESTING} deep"
        )
    return pruned + data[at:]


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
