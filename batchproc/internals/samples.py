"""A sample record of each signal with every field set, for comparing two encoders.

They are built without a provider and within every limit, so that building one has no side effect.
"""

from typing import Any

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from batchproc.internals.layout import logs_package
from batchproc.signals import Signal

_TRACE_ID, _SPAN_ID = 0x0102030405060708090A0B0C0D0E0F10, 0x1112131415161718
_START, _END = 1_700_000_000_123_456_789, 1_700_000_001_987_654_321
_SIMPLE: dict[str, Any] = {"text": "Aé", "flag": True, "whole": -7, "real": 2.5, "list": ("a", "b")}
_COMPLEX: dict[str, Any] = {"map": {"key": 1}, "bytes": b"\0\xff", "long": "x" * 5000, "empty": ""}


def sample(signal: Signal) -> Any:
    """A `ReadableSpan`, a `ReadWriteLogRecord` or a `MetricsData`."""
    resource = Resource({"service.name": "sample"}, "resource-schema")
    scope = InstrumentationScope("scope", "1.0", "scope-schema", {"key": "value"})
    return (_span, _log_record, _collection)[signal](resource, scope)


def _attributes(dropped: int) -> BoundedAttributes:
    attributes = BoundedAttributes(attributes=_SIMPLE)
    attributes.dropped = dropped
    return attributes


def _span(resource: Resource, scope: InstrumentationScope) -> object:
    from opentelemetry.sdk.trace import Event, ReadableSpan
    from opentelemetry.sdk.util import BoundedList

    # We send W3C trace flags and a link's trace state on purpose, and stock does not. So neither is set.
    state = trace.TraceState([("a", "1"), ("b", "2")])
    remote = trace.SpanContext(_TRACE_ID, _SPAN_ID + 1, is_remote=True)
    events: Any = BoundedList(None)
    links: Any = BoundedList(None)
    events.extend([Event("event", _attributes(2), _START + 1), Event("complex", _COMPLEX, _START + 2)])
    links.append(trace.Link(remote, _attributes(3)))
    events.dropped, links.dropped = 4, 5
    return ReadableSpan(
        name="span",
        context=trace.SpanContext(_TRACE_ID, _SPAN_ID, is_remote=False, trace_state=state),
        parent=remote,
        resource=resource,
        attributes=_attributes(1),
        events=events,
        links=links,
        kind=trace.SpanKind.CLIENT,
        status=trace.Status(trace.StatusCode.ERROR, "description"),
        start_time=_START,
        end_time=_END,
        instrumentation_scope=scope,
    )


def _log_record(resource: Resource, scope: InstrumentationScope) -> object:
    api, sdk = logs_package("opentelemetry"), logs_package("opentelemetry.sdk")
    log = api.LogRecord(
        timestamp=_START,
        observed_timestamp=_END,
        severity_text="WARN",
        severity_number=api.SeverityNumber.WARN,
        body=_COMPLEX,
        event_name="event",
    )
    log.trace_id, log.span_id, log.trace_flags = _TRACE_ID, _SPAN_ID, trace.TraceFlags(1)
    record = sdk.ReadWriteLogRecord(log_record=log, resource=resource, instrumentation_scope=scope)
    log.attributes = _attributes(1)  # after the constructor, which would apply the application's limits
    return record


def _collection(resource: Resource, scope: InstrumentationScope) -> object:
    from opentelemetry.sdk.metrics import Exemplar, export
    from opentelemetry.sdk.metrics._internal.point import Buckets

    exemplars = [Exemplar({"key": "value"}, 1.5, _END, _SPAN_ID, _TRACE_ID)]
    point: dict[str, Any] = {
        "attributes": _SIMPLE,
        "start_time_unix_nano": _START,
        "time_unix_nano": _END,
        "exemplars": exemplars,
    }
    statistics: dict[str, Any] = {**point, "count": 6, "sum": 7.5, "min": -1.0, "max": 4.0}
    histogram = export.HistogramDataPoint(**statistics, bucket_counts=(2, 4), explicit_bounds=(1.0,))
    exponential = export.ExponentialHistogramDataPoint(
        **statistics, scale=-2, zero_count=1, positive=Buckets(3, [1, 2]), negative=Buckets(-4, [2]), flags=1
    )
    unstarted: dict[str, Any] = {**point, "start_time_unix_nano": None}  # as the SDK makes a gauge's points
    temporality = export.AggregationTemporality
    kinds: list[Any] = [
        export.Gauge([export.NumberDataPoint(**unstarted, value=2.5)]),
        export.Sum([export.NumberDataPoint(**point, value=3)], temporality.CUMULATIVE, True),
        export.Histogram([histogram], temporality.DELTA),
        export.ExponentialHistogram([exponential], temporality.DELTA),
    ]
    metrics = [export.Metric("metric", "description", "unit", data) for data in kinds]
    scopes = [export.ScopeMetrics(scope, metrics, scope.schema_url or "")]
    return export.MetricsData([export.ResourceMetrics(resource, scopes, resource.schema_url)])
