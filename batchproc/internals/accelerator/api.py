"""What tracers' and instruments' plans share."""

import random
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from opentelemetry import context, trace
from opentelemetry.context.contextvars_context import ContextVarsRuntimeContext
from opentelemetry.trace import propagation

from batchproc.internals.inspection import Inspection, require

KEY = "_batchproc"
"""Where a tracer or instrument keeps its plan, or a `Snapshot` that says it can have none."""


class Api(NamedTuple):
    """What both kinds of plan need of the API. The order is that of `parse_api`, in C."""

    current: ContextVar[Any]
    span_key: str
    invalid_span: object
    flags: tuple[trace.TraceFlags, ...]  # by their value
    default_state: object
    time_ns: object
    getrandbits: object
    context_class: type = context.Context
    span_class: type = trace.Span
    unsampled_class: type = trace.NonRecordingSpan
    span_context_class: type = trace.SpanContext


def read_api(inspection: Inspection, clock_user: ModuleType) -> Api:
    """*clock_user* is the SDK's module whose `time_ns` we call in its place."""
    require_stock = inspection.require_stock
    require_stock(context, "Context attach detach get_current get_value set_value")
    require_stock(trace, "NonRecordingSpan SpanContext TraceFlags context_api get_current_span use_span")
    require_stock(propagation, "get_current_span get_value")
    require_stock(trace.NonRecordingSpan, "__init__ end get_span_context")
    require_stock(trace.SpanContext, "__new__ is_remote is_valid span_id trace_flags trace_id trace_state")
    require_stock(trace.TraceFlags, "random_trace_id sampled")
    require_stock(clock_user, "time_ns")
    require_stock(random, "getrandbits")
    runtime = inspection.field(context, "_RUNTIME_CONTEXT")
    require(type(runtime) is ContextVarsRuntimeContext, "the context is not kept in a context variable")
    require_stock(runtime, "attach detach get_current")
    return Api(
        inspection.field(runtime, "_current_context"),
        propagation._SPAN_KEY,
        trace.INVALID_SPAN,
        tuple(map(trace.TraceFlags, range(4))),
        trace.DEFAULT_TRACE_STATE,
        inspection.field(clock_user, "time_ns"),
        inspection.field(random, "getrandbits"),
    )
