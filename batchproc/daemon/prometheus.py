"""The pipelines' metrics, in Prometheus's text format."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import prometheus_client
from prometheus_client.metrics_core import Metric as Family

from batchproc.daemon.admission import Admission
from batchproc.daemon.background import in_background
from batchproc.daemon.errors import Reason
from batchproc.daemon.router import Router
from batchproc.host import clock
from batchproc.otlp.sender import ExportResult, Target
from batchproc.pipeline import metrics
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.pipeline import Pipeline
from batchproc.pipeline.wiring import Hooks
from batchproc.settings.options import Options
from batchproc.signals import Signal
from batchproc.stores.contract import StoreError
from batchproc.stores.spool.stranded import Stranded

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
SURVEY_WAIT_SECONDS = 1.0

_UNITS = {"s": "_seconds", "By": "_bytes"}
_ATTEMPT_LABELS = ("signal", "destination", "otel_component_name", "error_type")


def _name(metric: metrics.Metric) -> str:
    return _sanitized(metric.name) + _UNITS.get(metric.unit, "")


def _sanitized(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _labels(signal: Signal, target: Target, attributes: metrics.Attributes) -> dict[str, str]:
    labels = {_sanitized(name): str(value) for name, value in attributes.items()}
    return {"signal": signal.label, "destination": target.name, **labels}


def _filtered(router: Router) -> Family:
    family = Family("batchproc_filtered", "Records that a rule has dropped", "counter")
    for signal in Signal:
        rules = router.rules(signal)
        for name, count in (dict.fromkeys(rules.compiled, 0) | rules.filtered()).items():
            family.add_sample("batchproc_filtered_total", {"signal": signal.label, "rule": name}, count)
    return family


def _stranded(backlogs: list[Stranded]) -> Family:
    family = Family("batchproc_stranded_records", "Stored records for former destinations", "gauge")
    family.add_sample(family.name, {}, sum(backlog.records for backlog in backlogs))
    return family


class _Timing(NamedTuple):
    number: int  # among the pipelines of its signal
    durations: prometheus_client.Histogram


class Exposition:
    """The event loop renders. A reload's thread adds to `_timings`, and a survey's sets its two fields.

    Workers write only the histograms, which lock.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._timings: WeakKeyDictionary[Target, _Timing] = WeakKeyDictionary()
        self._counts: Counter[Signal] = Counter()
        self._surveys: dict[Pipeline, tuple[int, int]] = {}
        self._surveying: asyncio.Future[None] | None = None
        self._survey_at = 0.0
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus_client.ProcessCollector(registry=registry)

    def hooks_for(self, signal: Signal, target: Target) -> Hooks:
        """Register a pipeline that is about to be built, and return the hooks that time its attempts."""
        durations = prometheus_client.Histogram(
            _name(metrics.DURATION),
            metrics.DURATION.description,
            _ATTEMPT_LABELS,
            buckets=metrics.DURATION_BOUNDS,
            registry=None,
        )
        self._timings[target] = timing = _Timing(self._counts[signal], durations)
        self._counts[signal] += 1
        return Hooks(on_attempt=partial(_on_attempt, signal, target, timing))

    async def render(self, router: Router, admission: Admission, stranded: list[Stranded]) -> bytes:
        """A store that is slow to answer is shown as it last was."""
        if (self._surveying is None or self._surveying.done()) and clock.monotonic() >= self._survey_at:
            self._surveying = in_background(partial(self._survey, router.queues.pipelines))
        await asyncio.wait(filter(None, [self._surveying]), timeout=SURVEY_WAIT_SECONDS)
        own = self._collect(router.queues.pipelines, admission)
        families = [*self._registry.collect(), *own, _filtered(router), _stranded(stranded)]
        return prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families))

    def _survey(self, pipelines: list[Pipeline]) -> None:
        started, surveys = clock.monotonic(), {}
        for pipeline in pipelines:
            try:
                surveys[pipeline] = pipeline.survey_store()
            except (StoreError, OSError):  # so it has no room
                surveys[pipeline] = 0, self._surveys.get(pipeline, (0, 0))[1]
        seconds, self._surveys = clock.monotonic() - started, surveys
        if seconds > SURVEY_WAIT_SECONDS:  # a large backlog, which must not be listed at every scrape
            self._survey_at = started + 50 * seconds

    def _gauges(self, pipeline: Pipeline, stats: Stats) -> Iterator[tuple[str, str, int]]:
        failing = pipeline.status().failing_since is not None and stats.backlog_bytes > 0
        yield "destination_failing", "1 while data waits because attempts fail", failing
        yield "store_used_bytes", "Size of this queue", stats.backlog_bytes
        if survey := self._surveys.get(pipeline):
            yield "store_capacity_bytes", "Size at which this queue is full", survey[0]
            yield "store_dead_letters", "Records in this queue's stored dead letters", survey[1]

    def _collect(self, pipelines: list[Pipeline], admission: Admission) -> Iterator[Family]:
        families: dict[str, Family] = {}
        for pipeline in pipelines:
            signal, target, stats = pipeline.signal, pipeline.target, pipeline.stats()
            limits = Limits.of(self._options, signal, target)
            identity = metrics.identify(signal, target, self._timings[target].number)
            for timed in self._timings[target].durations.collect():
                families.setdefault(
                    timed.name, Family(timed.name, timed.documentation, timed.type)
                ).samples += timed.samples
            for metric in metrics.observed(signal):
                name, counts = _name(metric), metric.kind == "counter"
                empty = Family(name, metric.description, "counter" if counts else "gauge")
                family = families.setdefault(name, empty)
                for value, attributes in metric.points(stats, limits, identity, zeros=True):
                    family.add_sample(name + "_total" * counts, _labels(signal, target, attributes), value)
            for word, description, value in self._gauges(pipeline, stats):
                family = families.setdefault(name := f"batchproc_{word}", Family(name, description, "gauge"))
                family.add_sample(name, _labels(signal, target, identity["processor"]), value)
        yield from (family for family in families.values() if family.samples)
        requests = Family("batchproc_requests", "Clients' requests, by outcome", "counter")
        refused = {reason.value[0]: admission.refused[reason.value[0]] for reason in Reason}
        for outcome, count in {"accepted": admission.accepted, **refused}.items():
            requests.add_sample("batchproc_requests_total", {"outcome": outcome}, count)
        yield requests
        rejected = Family("batchproc_rejected_records", "Invalid records in accepted requests", "counter")
        for signal, count in admission.rejected.items():
            rejected.add_sample("batchproc_rejected_records_total", {"signal": signal.label}, count)
        yield rejected


def _on_attempt(
    signal: Signal, target: Target, timing: _Timing, seconds: float, result: ExportResult
) -> None:
    attributes = metrics.attempt_attributes(metrics.identify(signal, target, timing.number), result)
    labels = _labels(signal, target, attributes)
    timing.durations.labels(*(labels.get(name, "") for name in _ATTEMPT_LABELS)).observe(seconds)
