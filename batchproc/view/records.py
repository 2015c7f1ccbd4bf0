"""The parts of spans, log records and metrics that are drawn. Their text is cut short, but not escaped."""

from msgspec import Struct

ERROR, WARN = 17, 13  # the lowest severity numbers of those levels


class Note(Struct, frozen=True, array_like=True, gc=False):
    """A log record, or an event of a span."""

    time: int
    severity: int
    label: str  # a log's level, `EXCEPTION` or `EVENT`
    text: str
    origin: str = ""  # the line of the stack trace at which an exception was raised
    span_id: bytes = b""
    service: str = ""


EXCEPTION, EVENT = "exception", "event"


class Span(Struct, frozen=True, array_like=True, gc=False):
    id: bytes
    parent_id: bytes  # empty for a root
    name: str
    service: str
    start: int
    end: int
    error: str | None  # the status message, if the status is ERROR
    interrupted: bool
    events: tuple[Note, ...]
    attributes: tuple[tuple[str, str], ...]  # empty unless they are to be drawn


class Metric(Struct, frozen=True, array_like=True, gc=False):
    time: int
    service: str
    name: str
    summary: str


class Records(Struct, array_like=True, gc=False):
    """Some of one trace's records, or some that belong to no trace."""

    spans: list[Span] = []
    logs: list[Note] = []
    metrics: list[Metric] = []

    def extend(self, more: "Records") -> None:
        self.spans += more.spans
        self.logs += more.logs
        self.metrics += more.metrics

    def has_error(self) -> bool:
        for span in self.spans:
            if span.error is not None or span.interrupted:
                return True
            if span.events and any(event.severity >= ERROR for event in span.events):
                return True
        return any(log.severity >= ERROR for log in self.logs)


def extent(spans: list[Span]) -> tuple[int, int]:
    """The first start and the last end, or zeros if no span has a time."""
    first = last = 0
    for span in spans:
        if span.start and (span.start < first or not first):
            first = span.start
        last = max(last, span.start, span.end)
    return first, last
