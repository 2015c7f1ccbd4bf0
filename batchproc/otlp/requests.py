"""Checking, repairing and naming the contents of an export request. Protobuf is imported on first use."""

from __future__ import annotations

import math
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from batchproc import _native
from batchproc.host.diagnostics import counted, printable
from batchproc.otlp.payloads import Counts
from batchproc.signals import Signal

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer
    from google.protobuf.message import Message

MAX_NESTING = 100
"""Messages within messages, the request included. Protobuf's parsers stop at about this depth."""

ID_SIZES = {"trace_id": 16, "span_id": 8, "parent_span_id": 8}
"""The bytes fields that hold ids, in whichever message. The schema does not mark them."""

RETIRED_FIELD = 1000  # A resource's scopes before OTLP 0.19, as in `instrumentation_library_spans`

# The layout of the table that _native/proto/schema.h describes.
_ROW_SIZE = 32
_Rule = IntEnum(
    "_Rule", "VARINT FIXED32 FIXED64 BYTES TEXT SPAN_ID TRACE_ID VARINTS FIXED32S FIXED64S MESSAGE"
)


@cache
def request_type(signal: Signal) -> type[Message]:
    """The protobuf class of the signal's export request."""
    # Bundlers such as PyInstaller find only the modules that an import statement names.
    if signal == Signal.TRACES:
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        return ExportTraceServiceRequest
    if signal == Signal.LOGS:
        from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

        return ExportLogsServiceRequest
    from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

    return ExportMetricsServiceRequest


def is_repeated(field: Any) -> bool:
    """Whether a field descriptor is of a list. Protobuf 5 has only `label`, and 7 only `is_repeated`."""
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def parse(signal: Signal, payload: ReadableBuffer) -> Any:
    """The request as a protobuf message, which can take many times its size. ValueError if it is none."""
    from google.protobuf.message import DecodeError

    try:
        return request_type(signal).FromString(bytes(payload))
    except (DecodeError, UnicodeDecodeError) as error:
        validate(signal, payload)  # it names the cause, which protobuf does not
        raise ValueError(str(error)) from None


def validate(signal: Signal, payload: ReadableBuffer) -> tuple[int, int, int]:
    """Count the records by priority, or raise ValueError if a backend could refuse a batch for this request.

    The text names the cause and the place, and quotes nothing from the request. Unknown fields pass.
    """
    fault = _native.find_fault(schema_table(signal), payload)
    if fault is None:
        return _native.survey(signal, payload)
    raise locate_fault(signal, *fault)


class Rejection(NamedTuple):
    """The records that were left out of a request, as OTLP's partial success reports them."""

    signal: Signal
    records: int  # zero if the fault was in a resource or scope that had none
    first_fault: str  # its place and cause, quoting nothing from the request

    @property
    def message(self) -> str:
        return f"{self.first_fault} ({counted(self.records, self.signal.noun)} rejected in all)"


class ValidRequest(NamedTuple):
    signal: Signal
    payload: bytes
    counts: Counts
    rejection: Rejection | None = None


class TooLargeToRepair(Exception):
    """The request is invalid, and is larger than the caller has time to repair."""


def repair(signal: Signal, payload: bytes, max_repair_bytes: float = math.inf) -> ValidRequest:
    """A request that is already valid keeps its *payload* object. ValueError if its framing is unreadable."""
    try:
        return ValidRequest(signal, payload, validate(signal, payload))
    except ValueError:
        if len(payload) > max_repair_bytes:
            raise TooLargeToRepair from None
    payload, rejected, fault = _native.repair_request(schema_table(signal), _roles(signal), payload)
    rejection = fault and Rejection(signal, rejected, str(locate_fault(signal, *fault)))
    return ValidRequest(signal, payload, _native.survey(signal, payload), rejection)


_Role = IntEnum("_Role", "PART RECORD GROUP METRIC", start=0)  # as in repair.c


def _role(message: Any) -> int:
    if message.name in ("Span", "LogRecord") or message.name.endswith("DataPoint"):
        return _Role.RECORD
    if message.name == "Metric":
        return _Role.METRIC
    if message.name.endswith(("Spans", "Logs", "Metrics")) or "data_points" in message.fields_by_name:
        return _Role.GROUP
    return _Role.PART


@cache
def _roles(signal: Signal) -> bytes:
    return bytes(map(_role, message_types(signal)))


def locate_fault(signal: Signal, cause: str, steps: list[tuple[int, int]]) -> ValueError:
    """The error for a fault at the end of these (field number, index) steps."""
    message: Any = request_type(signal).DESCRIPTOR
    names = []
    for number, index in steps:
        field = fields_of(message)[number]
        names.append(f"{field.name}[{index}]" if is_repeated(field) else field.name)
        message = field.message_type
    return fault_at(names, cause)


def fault_at(names: list[str], cause: str) -> ValueError:
    """An error that leads with the path to its cause, shortened if it is very deep."""
    path = ".".join(names) if len(names) <= 12 else f"{'.'.join(names[:8])}...{'.'.join(names[-3:])}"
    return ValueError(f"{path}: {cause}" if path else cause)


def fields_of(message: Any) -> dict[int, Any]:
    """A message descriptor's fields by number, the retired one included."""
    fields = {field.number: field for field in message.fields}
    if message.name in ("ResourceSpans", "ResourceLogs", "ResourceMetrics"):
        fields[RETIRED_FIELD] = fields[2]  # the Collector reads it as one more list of scopes
    return fields


def _scalar_rule(field: Any) -> int:
    if field.type == field.TYPE_STRING:
        return _Rule.TEXT
    if field.type == field.TYPE_BYTES:
        return {8: _Rule.SPAN_ID, 16: _Rule.TRACE_ID}.get(ID_SIZES.get(field.name, 0), _Rule.BYTES)
    if field.type in (field.TYPE_DOUBLE, field.TYPE_FIXED64, field.TYPE_SFIXED64):
        return _Rule.FIXED64S if is_repeated(field) else _Rule.FIXED64
    if field.type in (field.TYPE_FLOAT, field.TYPE_FIXED32, field.TYPE_SFIXED32):
        return _Rule.FIXED32S if is_repeated(field) else _Rule.FIXED32
    return _Rule.VARINTS if is_repeated(field) else _Rule.VARINT


@cache
def message_types(signal: Signal) -> list[Any]:
    """The descriptors of the request and of every message in it, in the order of the schema table's rows."""
    messages: list[Any] = [request_type(signal).DESCRIPTOR]
    for message in messages:  # it grows as types are met
        for field in message.fields:
            if field.message_type is not None and field.message_type not in messages:
                messages.append(field.message_type)
    return messages


@cache
def schema_table(signal: Signal) -> bytes:
    messages = message_types(signal)
    table = bytearray()
    for message in messages:
        rules = {}
        for number, field in fields_of(message).items():
            inner = field.message_type
            rules[number] = _scalar_rule(field) if inner is None else _Rule.MESSAGE + messages.index(inner)
        table += bytes(rules.get(number or RETIRED_FIELD, 0) for number in range(_ROW_SIZE))
    return bytes(table)


def describe(signal: Signal, payload: ReadableBuffer) -> str:
    """Name the first record, for one log line. It shows no attribute or body, and accepts any bytes."""
    try:
        request = parse(signal, payload)
    except ValueError:
        return "an unreadable record"
    scopes = (scope for resource in field_values(request, 1) for scope in field_values(resource, 2))
    for record in (record for scope in scopes for record in field_values(scope, 2)):
        if signal == Signal.TRACES:
            return f'span "{printable(record.name, 100)}"{_ids(record)}'
        if signal == Signal.LOGS:
            return f"log record of severity {_severity(record)}{_ids(record)}"
        if (kind := record.WhichOneof("data")) and getattr(record, kind).data_points:
            return f'metric "{printable(record.name, 100)}"'
    return "an empty request"


def field_values(message: Any, number: int) -> Any:
    """The signals' requests differ in their fields' names, but not in their numbers."""
    return getattr(message, message.DESCRIPTOR.fields_by_number[number].name)


def _ids(record: Any) -> str:
    ids = {"trace": record.trace_id, "span": record.span_id}
    shown = ", ".join(f"{kind} id {value[:16].hex()}" for kind, value in ids.items() if value)
    return f" ({shown})" if shown else ""


def _severity(log: Any) -> str:
    known = log.DESCRIPTOR.fields_by_name["severity_number"].enum_type.values_by_number
    number = log.severity_number
    name = known[number].name.removeprefix("SEVERITY_NUMBER_") if number in known else str(number)
    return printable(log.severity_text, 30) or name


def service_name(resource: bytes) -> str:
    """The service name in a valid serialized `Resource`, for one log line."""
    from opentelemetry.proto.resource.v1.resource_pb2 import Resource

    attributes = Resource.FromString(resource).attributes
    names = (one.value.string_value for one in attributes if one.key == "service.name")
    return printable(next(names, ""), 100)
