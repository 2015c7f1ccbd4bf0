"""The one place in Python that knows the private layout of the SDK's records.

The native encoder reads an object's private fields only if this module vouches for its exact type.
It reads any other object through public properties, as the stock encoder does.
"""

import re
from dataclasses import fields, is_dataclass
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.sdk.version import __version__

from batchproc._native import Codec, PlainSpan
from batchproc.signals import Signal

SDK = tuple(map(int, re.findall(r"\d+", __version__)[:2]))

# What the SDK's records may hold. A field beyond these is data that we would not send.
_SPAN_FIELDS = """_name _context _parent _kind _start_time _end_time _status _attributes _events _links
    _resource _instrumentation_scope _instrumentation_info _type_value"""
_PART_FIELDS = "_name _timestamp _attributes _context _status_code _description"
_SOURCE_FIELDS = "_name _version _attributes _schema_url _schema_url_conflict"
_LOG_FIELDS = """log_record resource instrumentation_scope limits timestamp observed_timestamp context
    trace_id span_id trace_flags severity_text severity_number body attributes event_name exception"""
_POINT_FIELDS = "attributes start_time_unix_nano time_unix_nano exemplars"
_METRIC_FIELDS = {
    "MetricsData": "resource_metrics",
    "ResourceMetrics": "resource scope_metrics schema_url",
    "ScopeMetrics": "scope metrics schema_url",
    "Metric": "name description unit data",
    "Gauge": "data_points",
    "Sum": "data_points aggregation_temporality is_monotonic",
    "Histogram": "data_points aggregation_temporality",
    "ExponentialHistogram": "data_points aggregation_temporality",
    "NumberDataPoint": f"{_POINT_FIELDS} value",
    "HistogramDataPoint": f"{_POINT_FIELDS} count sum min max bucket_counts explicit_bounds",
    "ExponentialHistogramDataPoint": f"{_POINT_FIELDS} count sum min max scale zero_count positive negative "
    "flags",
    "Buckets": "offset bucket_counts",
    "Exemplar": "filtered_attributes value time_unix_nano span_id trace_id",
}

SPAN_ACCESSORS = """name context get_span_context parent kind start_time end_time status attributes events
    links resource instrumentation_scope dropped_attributes dropped_events dropped_links"""
MAPPING_ACCESSORS = "items __iter__ __getitem__ __len__"

# The modules in which those accessors are written.
_SDK_HOMES = ("opentelemetry.sdk.", "opentelemetry.trace", "opentelemetry.attributes")
_HOMES = (*_SDK_HOMES, "collections.abc", "_collections_abc")


class _Shape(NamedTuple):
    cls: type
    accessors: str  # the public names that the encoder bypasses
    blank: object = None
    """An empty, immutable instance that most records share, and that the encoder need not read."""


_ATTRIBUTES = _Shape(BoundedAttributes, MAPPING_ACCESSORS)


def _span_shapes() -> dict[str, _Shape]:
    from opentelemetry.sdk.trace import Event, ReadableSpan, _Span
    from opentelemetry.sdk.util import BoundedList

    span = ReadableSpan("", resource=Resource.get_empty())
    parts = Event(""), trace.Link(trace.INVALID_SPAN_CONTEXT), trace.Status()
    if not (_has_only(_SPAN_FIELDS, span) and _has_only(_PART_FIELDS, *parts)):
        return {}
    return {
        "ReadableSpan": _Shape(ReadableSpan, SPAN_ACCESSORS),
        "Span": _Shape(_Span, SPAN_ACCESSORS),
        "Event": _Shape(Event, "name timestamp attributes dropped_attributes"),
        "Link": _Shape(trace.Link, "context attributes dropped_attributes"),
        "Status": _Shape(trace.Status, "status_code description", getattr(span, "_status", None)),
        "SpanContext": _Shape(trace.SpanContext, "trace_id span_id is_remote trace_flags trace_state"),
        "TraceFlags": _Shape(trace.TraceFlags, "sampled"),
        "TraceState": _Shape(trace.TraceState, MAPPING_ACCESSORS, trace.DEFAULT_TRACE_STATE),
        "BoundedAttributes": _ATTRIBUTES,
        "BoundedList": _Shape(BoundedList, "__iter__ __len__"),
    }


def _log_shapes() -> dict[str, _Shape]:
    sdk = logs_package("opentelemetry.sdk")
    names = _fields_of(logs_package("opentelemetry").LogRecord())
    names.update(field.name for field in (*fields(sdk.ReadWriteLogRecord), *fields(sdk.ReadableLogRecord)))
    if not names <= set(_LOG_FIELDS.split()):
        return {}
    return {
        "ReadWriteLogRecord": _Shape(sdk.ReadWriteLogRecord, "dropped_attributes"),
        "ReadableLogRecord": _Shape(sdk.ReadableLogRecord, "dropped_attributes"),
        "BoundedAttributes": _ATTRIBUTES,
    }


def _metric_shapes() -> dict[str, _Shape]:
    """The fields of metrics are all public, so only a resource's or scope's attributes have a shape."""
    from opentelemetry.sdk.metrics._internal import point

    classes = {name: cls for name, cls in vars(point).items() if is_dataclass(cls)}
    found = {name: {field.name for field in fields(cls)} for name, cls in classes.items()}
    if found != {name: set(names.split()) for name, names in _METRIC_FIELDS.items()}:
        return {}
    return {"BoundedAttributes": _ATTRIBUTES}


@cache
def logs_package(parent: str) -> ModuleType:
    """The logs package of "opentelemetry" or of "opentelemetry.sdk"."""
    api: ModuleType
    sdk: ModuleType
    try:
        import opentelemetry.logs as api
        import opentelemetry.sdk.logs as sdk
    except ImportError:  # before SDK 1.46
        import opentelemetry._logs as api
        import opentelemetry.sdk._logs as sdk
    if not hasattr(sdk, "ReadWriteLogRecord"):
        raise ImportError(f"BatchLogRecordProcessor needs opentelemetry-sdk 1.39 or later, not {__version__}")
    return api if parent == "opentelemetry" else sdk


def logs_export_package() -> ModuleType:
    export: ModuleType
    if logs_package("opentelemetry.sdk").__name__.endswith("._logs"):
        import opentelemetry.sdk._logs.export as export
    else:
        import opentelemetry.sdk.logs.export as export
    return export


def _fields_of(sample: object) -> set[str]:
    return {*getattr(sample, "__dict__", ()), *getattr(sample, "__slots__", ())}


def _has_only(names: str, *samples: object) -> bool:
    return all(_fields_of(sample) <= set(names.split()) for sample in samples)


def _shapes(signal: Signal) -> dict[str, _Shape]:
    """By the names that the C code has for them. Empty if this SDK has a field that we do not know."""
    if not _has_only(_SOURCE_FIELDS, Resource({}), InstrumentationScope("")):
        return {}
    return (_span_shapes, _log_shapes, _metric_shapes)[signal]()


def _original_accessors(shape: _Shape) -> dict[str, object]:
    """What the class binds those names to. Empty if any has been patched."""
    accessors: dict[str, object] = {}
    for name in shape.accessors.split():
        accessor = next((vars(base)[name] for base in shape.cls.__mro__ if name in vars(base)), None)
        function = accessor.fget if type(accessor) is property else accessor
        # A wrapper can copy a function's name and module, but not its code or globals.
        if type(function) is not FunctionType or function.__code__.co_name != name:
            return {}
        if not function.__globals__.get("__name__", "").startswith(_HOMES):
            return {}
        accessors[name] = accessor
    return accessors


def _members(enum: Any) -> tuple[object, ...]:
    """Each member at the index of its value."""
    by_value = {member.value: member for member in enum}
    return tuple(by_value.get(value) for value in range(len(by_value)))


def _default_resource() -> Resource:
    try:
        return Resource.create({})
    except RuntimeError:  # its detectors need new threads, which an exiting interpreter refuses
        return Resource.get_empty()


def recognised(signal: Signal) -> bool:
    """Whether we know every field of this SDK's records."""
    return bool(_shapes(signal))


def _kinds_and_levels(signal: Signal) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """As `struct Codec` describes them."""
    if signal is Signal.TRACES:
        return _members(trace.SpanKind), _members(trace.StatusCode)
    if signal is Signal.LOGS:
        return (), _members(logs_package("opentelemetry").SeverityNumber)
    from opentelemetry.sdk.metrics import export

    kinds = export.Gauge, export.Sum, export.Histogram, export.ExponentialHistogram
    return kinds, _members(export.AggregationTemporality)


@cache
def codec(signal: Signal, *, private: bool = True) -> Codec:
    """The signal's native encoder. Unless *private*, it reads only public properties."""
    shapes = {
        name: (shape.cls, accessors, shape.blank)
        for name, shape in (_shapes(signal) if private else {}).items()
        if (accessors := _original_accessors(shape))
    }
    if "ReadableSpan" in shapes:
        shapes["PlainSpan"] = PlainSpan, {}, None
    return Codec(signal, shapes, *_kinds_and_levels(signal), _default_resource)
