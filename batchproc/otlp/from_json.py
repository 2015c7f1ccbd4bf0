"""From OTLP/JSON to a serialized request.

msgspec parses it into structs that are made once from protobuf's descriptors, and json.c writes those out.
That is faster than protobuf's `json_format`, and can name the place of a bad value.
"""

import base64
import struct
from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from types import GenericAlias
from typing import Any, NamedTuple, TypedDict

import msgspec
from google.protobuf.descriptor import FieldDescriptor as Field

from batchproc import _native
from batchproc.otlp import json_text
from batchproc.otlp.requests import ID_SIZES, MAX_NESTING, fault_at, is_repeated, request_type
from batchproc.otlp.signals import Signal


def from_json(data: bytes | str, signal: Signal | None = None) -> tuple[Signal, bytes]:
    """Turn one JSON request into a valid serialized one, or raise ValueError with the cause and place.

    Without a *signal*, the top-level key tells it.
    """
    decoder, requests = _schema()
    document = json_text.parse(data, decoder)
    signal = _signal_of(document, signal, requests)
    kind, plan = requests[signal]
    request = kind(*(document.get(slot.key) for slot in plan))
    path: list[str] = []
    try:
        return signal, _native.encode_document(plan, request, MAX_NESTING, path)
    except ValueError as error:
        raise fault_at(path[::-1], str(error)) from None


def _signal_of(document: dict[str, Any], expected: Signal | None, requests: "_Requests") -> Signal:
    found = [signal for signal, (_, plan) in requests.items() if any(slot.key in document for slot in plan)]
    if expected is None and len(found) == 1:
        return found[0]
    if expected is not None and (expected in found or not found):
        return expected
    keys = {signal: plan[0].key for signal, (_, plan) in requests.items()}
    wanted = f"exactly one of {', '.join(keys.values())}" if expected is None else keys[expected]
    present = " and ".join(keys[signal] for signal in found) or "none"
    raise ValueError(f"expected {wanted} at the top level, but found {present}")


# json.c writes the usual values. For the others, an encoder gives what follows the tag, or raises ValueError.

_Encoder = Callable[[Any], bytes]
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_SHORT_VARINTS = [bytes([number]) for number in range(0x80)]


def _varint(number: int) -> bytes:
    if 0 <= number < 0x80:
        return _SHORT_VARINTS[number]
    number &= 2**64 - 1
    out = bytearray()
    while number >= 0x80:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _delimited(data: bytes) -> bytes:
    return _varint(len(data)) + data


def _not_text(_: Any) -> bytes:
    raise ValueError("expected a string")  # json.c writes every string itself


def _id(size: int, value: Any) -> bytes:
    try:
        data = bytes.fromhex(value)
        if len(data) in (0, size):
            return _delimited(data)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"expected {2 * size} hexadecimal digits")


def _base64(value: Any) -> bytes:
    try:
        text = value.rstrip("=")
        return _delimited(base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True))
    except (AttributeError, ValueError):
        raise ValueError("expected base64") from None


def _boolean(value: Any) -> bytes:
    if type(value) is not bool:
        raise ValueError("expected true or false")
    return _SHORT_VARINTS[value]


def _double(value: Any) -> bytes:
    try:
        if type(value) is not bool:
            return struct.pack("<d", float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError('expected a number, "NaN", "Infinity" or "-Infinity"')


def _integer(low: int, high: int, pack: Callable[[int], bytes], value: Any) -> bytes:
    try:
        if type(value) is str:
            value = int(value) if value.lstrip("-").isdigit() else float(value)
        if (type(value) is int or (type(value) is float and value.is_integer())) and low <= value < high:
            return pack(int(value))
    except ValueError:
        pass
    raise ValueError(f"expected an integer from {low} to {high - 1}")


_int32 = partial(_integer, -(2**31), 2**31, _varint)


def _enum(numbers: dict[str, int], value: Any) -> bytes:
    try:
        return _int32(numbers.get(value.upper(), value) if type(value) is str else value)
    except ValueError:
        raise ValueError(f"expected an integer, or a name such as {list(numbers)[1]}") from None


_SCALARS: dict[int, tuple[int, _Encoder]] = {
    Field.TYPE_STRING: (_DELIMITED, _not_text),
    Field.TYPE_BYTES: (_DELIMITED, _base64),
    Field.TYPE_BOOL: (_VARINT, _boolean),
    Field.TYPE_DOUBLE: (_FIXED64, _double),
    Field.TYPE_INT32: (_VARINT, _int32),
    Field.TYPE_INT64: (_VARINT, partial(_integer, -(2**63), 2**63, _varint)),
    Field.TYPE_UINT32: (_VARINT, partial(_integer, 0, 2**32, _varint)),
    Field.TYPE_UINT64: (_VARINT, partial(_integer, 0, 2**64, _varint)),
    Field.TYPE_SINT32: (_VARINT, partial(_integer, -(2**31), 2**31, lambda n: _varint(n << 1 ^ n >> 31))),
    Field.TYPE_FIXED32: (_FIXED32, partial(_integer, 0, 2**32, struct.Struct("<I").pack)),
    Field.TYPE_FIXED64: (_FIXED64, partial(_integer, 0, 2**64, struct.Struct("<Q").pack)),
    Field.TYPE_SFIXED64: (_FIXED64, partial(_integer, -(2**63), 2**63, struct.Struct("<q").pack)),
}


_Quick = IntEnum("_Quick", "TEXT SPAN_ID TRACE_ID DOUBLE SMALL VARINT FIXED32 FIXED64")
_QUICK_IDS = {8: _Quick.SPAN_ID, 16: _Quick.TRACE_ID}
_QUICK = {
    Field.TYPE_STRING: _Quick.TEXT,
    Field.TYPE_DOUBLE: _Quick.DOUBLE,
    Field.TYPE_FIXED32: _Quick.FIXED32,
    **dict.fromkeys((Field.TYPE_ENUM, Field.TYPE_INT32, Field.TYPE_UINT32), _Quick.SMALL),
    **dict.fromkeys((Field.TYPE_INT64, Field.TYPE_UINT64), _Quick.VARINT),
    **dict.fromkeys((Field.TYPE_FIXED64, Field.TYPE_SFIXED64), _Quick.FIXED64),
}


def _packed(encode: _Encoder, values: list[Any]) -> bytes:
    return _delimited(b"".join(map(encode, values)))


class _Slot(NamedTuple):
    """One spelling of a field's name, as json.c reads it."""

    key: str
    tag: bytes
    how: Any
    """An encoder, or the plan of its message type."""
    repeated: bool
    """Each item of an array gets a tag."""
    alternative: bool
    quick: int
    """How json.c may write it, or 0."""


class _Message(NamedTuple):
    kind: Any
    """Its struct."""
    plan: list[_Slot]
    """In the order of the struct's slots, which is that of the fields' numbers."""


_Requests = dict[Signal, _Message]


@cache
def _schema() -> tuple["msgspec.json.Decoder[Any]", _Requests]:
    """The decoder takes a request of any signal, and gives a dict of its top-level keys."""
    known: dict[Any, _Message] = {}
    requests = {signal: _message(request_type(signal).DESCRIPTOR, known) for signal in Signal}
    top = {
        slot.key: annotation
        for kind, plan in requests.values()
        for slot, annotation in zip(plan, kind.__annotations__.values(), strict=True)
    }
    return msgspec.json.Decoder(TypedDict("Request", top, total=False)), requests  # type: ignore[operator]


def _message(descriptor: Any, known: dict[Any, _Message]) -> _Message:
    if descriptor in known:
        return known[descriptor]
    fields = {
        key: field
        for field in sorted(descriptor.fields, key=lambda field: field.number)
        # A later schema's field, of a type that OTLP has never used, counts as unknown.
        if field.message_type or field.enum_type or field.type in _SCALARS
        for key in (field.json_name, field.name)
    }
    keys = {f"slot{index:03}": key for index, key in enumerate(fields)}  # Python sorts slots by name
    kind = msgspec.defstruct(descriptor.name, [(name, Any, None) for name in keys], rename=keys, gc=False)
    message = known[descriptor] = _Message(kind, [])
    annotations: dict[str, Any] = dict.fromkeys(keys, Any)
    for name, key in keys.items():
        field = fields[key]
        inner = field.message_type and _message(field.message_type, known)
        message.plan.append(_slot(key, field, inner))
        if is_repeated(field):
            annotations[name] = GenericAlias(list, inner.kind if inner else Any) | None
        elif inner:
            annotations[name] = inner.kind | None
    kind.__annotations__ = annotations  # only now, since a value can hold values
    return message


def _slot(key: str, field: Any, inner: _Message | None) -> _Slot:
    repeated = is_repeated(field)
    quick: int = _QUICK.get(field.type, 0)
    how: Any
    if inner:
        wire_type, how = _DELIMITED, inner.plan
    elif field.enum_type:
        wire_type, how = _VARINT, partial(_enum, {v.name: v.number for v in field.enum_type.values})
    elif size := ID_SIZES.get(field.name):
        wire_type, how, quick = _DELIMITED, partial(_id, size), _QUICK_IDS[size]
    else:
        wire_type, how = _SCALARS[field.type]
    if repeated and wire_type != _DELIMITED:
        wire_type, how, repeated, quick = _DELIMITED, partial(_packed, how), False, 0
    alternative = field.containing_oneof is not None and len(field.containing_oneof.fields) > 1
    return _Slot(key, _varint(field.number << 3 | wire_type), how, repeated, alternative, quick)
