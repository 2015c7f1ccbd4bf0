"""From a serialized request to the `Records` of each trace in it."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from batchproc import _native
from batchproc.otlp import interrupted
from batchproc.otlp.requests import parse
from batchproc.signals import Signal
from batchproc.view import metrics
from batchproc.view.choice import Choice
from batchproc.view.records import ERROR, EVENT, EXCEPTION, Metric, Note, Records, Span

LONGEST_NAME = 200
LONGEST_TEXT = 2000
PARSED_BYTES = 256 << 10
"""The most protobuf to parse at once, since the messages take many times that much memory."""

_STATUS_ERROR = 2
_NO_SPAN, _NO_TRACE = bytes(8), bytes(16)
_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")
_SEVERITIES = {level: 1 + 4 * n for n, level in enumerate(_LEVELS)} | {"WARNING": 13, "CRITICAL": 21}
_PYTHON_FRAME = re.compile(r'^[ |]*File "(.*)", line (\d+), in (.*)', re.M)
_OTHER_FRAME = re.compile(r"^[ \t]+(at .*)", re.M)

ByTrace = dict[bytes | None, Records]
"""The key None has the metrics, and the logs that are in no trace."""


def read(signal: Signal, payload: bytes, choice: Choice) -> Iterator[ByTrace]:
    """Only the chosen trace id is kept, if there is one. Raises ValueError if the request is invalid."""
    if signal is Signal.METRICS:  # it is not split, since a summary needs all of a metric's points
        yield {None: Records(metrics=list(_metrics(parse(signal, payload))))}
        return
    for piece, _ in _native.split(signal, payload, PARSED_BYTES, sys.maxsize):
        yield (_spans if signal is Signal.TRACES else _logs)(parse(signal, piece), choice)


def _spans(request: Any, choice: Choice) -> ByTrace:
    found: ByTrace = defaultdict(Records)
    for resource in request.resource_spans:
        service = _service(resource)
        for scope in resource.scope_spans:
            for span in scope.spans:
                if not choice.trace or choice.wants_id(span.trace_id):
                    found[span.trace_id].spans.append(_span(span, service, choice.attributes))
    return found


def _span(span: Any, service: str, with_attributes: bool) -> Span:
    start, end, status, parent = (
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        span.status,
        span.parent_span_id,
    )
    was_interrupted = False
    for attribute in span.attributes:
        if attribute.key == interrupted.ATTRIBUTE:
            was_interrupted = attribute.value.bool_value
    return Span(
        span.span_id,
        b"" if parent == _NO_SPAN else parent,
        _cut(span.name, LONGEST_NAME),
        service,
        start or end,  # a time that was left out is not 1970
        end or start,
        _cut(status.message, LONGEST_TEXT) if status.code == _STATUS_ERROR else None,
        was_interrupted,
        tuple(map(_event, span.events)) if span.events else (),
        tuple(map(_attribute, span.attributes)) if with_attributes else (),
    )


def _attribute(one: Any) -> tuple[str, str]:
    return _cut(one.key, LONGEST_NAME), _cut(_text(one.value), LONGEST_TEXT)


def _event(event: Any) -> Note:
    if event.name == "exception":
        return Note(event.time_unix_nano, ERROR, EXCEPTION, *_exception(event))
    return Note(event.time_unix_nano, 0, EVENT, _cut(event.name, LONGEST_NAME))


def _exception(record: Any) -> tuple[str, str]:
    """The type and message of the exception in a record's attributes, and where it was raised."""
    found = {one.key: one.value.string_value for one in record.attributes if one.key.startswith("exception.")}
    text = ": ".join(filter(None, (found.get("exception.type"), found.get("exception.message"))))
    stack, origin = found.get("exception.stacktrace", ""), ""
    if frames := _PYTHON_FRAME.findall(stack[-10 * LONGEST_TEXT :]):  # Python lists the innermost frame last
        origin = "at {2} ({0}:{1})".format(*frames[-1])
    elif frame := _OTHER_FRAME.search(stack):
        origin = frame[1]
    return _cut(text, LONGEST_TEXT), _cut(origin.strip(), LONGEST_NAME)


def _logs(request: Any, choice: Choice) -> ByTrace:
    found: ByTrace = defaultdict(Records)
    for resource in request.resource_logs:
        service = _service(resource)
        for scope in resource.scope_logs:
            for log in scope.log_records:
                trace_id = None if log.trace_id in (b"", _NO_TRACE) else log.trace_id
                if not choice.trace or (trace_id and choice.wants_id(trace_id)):
                    found[trace_id].logs.append(_log(log, service))
    return found


def _log(log: Any, service: str) -> Note:
    severity = log.severity_number or _SEVERITIES.get(log.severity_text.upper(), 0)
    level = _LEVELS[(severity - 1) // 4] if 1 <= severity <= 24 else _cut(log.severity_text, 12) or "LOG"
    exception, origin = _exception(log)
    parts = getattr(log, "event_name", ""), _text(log.body).rstrip(), exception
    text = _cut("\n".join(filter(None, parts)) or _pairs(log.attributes), LONGEST_TEXT)
    span_id = b"" if log.span_id == _NO_SPAN else log.span_id
    return Note(
        log.time_unix_nano or log.observed_time_unix_nano, severity, level, text, origin, span_id, service
    )


def _metrics(request: Any) -> Iterator[Metric]:
    for resource in request.resource_metrics:
        service = _service(resource)
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                points = metrics.points_of(metric)
                time = max((point.time_unix_nano for point in points), default=0)
                yield Metric(time, service, _cut(metric.name, LONGEST_NAME), metrics.summary(metric, points))


def _service(entry: Any) -> str:
    names = (_text(one.value) for one in entry.resource.attributes if one.key == "service.name")
    return _cut(next(names, ""), 60) or "unknown service"


def _text(value: Any) -> str:
    """An `AnyValue`. The nesting of a valid request is far within the limit on recursion."""
    match kind := value.WhichOneof("value"):
        case None:
            return ""
        case "array_value":
            return f"[{', '.join(map(_text, value.array_value.values))}]"
        case "kvlist_value":
            return f"{{{_pairs(value.kvlist_value.values)}}}"
        case "bool_value":
            return str(value.bool_value).lower()
    return str(getattr(value, kind))


def _pairs(attributes: Any) -> str:
    return ", ".join(f"{one.key}={_text(one.value)}" for one in attributes)


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[:longest] + "..."
