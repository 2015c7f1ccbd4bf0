"""Making a client's request valid: text is repaired, and a record that is beyond repair is left out."""

import math
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from batchproc import _native
from batchproc.host.diagnostics import counted
from batchproc.otlp.requests import locate_fault, message_types, schema_table, validate
from batchproc.signals import Signal


class Rejection(NamedTuple):
    """The records that were left out of a request, as OTLP's partial success reports them."""

    signal: Signal
    records: int
    """Zero if the fault was in a resource or scope that had none."""
    first_fault: str
    """Its place and its cause. It quotes nothing from the request."""

    @property
    def message(self) -> str:
        return f"{self.first_fault} ({counted(self.records, self.signal.noun)} rejected in all)"


class ValidRequest(NamedTuple):
    signal: Signal
    payload: bytes
    counts: tuple[int, int, int]
    """The number of its records of each priority."""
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
