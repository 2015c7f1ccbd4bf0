"""The metrics that describe a pipeline, defined once for the SDK's meters and for the daemon.

The `otel.sdk.*` names are those of the semantic conventions. All but the duration are read from a `Stats`
snapshot when someone asks, so they cost nothing per record.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal
from urllib.parse import urlsplit

from batchproc.otlp.payloads import UNLIMITED
from batchproc.otlp.sender import ExportResult, Outcome, Target
from batchproc.pipeline.ledger import DEAD_LETTERED, REASONS, Stats
from batchproc.pipeline.limits import Limits
from batchproc.signals import Signal

Attributes = dict[str, str | int]
Kind = Literal["counter", "up_down_counter", "gauge", "histogram"]
Component = Literal["processor", "exporter"]
Identity = Mapping[Component, Attributes]
Read = Callable[[Stats, Limits], float | Mapping[str, int] | None]
"""Gives a value, or values by error type with "" for success, or None if there is nothing to say."""

ERROR_TYPE = "error.type"

# By signal: the word in metric names, the word in component types, and the unit.
_WORDS = {
    Signal.TRACES: ("span", "span", "{span}"),
    Signal.LOGS: ("log", "log", "{log_record}"),
    Signal.METRICS: ("metric_data_point", "metric", "{data_point}"),
}
_EXPORT_DROPS = ("rejected", "export_failed")


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Kind
    unit: str
    description: str
    component: Component = "processor"  # whose attributes it carries


@dataclass(frozen=True, kw_only=True)
class Observed(Metric):
    read: Read

    def points(
        self, stats: Stats, limits: Limits, identity: Identity, *, zeros: bool = False
    ) -> Iterator[tuple[float, Attributes]]:
        """With *zeros*, an error type has a point before it first occurs."""
        attributes, reading = identity[self.component], self.read(stats, limits)
        if isinstance(reading, Mapping):
            for error, value in reading.items():
                if value or zeros or not error:
                    yield value, {**attributes, ERROR_TYPE: error} if error else attributes
        elif reading is not None:
            yield reading, attributes


DURATION = Metric(
    "otel.sdk.exporter.operation.duration", "histogram", "s", "Duration of each export attempt", "exporter"
)
"""Record it from `Hooks.on_attempt`, with `attempt_attributes`."""
DURATION_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


def identify(signal: Signal, target: Target, number: int = 0) -> Identity:
    """The attributes that tell one pipeline from the others. *number* counts those of its signal."""
    word = _WORDS[signal][1]
    transport = {"grpc": "grpc", "http/protobuf": "http"}.get(target.protocol)
    exporter = _component(f"otlp_{transport}_{word}_exporter" if transport else target.name, number)
    if transport:
        with contextlib.suppress(ValueError):  # a gRPC target need not be a host and a port
            url = urlsplit(target.name if "://" in target.name else f"//{target.name}")
            if url.hostname:
                port = url.port or (80 if url.scheme == "http" else 443)
                exporter.update({"server.address": url.hostname, "server.port": port})
    return {"processor": _component(f"batching_{word}_processor", number), "exporter": exporter}


def _component(kind: str, number: int) -> Attributes:
    return {"otel.component.type": kind, "otel.component.name": f"{kind}/{number}"}


def attempt_attributes(identity: Identity, result: ExportResult) -> Attributes:
    attributes = dict(identity[DURATION.component])
    if result.outcome is not Outcome.DELIVERED:
        attributes[ERROR_TYPE] = result.code or "_OTHER"
    elif result.rejected:
        attributes[ERROR_TYPE] = "rejected"
    if result.code.isdecimal():
        attributes["http.response.status_code"] = int(result.code)
    elif result.code.isupper() and str(attributes["otel.component.type"]).startswith("otlp_grpc"):
        attributes["rpc.response.status_code"] = result.code
    return attributes


def _dropped(stats: Stats, _: Limits) -> dict[str, int]:
    return {reason: stats.dropped.get(reason, 0) for reason in REASONS}


def _exported(stats: Stats, _: Limits) -> dict[str, int]:
    failed = {reason: stats.dropped.get(reason, 0) for reason in _EXPORT_DROPS}
    return {"": stats.exported, **failed, DEAD_LETTERED: stats.dead_lettered}


def _processed(stats: Stats, limits: Limits) -> dict[str, int]:
    """A batch returns to the queue between attempts, so it counts as processed only after the last."""
    dropped = {reason: n for reason, n in _dropped(stats, limits).items() if reason not in _EXPORT_DROPS}
    return {"": sum(_exported(stats, limits).values()), **dropped}


def _capacity(stats: Stats, limits: Limits) -> int | None:
    """With a spool only bytes limit the queue, whatever `max_queue_size` is."""
    return None if stats.spool or limits.queue_items == UNLIMITED else limits.queue_items


def _queued(stats: Stats, _: Limits) -> int:
    return stats.pending - stats.in_flight


def _age(stats: Stats, _: Limits) -> float:
    return stats.backlog_age_millis / 1000


def _field(name: str) -> Read:
    return lambda stats, _: getattr(stats, name)


def _own(name: str, kind: Kind, description: str, read: Read | None = None, unit: str = "{item}") -> Observed:
    return Observed(f"batchproc.{name}", kind, unit, description, read=read or _field(name))


_OWN = (
    _own("received", "counter", "Items given to this process"),
    _own("recovered", "counter", "Items taken over from another process"),
    _own("handed_over", "counter", "Items left in a store for another process"),
    _own("pending", "up_down_counter", "Items that are queued or in flight"),
    _own("dropped", "counter", "Items lost, by reason", _dropped),
    _own("retried", "counter", "Items in failed attempts that are made again"),
    _own("dead_lettered", "counter", "Items set aside as dead letters"),
    _own("dead_letters_discarded", "counter", "Dead letters deleted for space or age"),
    _own("abandoned_in_flight", "counter", "Items whose attempt shutdown cut short"),
    _own("backlog.size", "up_down_counter", "Size of the items that wait", _field("backlog_bytes"), "By"),
    _own("backlog.age", "gauge", "Age of the oldest batch that waits", _age, "s"),
)


@cache
def observed(signal: Signal) -> tuple[Observed, ...]:
    """Every metric but the duration. The `batchproc.*` ones are the same objects for each signal."""
    (word, _, unit), noun = _WORDS[signal], signal.noun
    rows: list[tuple[Component, str, Kind, str, Read]] = [
        ("processor", "queue.size", "up_down_counter", f"Queued {noun}", _queued),
        ("processor", "queue.capacity", "up_down_counter", f"Most {noun} that the queue holds", _capacity),
        ("processor", "processed", "counter", f"Finished or dropped {noun}", _processed),
        ("exporter", "inflight", "up_down_counter", f"The {noun} that are being sent", _field("in_flight")),
        ("exporter", "exported", "counter", f"The {noun} whose export is over", _exported),
    ]
    standard = [
        Observed(f"otel.sdk.{component}.{word}.{name}", kind, unit, description, component, read=read)
        for component, name, kind, description, read in rows
        if component == "exporter" or signal is not Signal.METRICS  # the conventions have no metric processor
    ]
    return (*standard, *_OWN)
