"""Plans a tracer's fast path: what its sampler, limits and processors come to, if all are the SDK's own."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from opentelemetry import attributes, trace
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import id_generator, sampling
from opentelemetry.sdk.util import BoundedList

from batchproc._native import ProcessorBase, TracerPlan
from batchproc.internals import layout
from batchproc.internals.accelerator import spans
from batchproc.internals.accelerator.activations import ActivationHelper
from batchproc.internals.accelerator.api import KEY, Api, read_api
from batchproc.internals.accelerator.methods import SPAN_METHODS, fast
from batchproc.internals.inspection import Customised, Inspection, is_stock, require
from batchproc.internals.span_chains import read_chain

_KNOWN_FIELDS = {
    KEY,
    *"""sampler resource span_processor id_generator instrumentation_info _span_limits _instrumentation_scope
    _tracer_config _tracer_metrics _tracer_provider""".split(),
}
_STARTS = "start_span start_as_current_span"
_SPAN_HELPERS = """__init__ __new__ _accepts_status _add_event _is_mutable _new_events _new_links
    _readable_span start"""
_LIMITS = """max_span_attributes max_span_attribute_length max_events max_event_attributes
    max_attribute_length""".split()
# `ParentBased`'s delegates, in the order of the cases in C.
_DELEGATES = """_root _remote_parent_sampled _remote_parent_not_sampled _local_parent_sampled
    _local_parent_not_sampled""".split()
_ALL_IDS = 1 << 64


class _Details(NamedTuple):
    """In the order of `TracerPlan_new`, in C."""

    span_class: type
    status_class: type
    status_codes: tuple[object, ...]
    unset_status: object
    default_kind: object
    random_flag: int  # 0 for an SDK that never sets it
    build: object
    resource: object
    scope: object
    sampling: tuple[int | None, ...]
    """For each of `_DELEGATES`, the bound on the low half of a sampled trace's id. None for no bound."""
    limits: tuple[int, ...]  # the `_LIMITS`
    record_start_metrics: Callable[[Any, bool], object] | None  # it returns what to call at the end
    chain: object
    on_start: Callable[[Any, Any], object] | None  # None if the `processors` may be called directly
    processors: tuple[ProcessorBase, ...] | None  # None unless the chain has nothing else


def hook(plan: Callable[[Any], object]) -> None:
    """*plan* is called for a tracer that has no plan that stands, and may store one under `KEY`."""
    originals = {name: vars(sdk.Tracer)[name] for name in _STARTS.split()}
    helper = ActivationHelper(plan, originals["start_as_current_span"])
    for cls in (sdk.Tracer, trace.ProxyTracer):
        Inspection().require_stock(cls, _STARTS)
        for name, like in originals.items():
            setattr(cls, name, fast(name, vars(cls)[name], helper, like=like))


def tracer_behind(inspection: Inspection, owner: Any) -> Any:
    """The SDK's tracer that a call reaches. None while a proxy has yet to find its own."""
    if issubclass(type(owner), trace.ProxyTracer):
        inspection.require_stock(owner, f"{_STARTS} _tracer")
        owner = inspection.field(owner, "_real_tracer")
        require(owner is None or issubclass(type(owner), sdk.Tracer), "the provider is not the SDK's")
    return owner


def unknown_fields(tracer: object) -> set[str]:
    """What these hold may change what the SDK does, so a probe of another tracer says nothing of this one."""
    return vars(tracer).keys() - _KNOWN_FIELDS


def inspect_classes(inspection: Inspection) -> Api:
    """Checks all that the fast path bypasses, whichever the tracer."""
    require_stock = inspection.require_stock
    require_stock(sdk, "BoundedAttributes BoundedList Event ReadableSpan Status _Span trace_api")
    require_stock(sdk._Span, " ".join([*SPAN_METHODS, _SPAN_HELPERS, layout.SPAN_ACCESSORS]))
    require_stock(spans.span_class(sdk._Span), " ".join(SPAN_METHODS))
    require_stock(sdk.Event, "__init__ attributes dropped_attributes name timestamp")
    require_stock(trace.Status, "__init__ status_code")
    require_stock(BoundedList, "__init__ __iter__ __len__ append")
    require_stock(attributes, "_clean_attribute _clean_attribute_value")
    require_stock(attributes.BoundedAttributes, "__init__ __setitem__ _set_items _setitem_locked")
    require_stock(attributes.BoundedAttributes, layout.MAPPING_ACCESSORS)
    require_stock(sampling, "SamplingResult _get_parent_trace_state get_current_span")
    require_stock(id_generator, "random")
    return read_api(inspection, sdk)


def details_of(inspection: Inspection, tracer: Any) -> _Details:
    """Raises `Customised` if the tracer must run the SDK's code."""
    field = inspection.field
    inspection.require_stock(tracer, f"{_STARTS} _is_enabled")
    _require_enabled(inspection, tracer)
    for name in unknown_fields(tracer):
        field(tracer, name)
    ids, sampler = field(tracer, "id_generator"), field(tracer, "sampler")
    require(issubclass(type(ids), id_generator.RandomIdGenerator), "it has its own id generator")
    inspection.require_stock(ids, "generate_span_id generate_trace_id is_trace_id_random")
    limits, chain = field(tracer, "_span_limits"), field(tracer, "span_processor")
    require(type(limits) is sdk.SpanLimits, "its limits are not a SpanLimits")
    numbers = [sys.maxsize if (number := field(limits, name)) is None else number for name in _LIMITS]
    require(all(type(number) is int for number in numbers), "a limit is not a whole number")
    resource, info = field(tracer, "resource"), field(tracer, "instrumentation_info")
    require(resource is not None, "it has no resource")
    record_start_metrics, no_metrics = _metrics(inspection, tracer)
    return _Details(
        spans.span_class(sdk._Span),
        trace.Status,
        (trace.StatusCode.UNSET, trace.StatusCode.OK, trace.StatusCode.ERROR),
        sdk.ReadableSpan("", resource=resource).status,
        trace.SpanKind.INTERNAL,
        getattr(trace.TraceFlags, "RANDOM_TRACE_ID", 0),
        spans.builder(sdk._Span, sampler=sampler, limits=limits, instrumentation_info=info, **no_metrics),
        resource,
        field(tracer, "_instrumentation_scope"),
        tuple(_bound(inspection, sampler, delegate) for delegate in _DELEGATES),
        tuple(min(number, sys.maxsize) for number in numbers),
        record_start_metrics,
        chain,
        *_processors(inspection, chain),
    )


def plan_of(inspection: Inspection, owner: object, api: Api, details: _Details) -> TracerPlan:
    return TracerPlan(vars(owner), inspection.snapshot(), api, details)


def _require_enabled(inspection: Inspection, tracer: Any) -> None:
    if provider := inspection.own(tracer, "_tracer_provider"):  # SDK 1.40 asks it at every span
        configurator = inspection.field(provider, "_tracer_configurator")
        configurator = getattr(configurator, "__wrapped__", configurator)  # beneath a cache
        require(is_stock(configurator, "_default_tracer_configurator"), "it has a configurator")
    elif config := inspection.own(tracer, "_tracer_config"):
        require(inspection.field(config, "is_enabled") is True, "it is disabled")


def _bound(inspection: Inspection, sampler: Any, delegate: str) -> int | None:
    inspection.require_stock(sampler, "should_sample bound")
    kind = type(sampler)
    if issubclass(kind, sampling.ParentBased):
        return _bound(inspection, inspection.field(sampler, delegate), delegate)
    if issubclass(kind, sampling.TraceIdRatioBased):
        bound = inspection.field(sampler, "_bound")
        if type(bound) is int and inspection.member(sampler, "TRACE_ID_LIMIT") == _ALL_IDS - 1:
            return max(bound, 0) if bound < _ALL_IDS else None
    if issubclass(kind, sampling.StaticSampler):
        decision = inspection.field(sampler, "_decision")
        if decision is not sampling.Decision.RECORD_ONLY and type(decision) is sampling.Decision:
            return 0 if decision is sampling.Decision.DROP else None
    raise Customised(f"its sampler is a {kind.__name__}")


def _metrics(inspection: Inspection, tracer: Any) -> tuple[Any, dict[str, object]]:
    """What counts a span's start, if anything does; or else the argument that says nothing counts its end."""
    metrics = inspection.own(tracer, "_tracer_metrics")
    decisions = sampling.Decision.DROP, sampling.Decision.RECORD_AND_SAMPLE
    if metrics is None:
        return None, {}
    if type(metrics).__name__ == "NoOpTracerMetrics" and not inspection.first_patched(metrics, "start_span"):
        return None, {"record_end_metrics": metrics.start_span(None, decisions[True])}
    return lambda parent, sampled: metrics.start_span(parent, decisions[sampled]), {}


def _processors(inspection: Inspection, chain: Any) -> tuple[Any, tuple[ProcessorBase, ...] | None]:
    """What to call as a span starts, and the processors that may be given it as it is."""

    def on_start(span: object, context: object) -> None:
        chain.on_start(span, parent_context=context)

    ours, others_see_start = read_chain(inspection, chain)
    return on_start if others_see_start or ours is None else None, ours
