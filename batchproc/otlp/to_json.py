"""From a serialized request to OTLP/JSON: protobuf's JSON mapping, with hexadecimal ids and integer enums."""

import base64
import json
import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from google.protobuf.descriptor import FieldDescriptor as Field

from batchproc.otlp.requests import ID_SIZES, is_repeated, parse
from batchproc.signals import Signal

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


def to_json(signal: Signal, payload: "ReadableBuffer") -> str:
    """Turn a serialized request into one line of ASCII, without its unknown fields. ValueError if bad."""
    return json.dumps(_to_object(parse(signal, payload)), separators=(",", ":"), check_circular=False)


def _to_object(message: Any) -> dict[str, Any]:
    members = {}
    for field, value in message.ListFields():
        name, convert = _conversion(field)
        members[name] = value if convert is None else convert(value)
    return members


def _from_double(number: float) -> float | str:
    return number if math.isfinite(number) else json.dumps(number)  # NaN and Infinity, which get quoted


@cache
def _conversion(field: Any) -> tuple[str, Callable[[Any], Any] | None]:
    convert: Callable[[Any], Any] | None = None
    if field.message_type:
        convert = _to_object
    elif field.type == Field.TYPE_BYTES:
        convert = bytes.hex if field.name in ID_SIZES else lambda data: base64.b64encode(data).decode()
    elif field.cpp_type in (Field.CPPTYPE_INT64, Field.CPPTYPE_UINT64):
        convert = str
    elif field.cpp_type in (Field.CPPTYPE_DOUBLE, Field.CPPTYPE_FLOAT):
        convert = _from_double
    if not is_repeated(field):
        return field.json_name, convert
    return field.json_name, list if convert is None else lambda items: list(map(convert, items))
