"""Hypothesis strategies for the records that the installed SDK and its encoder accept."""

import enum
from collections import OrderedDict, UserDict, UserList, deque
from http import HTTPStatus
from importlib import import_module
from types import MappingProxyType, SimpleNamespace

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics._internal import point
from opentelemetry.sdk.metrics.export import AggregationTemporality
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits, TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util import BoundedList
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.sdk.version import __version__
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

SDK = tuple(int(part) for part in __version__.split(".")[:2])
logs_api = import_module("opentelemetry.logs" if SDK >= (1, 46) else "opentelemetry._logs")
logs_sdk = import_module("opentelemetry.sdk.logs" if SDK >= (1, 46) else "opentelemetry.sdk._logs")


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def subclass(base):
    return type(f"Custom{base.__name__.title()}", (base,), {})


class Colour(str, enum.Enum):
    RED = "red"


class _FixedIds(RandomIdGenerator):
    def __init__(self, trace_id, span_id):
        self.generate_trace_id, self.generate_span_id = lambda: trace_id, lambda: span_id


def optional(strategy):
    return st.none() | strategy


_Str, _Int, _Float, _Bytes, _List, _Tuple, _Dict = map(subclass, (str, int, float, bytes, list, tuple, dict))
_Span, _Event, _Link, _Status, _Context, _Bounded = map(
    subclass, (ReadableSpan, Event, Link, Status, SpanContext, BoundedAttributes)
)

# Long runs of ASCII around characters of each width, and lengths on both sides of a longer length prefix.
_runs = st.builds(str.__mul__, st.sampled_from("aé注😀\0"), st.integers(0, 140))
texts = st.text(max_size=12) | st.lists(_runs, max_size=4).map("".join)
names = texts | texts.map(_Str) | st.just(Colour.RED)
keys = names.filter(len)
_integers = st.integers(-(2**63), 2**63 - 1)
_floats = st.floats(allow_nan=False)
# Earlier SDKs turn bytes that are not UTF-8 into a None, which their own encoder refuses.
_bytes = st.binary(max_size=12) if SDK >= (1, 43) else st.text(max_size=6).map(str.encode)
scalars = st.one_of(
    names,
    st.booleans(),
    _integers | _integers.map(_Int) | st.just(HTTPStatus.OK),
    _floats | _floats.map(_Float),
    _bytes | _bytes.map(_Bytes),
    st.none() if SDK >= (1, 43) else st.nothing(),
)


def _converted(strategy, *types):
    return st.builds(lambda convert, value: convert(value), st.sampled_from(types), strategy)


def _mappings(values, keys=keys):
    dicts = st.dictionaries(keys, values, max_size=4)
    return _converted(dicts, dict, _Dict, OrderedDict, UserDict, MappingProxyType)


def _containers(inner):
    sequences = _converted(st.lists(inner, max_size=4), list, tuple, _List, _Tuple, deque, UserList)
    return sequences | _mappings(inner, keys | st.integers(1, 9))


values = scalars | st.recursive(scalars, _containers, max_leaves=8)
attributes = st.dictionaries(keys, values, max_size=5)
_limits = optional(st.integers(0, 4))
attribute_containers = st.one_of(
    st.none(),
    _mappings(values),
    st.builds(BoundedAttributes, _limits, attributes),
    st.builds(_Bounded, _limits, attributes),
)
timestamps = st.integers(0, 2**64 - 1)
_trace_ids, _span_ids = st.integers(0, 2**128 - 1), st.integers(0, 2**64 - 1)
_trace_flags = st.builds(TraceFlags, st.integers(0, 255))
_states = st.dictionaries(st.sampled_from(["ot", "dd", "a@b"]), st.sampled_from(["th:8", "x" * 200]))
_context_fields = (
    _trace_ids,
    _span_ids,
    st.booleans(),
    _trace_flags,
    optional(_states.map(lambda entries: TraceState(list(entries.items())))),
)
contexts = st.builds(SpanContext, *_context_fields) | st.builds(_Context, *_context_fields)
statuses = st.one_of(
    st.builds(Status, st.sampled_from(StatusCode)),
    st.builds(Status, st.just(StatusCode.ERROR), names),
    st.builds(_Status, st.just(StatusCode.ERROR), names),
)
resources = st.builds(Resource, attributes, optional(texts))
# Earlier encoders omit a scope's schema URL and attributes.
_scope_extras = (optional(texts), attributes) if SDK >= (1, 33) else ()
scopes = optional(st.builds(InstrumentationScope, names, optional(names), *_scope_extras))


_no_resource, _no_scope = st.just(Resource.get_empty()), st.none()


def _parts(types, *fields):
    lists = st.lists(st.one_of(st.builds(cls, *fields) for cls in types), max_size=3)
    return lists | lists.map(tuple) | st.builds(BoundedList.from_seq, _limits, lists)


def _duck(record):
    """An object of an unrelated type with the same public attributes."""
    public = (name for name in dir(record) if not name.startswith(("_", "instrumentation_info")))
    return SimpleNamespace(**{name: getattr(record, name) for name in public})


def _hand_built(cls, resources=_no_resource, scopes=_no_scope):
    return st.builds(
        cls,
        name=names,
        context=contexts,
        parent=optional(contexts),
        resource=resources,
        instrumentation_scope=scopes,
        attributes=attribute_containers,
        events=_parts((Event, _Event), names, attribute_containers, timestamps),
        links=_parts((Link, _Link), contexts, attribute_containers),
        kind=st.sampled_from(SpanKind),
        status=optional(statuses),
        start_time=optional(timestamps),
        end_time=optional(timestamps),
    )


hand_built_spans = _hand_built(ReadableSpan) | _hand_built(_Span) | _hand_built(ReadableSpan).map(_duck)


@st.composite
def traced_spans(draw):
    """Spans as a processor gets them from a tracer."""
    limits = SpanLimits(max_attributes=draw(_limits), max_events=draw(_limits), max_links=draw(_limits))
    ids = _FixedIds(draw(_trace_ids), draw(_span_ids))
    provider = TracerProvider(sampling.ALWAYS_ON, Resource.get_empty(), False, None, ids, limits)
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    parent = draw(optional(contexts.map(NonRecordingSpan).map(set_span_in_context)))
    span = provider.get_tracer("test").start_span(
        draw(names), parent, draw(st.sampled_from(SpanKind)), draw(attributes), start_time=draw(timestamps)
    )
    for event in draw(st.lists(st.tuples(names, optional(attributes), timestamps), max_size=3)):
        span.add_event(*event)
    for link in draw(st.lists(st.tuples(contexts, optional(attributes)), max_size=3)):
        span.add_link(*link)
    if status := draw(optional(statuses)):
        span.set_status(status)
    span.end(draw(timestamps))
    return exporter.get_finished_spans()[0]


@st.composite
def span_batches(draw):
    """Spans that share a few resources and scopes between them."""
    some_resources = st.sampled_from(draw(st.lists(resources, min_size=1, max_size=3)))
    some_scopes = st.sampled_from(draw(st.lists(scopes, min_size=1, max_size=3)))
    spans = _hand_built(ReadableSpan, some_resources, some_scopes) | _hand_built(
        _Span, some_resources, some_scopes
    )
    return draw(st.lists(spans | traced_spans(), min_size=3, max_size=8))


@st.composite
def log_records(draw):
    log = logs_api.LogRecord(
        timestamp=draw(optional(timestamps)),
        observed_timestamp=draw(timestamps),
        context=draw(optional(contexts.map(NonRecordingSpan).map(set_span_in_context))),
        severity_text=draw(optional(names)),
        severity_number=draw(optional(st.sampled_from(logs_api.SeverityNumber))),
        body=draw(values),
        event_name=draw(optional(names)),
    )
    cls = draw(st.sampled_from([logs_sdk.ReadWriteLogRecord, logs_sdk.ReadableLogRecord]))
    record = draw(st.sampled_from([cls, subclass(cls)]))(log, Resource.get_empty())
    log.attributes = draw(attribute_containers)
    return _duck(record) if draw(st.booleans()) else record


def _data_class(cls, *fields):
    return st.builds(cls, *fields) | st.builds(subclass(cls), *fields)


def _record(cls, *fields):
    """The encoders ask for the class of a metric's data alone, so look-alikes serve for the rest."""
    return _data_class(cls, *fields) | st.builds(cls, *fields).map(_duck)


def _sequences(items, min_size=0, max_size=3, **options):
    return _converted(st.lists(items, min_size=min_size, max_size=max_size, **options), list, tuple, deque)


_numbers = _integers | _floats | _integers.map(_Int) | _floats.map(_Float)
_counts = st.integers(0, 2**64 - 1) | st.integers(0, 200)
_int32s = st.integers(-(2**31), 2**31 - 1)
_point_attributes = optional(st.dictionaries(keys, scalars, max_size=2) | attribute_containers)
_measured = (_point_attributes, _numbers, timestamps)
_exemplars = _sequences(
    _record(Exemplar, *_measured)
    | _record(Exemplar, *_measured, _span_ids.filter(bool), _trace_ids.filter(bool)),
    max_size=2,
)
_bucket_counts = _sequences(_counts, max_size=40)
_buckets = _record(point.Buckets, _int32s, _bucket_counts)
_temporalities = st.sampled_from([*AggregationTemporality, 1, 2])


def _points(cls, *fields):
    return _sequences(
        _record(cls, _point_attributes, optional(timestamps), timestamps, *fields, _exemplars), 1
    )


_totals, _extremes = (_counts, optional(_numbers)), (optional(_numbers),) * 2
_number_points = _points(point.NumberDataPoint, _numbers)
_histogram_points = _points(
    point.HistogramDataPoint, *_totals, _bucket_counts, _sequences(_numbers, max_size=20), *_extremes
)
_exponential_fields = (_int32s, _counts, _buckets, _buckets, st.integers(0, 2**32 - 1))
_exponential_points = _points(point.ExponentialHistogramDataPoint, *_totals, *_exponential_fields, *_extremes)
metric_data = {
    "gauge": _data_class(point.Gauge, _number_points),
    "sum": _data_class(point.Sum, _number_points, _temporalities, st.booleans()),
    "histogram": _data_class(point.Histogram, _histogram_points, _temporalities),
    "exponential": _data_class(point.ExponentialHistogram, _exponential_points, _temporalities),
}


def metrics(data):
    return _record(point.Metric, names, optional(names), optional(names), data)


@st.composite
def _groups(draw, cls, sources, children):
    """The stock encoder keeps only the last of those with equal sources."""
    unique = draw(st.lists(sources, min_size=1, max_size=2, unique=True))
    return [cls(source, draw(children), source.schema_url) for source in unique]


_flat = st.dictionaries(keys, texts | _integers, max_size=2)
_meters = st.builds(
    InstrumentationScope, names, optional(names), *(_scope_extras and (optional(texts), _flat))
)
_scope_metrics = _groups(point.ScopeMetrics, _meters, _sequences(metrics(metric_data["sum"]), 1, 2))
collections = _groups(point.ResourceMetrics, st.builds(Resource, _flat, optional(texts)), _scope_metrics).map(
    point.MetricsData
)
