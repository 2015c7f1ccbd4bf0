"""Makes the same spans on stock code and on the fast path, and compares them."""

import contextvars
import copy
from collections.abc import Iterator
from random import Random
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import sampling
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import Status, StatusCode

from batchproc._native import Snapshot
from batchproc.internals import layout
from batchproc.internals.accelerator import tracers
from batchproc.internals.accelerator.api import KEY, Api
from batchproc.internals.accelerator.probing import VALUES, describe, require_same, with_globals
from batchproc.internals.exporters import require
from batchproc.internals.inspection import Inspection
from batchproc.signals import Signal

_SHARED = "_sampler _limits _resource _instrumentation_scope _instrumentation_info _span_processor"
_IGNORED = frozenset([*_SHARED.split(), "_record_end_metrics"])
# Each is the most that the probe uses.
_LIMITS = {"max_span_attributes": 8, "max_events": 2, "max_event_attributes": 6}
_LENGTHS = {"max_attribute_length": 4, "max_span_attribute_length": 4}


class _Spy:
    """A processor, and a tracer's metrics, that notes whatever is called."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, Any]] = []

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **_: self.calls.append((name, args))


def probe(tracer: Any, api: Api) -> None:
    """Raises if the fast path would differ for a tracer like this one."""
    stock, ours = _copy(tracer), _copy(tracer)
    random, names = Random(0), ("generate_trace_id", "generate_span_id")
    own = {name: with_globals(vars(RandomIdGenerator)[name], random=random) for name in names}
    stock.id_generator = type("Ids", (RandomIdGenerator,), own)()
    stock.span_processor = chain = _Spy()
    vars(stock)[KEY] = Snapshot()
    details = tracers.details_of(inspection := Inspection(), ours)._replace(on_start=None, processors=())
    vars(ours)[KEY] = tracers.plan_of(
        inspection, ours, api._replace(getrandbits=Random(0).getrandbits), details
    )

    theirs, mine = (contextvars.Context().run(lambda one=one: dict(_program(one))) for one in (stock, ours))
    called = {name for name, _ in chain.calls}
    require(called <= {"on_start", "_on_ending", "on_end"}, "it calls processors in a new way")
    require(type(mine["a span"]) is details.span_class, "the fast path was not taken")
    ended = next(args[0] for name, args in chain.calls if name == "on_end")
    encode = layout.codec(Signal.TRACES).encode
    require(encode(mine["a span"]) == encode(ended), "it differs in what is exported")
    for tracer, outcomes in (stock, theirs), (ours, mine):
        outcomes["its own metrics"] = getattr(tracer, "_tracer_metrics", _Spy()).calls
        outcomes.update((step, describe(outcome, _IGNORED)) for step, outcome in outcomes.items())
    require_same(theirs, mine)


def _copy(tracer: Any) -> Any:
    twin = copy.copy(tracer)
    half, on, off = sampling.TraceIdRatioBased(0.5), sampling.ALWAYS_ON, sampling.ALWAYS_OFF
    twin.sampler = sampling.ParentBased(on, half, on, on, off)
    twin.id_generator = RandomIdGenerator()
    twin.span_processor = sdk.SpanProcessor()
    twin._span_limits = copy.copy(tracer._span_limits)
    vars(twin._span_limits).update(_LIMITS | _LENGTHS)
    if hasattr(twin, "_tracer_metrics"):
        twin._tracer_metrics = _Spy()
    return twin


def _program(tracer: Any) -> Iterator[tuple[str, Any]]:
    span = tracer.start_span("first", kind=trace.SpanKind.SERVER, attributes=VALUES, start_time=1)
    span.set_attribute("text", "new")
    span.set_attributes({"int": 2, "more": ("b", "c")})
    span.add_event("full", VALUES, 2)
    span.add_event("bare", timestamp=3)
    span.update_name("renamed")
    span.set_status(Status())
    span.set_status(StatusCode.ERROR, "why")
    span.set_status(StatusCode.UNSET)
    recording = span.is_recording()
    span.end(4)
    yield "a span", span
    yield "its state", (recording, span.is_recording(), span.get_span_context())

    with tracer.start_as_current_span("parent") as parent:
        with tracer.start_as_current_span("child", end_on_exit=False, record_exception=False) as child:
            child.set_status(Status(StatusCode.OK))
            child.add_event("now")
            current = [trace.get_current_span() is child]
        current += [trace.get_current_span() is parent]
    yield "the current span", [*current, trace.get_current_span() is trace.INVALID_SPAN]
    yield "a parent and its child", [parent, child]

    state = trace.TraceState([("key", "value")])
    half = 1 << 63
    cases = [(half - 1, True, 1), (half, True, 3), (1, True, 0), (1, False, 3), (1, False, 2), (0, False, 0)]
    for case in cases:
        given = trace.SpanContext(case[0], 2, case[1], trace.TraceFlags(case[2]), state)
        context = trace.set_span_in_context(trace.NonRecordingSpan(given))
        yield f"sampling, given the parent {case}", tracer.start_span("child", context)
