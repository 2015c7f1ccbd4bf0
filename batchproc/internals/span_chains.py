"""Whether any code but the SDK's and ours gets a span between its start and our queue."""

import dis
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from opentelemetry.sdk import trace as sdk

from batchproc._native import ProcessorBase, Snapshot, is_interrupt
from batchproc.internals import layout, stock_processors
from batchproc.internals.inspection import Inspection


class Chain(NamedTuple):
    ours: tuple[ProcessorBase, ...] | None = None  # None unless an ended span goes straight to these alone
    others_see_start: bool = True


def read_chain(inspection: Inspection, chain: Any) -> Chain:
    """Raises `Customised` for a chain whose fields are unfamiliar."""
    links, patched_start = (chain,), None
    if type(chain) is sdk.SynchronousMultiSpanProcessor:
        links = inspection.field(chain, "_span_processors")
        if type(links) is not tuple or inspection.first_patched(chain, "_on_ending on_end"):
            return Chain()
        patched_start = inspection.first_patched(chain, "on_start")
    # Another's processor is not watched, since each change to it would make the snapshot compare everything.
    if not all(map(_may_be_ours, links)):
        return Chain()
    ours = tuple(_processor_behind(inspection, link) for link in links)
    if None in ours or not all(_does_nothing(inspection.member(link, "_on_ending")) for link in links):
        return Chain()
    starts = [inspection.member(link, "on_start") for link in links]
    return Chain(ours, bool(patched_start) or not all(map(_is_our_start, starts)))


def nothing_intervenes(chain: object, processor: object) -> tuple[Snapshot, bool]:
    """Whether the chain's spans reach *processor* as they are. The answer stands while the snapshot holds."""
    inspection = Inspection()
    try:
        inspection.require_stock(sdk, "ReadableSpan")
        inspection.require_stock(sdk._Span, f"__init__ __exit__ end _readable_span {layout.SPAN_ACCESSORS}")
        ours, others_see_start = read_chain(inspection, chain)
        alone = not others_see_start and any(one is processor for one in ours or ())
    except Exception as error:  # `Customised`, or an SDK that differs
        if is_interrupt(error):
            raise
        alone = False
    return inspection.snapshot(), alone


def has_own_end(span: Any) -> bool:
    """False if something has replaced `end` on this one span."""
    try:
        return bool(span.end == type(span).end.__get__(span))
    except Exception:
        return False


def _is_our_start(method: object) -> bool:
    return method is ProcessorBase._on_start or stock_processors.is_entry(method) or _does_nothing(method)


def _may_be_ours(link: object) -> bool:
    return issubclass(type(link), ProcessorBase) or stock_processors.stand_in_of(link) is not None


def _processor_behind(inspection: Inspection, link: Any) -> Any:
    """Our processor, if a call of the link's `on_end` goes straight to it."""
    method = inspection.member(link, "on_end")
    if method is ProcessorBase._on_end:
        return link
    stand_in = stock_processors.stand_in_of(link)
    if not (stand_in and stock_processors.is_entry(method)):
        return None
    for name in list(vars(stand_in.core)):
        inspection.own(stand_in.core, name)
    stand_in.check_core()
    return stand_in.ours if inspection.field(stand_in, "active") else None


def _does_nothing(method: object) -> bool:
    return method is None or (type(method) is FunctionType and _only_returns(method.__code__))


@cache
def _only_returns(code: CodeType) -> bool:
    steps = {step.opname for step in dis.get_instructions(code)}
    return steps <= {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE"}
