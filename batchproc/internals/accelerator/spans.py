"""The class of an accelerated span, and how one gets the SDK's own fields when it leaves the fast path."""

from collections.abc import Callable
from functools import cache
from typing import Any

from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource

from batchproc._native import PlainSpan, SpanField
from batchproc.internals.accelerator.methods import SPAN_METHODS, fast

# The private fields that C keeps as they are, in its order. Reading one of these builds nothing.
FIELDS = """_name _context _parent _kind _start_time _end_time _status _resource _instrumentation_scope
    _record_exception _set_status_on_exception _span_processor""".split()

_NOBODY = sdk.SpanProcessor()


def builder(stock: Any, **fixed: object) -> Callable[..., object]:
    """A function that repeats a plain span's history on one of the *stock* class, and returns its fields.

    It keeps today's methods, since a later patch must not see calls that were made before it.
    """
    construct, add_event, end = stock.__init__, stock.add_event, stock.end

    def build(*values: Any) -> object:
        name, context, parent, kind, start_time, end_time, status, resource, scope, *rest = values
        record_exception, set_status_on_exception, chain, record_end_metrics, *contents = rest
        attributes, events, links = contents
        span = object.__new__(stock)
        construct(
            span,
            name=name,
            context=context,
            parent=parent,
            kind=kind,
            resource=resource,
            instrumentation_scope=scope,
            record_exception=record_exception,
            set_status_on_exception=set_status_on_exception,
            attributes=attributes,
            links=links or (),
            span_processor=_NOBODY,
            **fixed,
        )
        span._start_time, span._status = start_time, status
        for event in events:
            add_event(span, *event)
        if end_time is not None:
            end(span, end_time)
        span._span_processor = chain
        if record_end_metrics:
            span._record_end_metrics = record_end_metrics
        return vars(span)

    return build


@cache
def span_class(stock: Any) -> type:
    """A subclass of the SDK's `_Span`, with the same name, which `repr` shows."""

    def __reduce_ex__(span: object, protocol: int) -> object:
        return object.__new__, (stock,), vars(span)

    sample = stock("", None, resource=Resource.get_empty())
    members: dict[str, object] = {"__slots__": (), "__module__": __name__, "__reduce_ex__": __reduce_ex__}
    members |= {name: SpanField(name, FIELDS.index(name) if name in FIELDS else -1) for name in vars(sample)}
    members |= {name: fast(name, getattr(stock, name), None, base=stock) for name in SPAN_METHODS}
    return type(stock)(stock.__name__, (PlainSpan, stock), members)  # type: ignore[no-any-return]
