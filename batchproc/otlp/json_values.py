"""Encoding the JSON values that json.c does not write itself, repairing them as our SDK encoder does."""

import base64
import contextlib
import json
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

from batchproc.otlp.requests import ID_SIZES, is_repeated

Encoder = Callable[[Any], bytes]
"""Raises ValueError, which quotes nothing from the value, if that is beyond repair."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_SHORT_VARINTS = [bytes([number]) for number in range(0x80)]
_ANY_VALUE_FIELDS = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}


def is_supported(field: Any) -> bool:
    """A later schema's field, of a type that OTLP has never used, counts as unknown."""
    return bool(field.message_type or field.enum_type or field.type in _SCALARS)


def is_packed(field: Any) -> bool:
    return is_repeated(field) and _scalar_wire_type(field) != _DELIMITED


def tag_of(field: Any, number: int | None = None) -> bytes:
    wire_type = _DELIMITED if is_repeated(field) else _scalar_wire_type(field)
    return _varint((number or field.number) << 3 | wire_type)


def encoder_of(field: Any, tag: bytes) -> Encoder:
    """Gives the whole field, with its tag. For a message field, it gets only what is not a JSON object."""
    if field.message_type and field.message_type.name == "AnyValue":
        members = field.message_type.fields_by_name
        encoders = {
            kind: encoder_of(members[name], tag_of(members[name])) for kind, name in _ANY_VALUE_FIELDS.items()
        }
        # Some clients write a bare value where an AnyValue belongs. A null becomes an empty one.
        return lambda value: tag + _delimited(encoders.get(type(value), _not_an_object)(value))
    if field.message_type:
        return _not_an_object
    if field.name == "int_value":
        return partial(_int_value, tag, tag_of(field.containing_type.fields_by_name["string_value"]))
    encode = _scalar_encoder(field)
    if is_packed(field):
        encode = partial(_packed, encode, None if field.type == Field.TYPE_DOUBLE else 0)
    elif is_repeated(field):
        return lambda value: b"" if value is None else tag + encode(value)
    return lambda value: tag + encode(value)


def _scalar_wire_type(field: Any) -> int:
    return _DELIMITED if field.message_type else _VARINT if field.enum_type else _SCALARS[field.type][0]


def _scalar_encoder(field: Any) -> Encoder:
    """Gives what follows the tag."""
    if field.enum_type:
        numbers = {value.name: value.number for value in field.enum_type.values}
        prefix = field.enum_type.values[0].name.rpartition("_")[0] + "_"  # as in SPAN_KIND_UNSPECIFIED
        return partial(_enum, numbers | {name.removeprefix(prefix): n for name, n in numbers.items()})
    if size := ID_SIZES.get(field.name):
        return partial(_id, size)
    encode = _SCALARS[field.type][1]
    if field.name.endswith("time_unix_nano"):
        return lambda value: encode(_whole_number(value, rounded=True))
    if field.name.startswith("dropped_"):
        return _dropped_count
    if field.name == "flags" and field.type == Field.TYPE_FIXED32:  # trace flags, unlike a data point's
        return partial(_or_zero, encode)
    return encode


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


def _not_an_object(value: Any) -> bytes:
    if value is None:  # a null in an array of messages stands for no message
        return b""
    raise ValueError("expected an object")


def _text(value: Any) -> bytes:
    try:
        return _delimited((value if type(value) is str else json.dumps(value, ensure_ascii=False)).encode())
    except RecursionError:
        raise ValueError("expected a string") from None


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


def _is_digits(value: Any) -> bool:
    return type(value) is str and value.isascii() and value.removeprefix("-").isdigit()


def _whole_number(value: Any, *, rounded: bool = False) -> int | None:
    """The integer that a number or a string stands for, if any."""
    try:
        if type(value) is str:
            # `int` takes quadratic time, and no field holds an integer of that many digits.
            value = int(value) if _is_digits(value) and len(value) < 100 else float(value)
        if type(value) is int or (type(value) is float and (rounded or value.is_integer())):
            return round(value)
    except (ValueError, OverflowError):
        pass
    return None


def _integer(low: int, high: int, pack: Callable[[int], bytes], value: Any) -> bytes:
    number = value if type(value) is int else _whole_number(value)
    if number is not None and low <= number < high:
        return pack(number)
    raise ValueError(f"expected an integer from {low} to {high - 1}")


_int32 = partial(_integer, -(2**31), 2**31, _varint)
_int64 = partial(_integer, -(2**63), 2**63, _varint)


def _int_value(tag: bytes, text_tag: bytes, value: Any) -> bytes:
    """An integer beyond 64 bits becomes decimal text."""
    try:
        return tag + _int64(value)
    except ValueError:
        if (number := value if _is_digits(value) else _whole_number(value)) is None:
            raise
        return text_tag + _text(number)


def _dropped_count(value: Any) -> bytes:
    """Java writes -1 for a count that it does not know."""
    return _varint(min(max(_whole_number(value, rounded=True) or 0, 0), 2**32 - 1))


def _or_zero(encode: Encoder, value: Any) -> bytes:
    with contextlib.suppress(ValueError):
        return encode(value)
    return encode(0)


def _enum(numbers: dict[str, int], value: Any) -> bytes:
    return _or_zero(_int32, numbers.get(value.upper(), value) if type(value) is str else value)


def _packed(encode: Encoder, for_null: int | None, values: Any) -> bytes:
    if type(values) is not list:
        raise ValueError("expected an array")
    if None in values:
        values = [for_null if value is None else value for value in values]
    return _delimited(b"".join(map(encode, values)))


_SCALARS: dict[int, tuple[int, Encoder]] = {
    Field.TYPE_STRING: (_DELIMITED, _text),
    Field.TYPE_BYTES: (_DELIMITED, _base64),
    Field.TYPE_BOOL: (_VARINT, _boolean),
    Field.TYPE_DOUBLE: (_FIXED64, _double),
    Field.TYPE_INT32: (_VARINT, _int32),
    Field.TYPE_INT64: (_VARINT, _int64),
    Field.TYPE_UINT32: (_VARINT, partial(_integer, 0, 2**32, _varint)),
    Field.TYPE_UINT64: (_VARINT, partial(_integer, 0, 2**64, _varint)),
    Field.TYPE_SINT32: (_VARINT, partial(_integer, -(2**31), 2**31, lambda n: _varint(n << 1 ^ n >> 31))),
    Field.TYPE_FIXED32: (_FIXED32, partial(_integer, 0, 2**32, struct.Struct("<I").pack)),
    Field.TYPE_FIXED64: (_FIXED64, partial(_integer, 0, 2**64, struct.Struct("<Q").pack)),
    Field.TYPE_SFIXED64: (_FIXED64, partial(_integer, -(2**63), 2**63, struct.Struct("<q").pack)),
}
