"""Draws one trace: a heading, and then a row for each span with what happened in it below."""

from collections.abc import Iterator
from operator import attrgetter

from batchproc.host.diagnostics import counted
from batchproc.view import notes, tree
from batchproc.view.held import Part
from batchproc.view.records import EXCEPTION, Span, extent
from batchproc.view.screen import BOLD, DIM, PLAIN, RED, SERVICE_COLORS, YELLOW, Screen, width_of
from batchproc.view.tree import Node, Row
from batchproc.view.units import duration, time_of

MOST_REDRAWN = 40
"""Late records are shown in the whole trace if it had no more spans, and otherwise under their parents."""

_DURATION_CELLS = 9
_BARS_FROM, _SERVICES_FROM = 40, 72  # the screen widths that have room for those columns
_MOST_SERVICES = 6  # in the heading


class Waterfall:
    def __init__(self, screen: Screen, part: Part) -> None:
        self._screen, self._part = screen, part
        self._earlier = earlier = dict.fromkeys(part.earlier)
        self._new = new = [span for span in dict.fromkeys(part.records.spans) if span not in earlier]
        logs, known = part.records.logs, [*earlier, *new]
        shown = known
        if len(earlier) > MOST_REDRAWN:
            parents = {span.parent_id for span in new} | {log.span_id for log in logs}
            shown = [span for span in earlier if span.id in parents] + new
        self._rows = list(tree.rows(shown, logs, {span.id for span in earlier}))
        self._start, end = extent(known)
        self._length = end - self._start
        services = dict.fromkeys([row.node.span.service for row in self._rows if row.node.span])
        services |= dict.fromkeys([log.service for log in logs])
        self._colors = {name: SERVICE_COLORS[n % len(SERVICE_COLORS)] for n, name in enumerate(services)}
        self._plan_columns()

    def _plan_columns(self) -> None:
        screen = self._screen
        self._service_cells = 0
        if len(self._colors) > 1 and screen.width >= _SERVICES_FROM:
            widest = max(width_of(screen.safe(name)) for name in self._colors)
            self._service_cells = min(widest, screen.width // 6) + 2
        room = screen.width - self._service_cells - _DURATION_CELLS
        most = room if screen.width < _BARS_FROM else room * 2 // 3
        self._deepest = max(most // 6 - 1, 1)  # a deeper row gives its depth as a number
        self._labels = [self._label(row) for row in self._rows]
        wanted = 0
        for row, label in zip(self._rows, self._labels, strict=True):
            wanted = max(wanted, 3 * min(row.depth, self._deepest) + width_of(label))
        # Most traces then share their columns, whatever their names.
        self._name_cells = min(max(wanted, room * 2 // 5), most)
        self._bar_cells = 0 if screen.width < _BARS_FROM else room - self._name_cells - 1

    def lines(self) -> Iterator[str]:
        if not self._new and not self._part.records.logs:  # a batch was delivered again
            return
        yield from self._screen.flow(self._heading())
        glyphs, deepest = self._screen.glyphs, self._deepest
        trunks = [""] * (deepest + 1)  # at each depth, what continues the lines of the rows above
        for row, label in zip(self._rows, self._labels, strict=True):
            depth, guide = min(row.depth, deepest), ""
            if row.depth > deepest:
                guide = trunks[depth]
            elif depth:
                guide = trunks[depth - 1] + (glyphs.last_branch if row.is_last else glyphs.branch)
                trunks[depth] = trunks[depth - 1] + ("   " if row.is_last else glyphs.trunk)
            yield self._row(row.node, guide, label)
            yield from self._details(row, trunks[depth] + (glyphs.trunk if row.node.children else "   "))

    def _heading(self) -> Iterator[tuple[str, str]]:
        part, new, logs = self._part, self._new, self._part.records.logs
        yield f"trace {part.trace_id.hex() if part.trace_id else 'with no id'}", BOLD
        yield time_of(self._start or min([log.time for log in logs], default=0)), DIM
        if new or self._earlier:
            yield self._screen.own(duration(self._length)), BOLD
        if part.late:
            counts = (counted(len(some), noun) for some, noun in ((new, "spans"), (logs, "logs")) if some)
            yield f"late: {' and '.join(counts)} came after the trace was drawn", YELLOW
        else:
            yield counted(len(new), "spans"), PLAIN
        if part.number:
            yield f"part {part.number} of a large trace", YELLOW
        if errors := sum([span.error is not None and not span.interrupted for span in new]):
            yield counted(errors, "errors"), RED
        if interrupted := sum([span.interrupted for span in new]):
            yield f"{interrupted:,} interrupted", YELLOW
        if repeats := len(part.records.spans) - len(new):
            yield f"{counted(repeats, 'duplicates')} not shown", DIM
        if not self._service_cells:
            yield from list(self._colors.items())[:_MOST_SERVICES]

    def _label(self, row: Row) -> str:
        span, screen = row.node.span, self._screen
        if span is None:
            return f"(missing span {row.node.id.hex()})" if row.node.id else "(no span)"
        label = screen.safe(span.name) or "(no name)"
        if (
            len(self._colors) > 1
            and not self._service_cells
            and span.service != (row.parent and row.parent.service)
        ):
            label = f"{label} [{screen.safe(span.service)}]"
        if span.error is not None and not span.interrupted:
            label = f"{screen.glyphs.error} {label}"
        if self._earlier and span not in self._earlier:
            label = f"+ {label}"
        return f"{row.depth}> {label}" if row.depth > self._deepest else label

    def _row(self, node: Node, guide: str, label: str) -> str:
        screen, span = self._screen, node.span
        if span is None:
            return screen.paint(screen.fit(label, screen.width).rstrip(), YELLOW if node.id else DIM)
        color = self._colors[span.service]
        style = YELLOW if span.interrupted else PLAIN if span.error is None else RED
        if self._earlier and span in self._earlier:
            style = color = DIM
        line = screen.paint(guide, DIM) + screen.paint(
            screen.fit(label, self._name_cells - len(guide)), style
        )
        if self._service_cells:
            line += "  " + screen.paint(screen.fit(screen.safe(span.service), self._service_cells - 2), color)
        line += screen.own(duration(max(span.end - span.start, 0))).rjust(_DURATION_CELLS)
        return line + self._bar(span, style or color) if self._bar_cells and span.start else line

    def _bar(self, span: Span, style: str) -> str:
        """Its ends are on half cells, and it is never empty."""
        glyphs, halves, length = self._screen.glyphs, 2 * self._bar_cells, self._length or 1
        first = min((span.start - self._start) * halves // length, halves - 1)
        end = max(((span.end - self._start) * halves + length // 2) // length, first + 1)
        whole = (glyphs.open_bar if span.interrupted else glyphs.bar) * (end // 2 - (first + 1) // 2)
        bar = glyphs.right_half * (first % 2) + whole + glyphs.left_half * (end % 2)
        return " " * (1 + first // 2) + self._screen.paint(bar, style)

    def _details(self, row: Row, guide: str) -> Iterator[str]:
        screen, node, span = self._screen, row.node, row.node.span
        if self._earlier and span in self._earlier:
            span = None
        for key, value in span.attributes if span else ():
            yield from notes.message(screen, guide, f"{screen.safe(key)} =", DIM, value)
        listed = node.logs
        if span and span.events:
            # An exception is recorded on every span that it leaves. Only the innermost shows it.
            below = _exceptions(node.children)
            listed = listed + [one for one in span.events if one.label != EXCEPTION or one.text not in below]
        for note in sorted(listed, key=attrgetter("time")):
            yield from notes.note(screen, guide, note)
        if span is None:
            return
        if span.interrupted:
            yield from notes.message(screen, guide, "interrupted:", YELLOW, span.error or "it never ended")
        elif span.error and not any(span.error in text for text in _exceptions([node])):
            yield from notes.message(screen, guide, screen.glyphs.error, RED, span.error)
        for label, text in _oddities(row, span):
            yield from notes.message(screen, guide, label, YELLOW, screen.own(text))


def _exceptions(nodes: list[Node]) -> set[str]:
    return {one.text for node in nodes if node.span for one in node.span.events if one.label == EXCEPTION}


def _oddities(row: Row, span: Span) -> Iterator[tuple[str, str]]:
    if row.node.in_cycle:
        yield "cycle", "it is its own ancestor"
    if span.end < span.start:
        yield "clock skew", f"it ends {duration(span.start - span.end)} before it starts"
    # Some SDKs round their times to a millisecond.
    if row.parent and span.start and (early := row.parent.start - span.start) > 1_000_000:
        yield "clock skew", f"it starts {duration(early)} before its parent"
