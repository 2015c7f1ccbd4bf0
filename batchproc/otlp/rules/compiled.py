"""One signal's rules, compiled for the native code, and applying them to whole requests."""

import math
from enum import IntEnum
from functools import cache, lru_cache
from typing import Any, NamedTuple

from batchproc import _native
from batchproc.otlp.payloads import UNLIMITED
from batchproc.otlp.requests import (
    RETIRED_FIELD,
    ValidRequest,
    field_values,
    fields_of,
    message_types,
    request_type,
)
from batchproc.otlp.rules import series
from batchproc.otlp.rules.model import Action, Condition, Pairs, Rule, Rules, Subject
from batchproc.otlp.rules.patterns import Pattern
from batchproc.signals import Signal

MERGED = "merged series"  # counted beside the rules' names
REMEMBERED_SOURCES = 1024
RANDOM_BITS, THRESHOLD_DIGITS = 56, 4

# As in _native/rules/rule.h.
_Kind = IntEnum("_Kind", "PART KEY_VALUE RESOURCES SCOPES METRIC POINTS RECORD", start=0)
_Role = IntEnum("_Role", "UNTOUCHED TEXT MASKED_TEXT BYTES MESSAGE", start=0)
_ROW_FIELDS = 32
_TRUNCATED = """AnyValue.string_value Span.name Event.name Status.message LogRecord.event_name
    Metric.description""".split()
_KEYS = "KeyValue.key EntityRef.id_keys EntityRef.description_keys".split()


class _Fields(NamedTuple):
    """In the order of `Rule_new`, in C."""

    signal: Signal
    rows: bytes
    record_row: int  # that of a span or log record
    action: Action
    conditions: tuple[tuple[int, int, bytes, object], ...]  # kind of message, subject, key and what is wanted
    keys: tuple[bytes, ...]  # globs, in lower case
    find: object  # `Pattern.find`
    text: bytes  # a mask's replacement, or a sample's threshold as a trace state has it
    number: int  # the most bytes, or the threshold
    resource_pairs: tuple[bytes, ...]  # each key, and then its KeyValue with a length before it
    record_pairs: tuple[bytes, ...]
    overwrites: bool


class Applied(NamedTuple):
    request: bytes  # the same object, if nothing changed
    dropped: dict[str, int]  # by rule, for those that dropped any


class RuleSet:
    """It serves one process, and any thread. The counts are atomic."""

    def __init__(self, rules: Rules, signal: Signal) -> None:
        self.signal = signal
        self.compiled = {one.name: _compile(one, signal) for one in rules.rules if signal in one.signals}
        self._merged = _native.Counters()
        self.for_source = lru_cache(REMEMBERED_SOURCES * bool(self.compiled))(self._for_source)

    def apply(self, request: bytes, limit: int = UNLIMITED) -> Applied:
        """Raises OverflowError if the result would be over *limit* bytes.

        Nothing is counted until `count` is called, since a request may yet be refused and come again.
        """
        result, dropped = self._apply_each(request, limit)
        if self.signal is Signal.METRICS and result is not request and series.repeats_series(result):
            copies, several = 0, False
            if series.repeats_series(request):  # what was repeated before the rules must not be added up
                request, copies, several = series.without_copies(request)
                result, dropped = self._apply_each(request, limit) if copies else (result, dropped)
            result, merged = series.merged(result, by_time=several)
            dropped[MERGED] = copies + merged
        return Applied(result, {name: count for name, count in dropped.items() if count})

    def _apply_each(self, request: bytes, limit: int) -> Applied:
        dropped = {}
        for name, rule in self.compiled.items():
            request, dropped[name], _ = _native.apply_rule(rule, request, limit)
        return Applied(request, dropped)

    def apply_to(self, request: ValidRequest, limit: int = UNLIMITED) -> tuple[ValidRequest, dict[str, int]]:
        """As `apply`."""
        if not self.compiled:
            return request, {}
        payload, dropped = self.apply(request.payload, limit)
        if payload is not request.payload:
            request = request._replace(payload=payload, counts=_native.survey(self.signal, payload))
        return request, dropped

    def count(self, dropped: dict[str, int]) -> None:
        for name, count in dropped.items():
            self._merged.add(0, count) if name == MERGED else self.compiled[name].count(count)

    def filtered(self) -> dict[str, int]:
        counts = {name: rule.count(0) for name, rule in self.compiled.items()}
        return {name: count for name, count in (counts | {MERGED: self._merged.add(0, 0)}).items() if count}

    def _for_source(self, resource: bytes, scope: bytes) -> tuple[bytes, bytes, tuple[_native.Rule, ...]]:
        """The resource and scope after the rules, and those rules that their records must go through.

        Each is encoded as the ring keeps it: the fields of its entry in a request, without the children.
        """
        if not self.compiled:
            return resource, scope, ()
        message: Any = request_type(self.signal)()
        (entry := field_values(message, 1).add()).MergeFromString(resource)
        field_values(entry, 2).add().MergeFromString(scope)
        request, applicable = message.SerializeToString(), []
        for rule in self.compiled.values():
            request, _, applies = _native.apply_rule(rule, request)
            applicable += [rule] * applies
        (entry,) = field_values(message.FromString(request), 1)
        scope = field_values(entry, 2).pop().SerializeToString()
        return entry.SerializeToString(), scope, tuple(applicable)


def _compile(rule: Rule, signal: Signal) -> _native.Rule:
    kinds = list(map(_kind_of, message_types(signal)))
    threshold = _threshold(rule.percent / 100)
    samples = rule.action is Action.SAMPLE
    fields = _Fields(
        signal,
        _rows(signal),
        kinds.index(_Kind.RECORD),
        rule.action,
        tuple(_condition(one, signal) for one in rule.where),
        tuple(key.encode().lower() for key in rule.keys),
        Pattern(rule.pattern).find if rule.pattern else None,
        (f"th:{threshold:014x}".rstrip("0") if samples else rule.replacement).encode(),
        threshold if samples else rule.max_bytes,
        _encoded(rule.resource),
        _encoded(rule.attributes),
        rule.overwrite,
    )
    return _native.Rule(*fields)


def _threshold(probability: float) -> int:
    """Rounded to four significant hexadecimal digits, as the specification advises and the Collector does."""
    exact = (1 << RANDOM_BITS) - round(probability * (1 << RANDOM_BITS))
    leading = max(-math.frexp(one)[1] // 4 for one in (probability, 1 - probability))
    step = 1 << max(RANDOM_BITS - 4 * (THRESHOLD_DIGITS + max(leading, 0)), 0)
    return (exact + step // 2) // step * step


def _condition(condition: Condition, signal: Signal) -> tuple[int, int, bytes, object]:
    subject, key, wanted = condition
    kinds = {Subject.RESOURCE: _Kind.RESOURCES, Subject.SCOPE: _Kind.SCOPES}
    kinds |= {Subject.NAME: _Kind.METRIC} if signal is Signal.METRICS else {}
    glob = wanted.encode() if isinstance(wanted, str) else None
    glob = glob.lower() if glob and subject is Subject.SEVERITY else glob
    return kinds.get(subject, _Kind.RECORD), subject, key.encode(), wanted if glob is None else glob


def _encoded(pairs: Pairs) -> tuple[bytes, ...]:
    from opentelemetry.proto.resource.v1.resource_pb2 import Resource

    types = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}
    encoded: list[bytes] = []
    for key, value in pairs:
        pair: Any = {"key": key, "value": {types[type(value)]: value}}
        encoded += key.encode(), Resource(attributes=[pair]).SerializeToString()[1:]  # without the tag
    return tuple(encoded)


def _kind_of(message: Any) -> _Kind:
    name = message.name
    if name in ("Span", "LogRecord") or name.endswith("DataPoint"):
        return _Kind.RECORD
    if name.endswith(("Spans", "Logs", "Metrics")):
        return _Kind.RESOURCES if name.startswith("Resource") else _Kind.SCOPES
    if "data_points" in message.fields_by_name:
        return _Kind.POINTS
    return {"Metric": _Kind.METRIC, "KeyValue": _Kind.KEY_VALUE}.get(name, _Kind.PART)


def _role_of(field: Any, messages: list[Any]) -> int:
    name = f"{field.containing_type.name}.{field.name}"
    if field.message_type is not None:
        return _Role.MESSAGE + messages.index(field.message_type)
    if field.type == field.TYPE_STRING and name not in _KEYS and field.name != "schema_url":
        return _Role.TEXT if name in _TRUNCATED else _Role.MASKED_TEXT
    return _Role.BYTES if name == "AnyValue.bytes_value" else _Role.UNTOUCHED


@cache
def _rows(signal: Signal) -> bytes:
    messages, table = message_types(signal), bytearray()
    for message in messages:
        roles = {number: _role_of(field, messages) for number, field in fields_of(message).items()}
        table += bytes(roles.get(number or RETIRED_FIELD, 0) for number in range(_ROW_FIELDS))
        attributes = message.fields_by_name.get("attributes")
        table += bytes((_kind_of(message), attributes.number if attributes else 0))
    return bytes(table)
