"""From OTLP/JSON to a serialized request.

msgspec parses it into structs that are made once from protobuf's descriptors, and json.c writes those out.
That is faster than protobuf's `json_format`, and can name the place of a bad value.
"""

import contextlib
from enum import IntEnum
from functools import cache
from types import GenericAlias
from typing import Any, NamedTuple, TypedDict

import msgspec
from google.protobuf.descriptor import FieldDescriptor as Field

from batchproc import _native
from batchproc.otlp import json_text, json_values
from batchproc.otlp.requests import (
    ID_SIZES,
    MAX_NESTING,
    RETIRED_FIELD,
    ValidRequest,
    fault_at,
    fields_of,
    is_repeated,
    repair,
    request_type,
)
from batchproc.signals import Signal

_ANY_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


def from_json(data: bytes | str, signal: Signal | None = None) -> ValidRequest:
    """Turn one JSON request into a valid serialized one, without the records that are beyond repair.

    Without a *signal*, the top-level key decides it. Raises ValueError if the text is no request at all.
    """
    decoder, requests = _schema()
    document = json_text.parse(data, decoder)
    if signal is not None and not document and not json_text.parse(data, _ANY_OBJECT):
        return ValidRequest(signal, b"", (0, 0, 0))
    signal = _signal_of(document, signal, requests)
    kind, plan = requests[signal]
    fault: list[str] = []
    request = kind(*(document.get(slot.key) for slot in plan))
    payload = _native.encode_document(plan, request, MAX_NESTING, fault)
    if not fault:
        with contextlib.suppress(ValueError):  # each value is valid, but the tree of records may not be
            return ValidRequest(signal, payload, _native.survey(signal, payload))
    repaired = repair(signal, payload)
    if fault and repaired.rejection:
        in_json_terms = str(fault_at(fault[:0:-1], fault[0]))
        return repaired._replace(rejection=repaired.rejection._replace(first_fault=in_json_terms))
    return repaired


def _signal_of(document: dict[str, Any], expected: Signal | None, requests: "_Requests") -> Signal:
    found = [signal for signal, (_, plan) in requests.items() if any(slot.key in document for slot in plan)]
    if expected is None and len(found) == 1:
        return found[0]
    if expected is not None and expected in found:
        return expected
    keys = {signal: plan[0].key for signal, (_, plan) in requests.items()}
    wanted = f"exactly one of {', '.join(keys.values())}" if expected is None else keys[expected]
    present = " and ".join(keys[signal] for signal in found) or "no known key"
    raise ValueError(f"expected {wanted} at the top level, but found {present}")


_FastPath = IntEnum("_FastPath", "TEXT SPAN_ID TRACE_ID DOUBLE SMALL VARINT FIXED32 FIXED64")
_FAST_IDS = {8: _FastPath.SPAN_ID, 16: _FastPath.TRACE_ID}
_FAST_PATHS = {
    Field.TYPE_STRING: _FastPath.TEXT,
    Field.TYPE_DOUBLE: _FastPath.DOUBLE,
    Field.TYPE_FIXED32: _FastPath.FIXED32,
    **dict.fromkeys((Field.TYPE_ENUM, Field.TYPE_INT32, Field.TYPE_UINT32), _FastPath.SMALL),
    **dict.fromkeys((Field.TYPE_INT64, Field.TYPE_UINT64), _FastPath.VARINT),
    **dict.fromkeys((Field.TYPE_FIXED64, Field.TYPE_SFIXED64), _FastPath.FIXED64),
}


# The decoder takes any type in any place, so that a wrong one costs a record and not the request.
_SCALAR: Any = str | int | float | bool | None


class _Slot(NamedTuple):
    """One spelling of a field's name, as json.c reads it."""

    key: str
    tag: bytes
    encoder: json_values.Encoder
    struct: Any  # for a message field, the struct of its type; otherwise None
    members: "list[_Slot] | None"  # the plan of that struct
    repeated: bool  # each item of an array gets a tag
    alternative: bool  # it is one of the types of a value
    fast_path: int  # how json.c may write it without calling *encoder*, or 0


class _Message(NamedTuple):
    kind: Any  # its struct
    plan: list[_Slot]  # in the order of the struct's slots, which is that of the fields' numbers


_Requests = dict[Signal, _Message]


@cache
def _schema() -> tuple["msgspec.json.Decoder[Any]", _Requests]:
    """The decoder takes a request of any signal, and gives a dict of its top-level keys."""
    known: dict[Any, _Message] = {}
    requests = {signal: _message(request_type(signal).DESCRIPTOR, known) for signal in Signal}
    top = {slot.key: _array_of(slot.struct) | None for _, plan in requests.values() for slot in plan}
    return msgspec.json.Decoder(TypedDict("Request", top, total=False)), requests  # type: ignore[operator]


def _message(descriptor: Any, known: dict[Any, _Message]) -> _Message:
    if descriptor in known:
        return known[descriptor]
    fields = {
        key: (number, field)
        for number, field in sorted(fields_of(descriptor).items())
        if json_values.is_supported(field)
        for key in _keys(number, field)
    }
    keys = {f"slot{index:03}": key for index, key in enumerate(fields)}  # Python sorts slots by name
    kind = msgspec.defstruct(descriptor.name, [(name, Any, None) for name in keys], rename=keys, gc=False)
    message = known[descriptor] = _Message(kind, [])
    annotations: dict[str, Any] = dict.fromkeys(keys, Any)
    for name, key in keys.items():
        number, field = fields[key]
        inner = field.message_type and _message(field.message_type, known)
        message.plan.append(_slot(key, number, field, inner))
        if inner and is_repeated(field):
            annotations[name] = _array_of(inner.kind) | dict | _SCALAR
        elif inner:
            annotations[name] = inner.kind | list | _SCALAR
    kind.__annotations__ = annotations  # only now, since a value can hold values
    return message


def _array_of(struct: Any) -> Any:
    return GenericAlias(list, struct | list | _SCALAR)


def _keys(number: int, field: Any) -> tuple[str, str]:
    camel, snake = field.json_name, field.name
    if number == RETIRED_FIELD:
        camel = camel.replace("scope", "instrumentationLibrary")
        snake = snake.replace("scope", "instrumentation_library")
    return camel, snake


def _slot(key: str, number: int, field: Any, inner: _Message | None) -> _Slot:
    tag = json_values.tag_of(field, number)
    packed, oneof = json_values.is_packed(field), field.containing_oneof
    fast_path = _FAST_IDS[ID_SIZES[field.name]] if field.name in ID_SIZES else _FAST_PATHS.get(field.type, 0)
    return _Slot(
        key=key,
        tag=tag,
        encoder=json_values.encoder_of(field, tag),
        struct=inner and inner.kind,
        members=inner and inner.plan,
        repeated=is_repeated(field) and not packed,
        # Choosing one of a metric's kinds of data would silently drop the points of the other.
        alternative=oneof is not None and oneof.name == "value",
        fast_path=0 if packed else fast_path,
    )
