"""Ends the spans that are open when SIGTERM is about to kill the process."""

from contextlib import suppress
from typing import Any

from batchproc._native import OpenSpan
from batchproc.host import clock
from batchproc.internals import open_spans
from batchproc.otlp import interrupted

SIGTERM_STATUS = "the process was ended by SIGTERM while this span was open"


def end_as_interrupted(entries: list[OpenSpan], deadline: float) -> None:
    """End the spans through their processors, newest first. One span may be in several rings."""
    spans, started = {}, {}
    for entry in entries:
        with suppress(Exception):
            span: Any = entry()
            context, parent = span.context, span.parent
            ids = context.trace_id, context.span_id
            earliest_end = max(span.start_time, entry.earliest_end())
            started[ids] = interrupted.Started((context.trace_id, parent and parent.span_id), earliest_end)
            spans[id(span)] = span.start_time, ids, span
    ends = interrupted.end_times(started, clock.time_ns())
    for _, ids, span in sorted(spans.values(), key=lambda one: -one[0]):
        with suppress(Exception):
            if clock.monotonic() >= deadline or open_spans.is_masked_by_its_owner(span):
                continue
            open_spans.silence_the_sdk()
            open_spans.break_locks(span)
            if span.end_time is None:
                open_spans.mark_as_failed(span, interrupted.ATTRIBUTE, SIGTERM_STATUS)
                span.end(ends[ids])
