"""Draws logs, events and metrics."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from batchproc.view.records import ERROR, EXCEPTION, WARN, Metric, Note
from batchproc.view.screen import BOLD, DIM, PLAIN, RED, SERVICE_COLORS, YELLOW, Screen, width_of
from batchproc.view.units import time_of

MOST_LINES = 8  # for one message
_LEAST_ROOM = 24  # a message that would have less beside its label goes below it


def message(screen: Screen, guide: str, label: str, style: str, text: str, origin: str = "") -> Iterator[str]:
    """A safe *label* and any *text*. Each line starts with *guide*, so none can pass for a span's."""
    room, guide = screen.width - len(guide), screen.paint(guide, DIM)
    indent = width_of(label) + 1
    head = screen.paint(label, style) + " "
    if room - indent < min(_LEAST_ROOM, width_of(text + origin) or 1):
        yield from (guide + screen.paint(line, style) for line in screen.wrap(label, room, MOST_LINES))
        head, indent = " ", 1
    for line in screen.wrap(text, room - indent, MOST_LINES):
        yield (guide + head + line).rstrip(" ")
        head = " " * indent
    for line in screen.wrap(origin, room - indent, 3) if origin else ():
        yield guide + head + screen.paint(line, DIM)


def note(screen: Screen, guide: str, one: Note, before: str = "") -> Iterator[str]:
    label = before + (screen.glyphs.error if one.label == EXCEPTION else screen.safe(one.label))
    style = RED if one.severity >= ERROR else YELLOW if one.severity >= WARN else DIM
    return message(screen, guide, label, style, one.text or EXCEPTION * (one.label == EXCEPTION), one.origin)


def logs(screen: Screen, records: list[Note]) -> Iterator[str]:
    """Log records that are in no trace."""
    for log in records:
        yield from note(screen, "", log, f"{time_of(log.time)} {screen.safe(log.service)} ")


def metrics(screen: Screen, records: list[Metric]) -> Iterator[str]:
    for service, group in groupby(records, attrgetter("service")):
        listed = list(group)
        time = time_of(max(metric.time for metric in listed))
        yield from screen.flow([("metrics", BOLD), (time, DIM), (service, SERVICE_COLORS[0])])
        names = [screen.safe(metric.name) for metric in listed]
        column = min(max(map(width_of, names)), screen.width // 2) + 1
        for name, metric in zip(names, listed, strict=True):
            yield from message(screen, "  ", name + " " * (column - width_of(name)), PLAIN, metric.summary)
