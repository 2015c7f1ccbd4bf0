"""The pipelines' metrics, in Prometheus's text format."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import prometheus_client
from prometheus_client.metrics_core import Metric as Family

from batchproc.daemon.admission import Admission
from batchproc.daemon.router import Router
from batchproc.otlp.sender import ExportResult, Target
from batchproc.pipeline import metrics
from batchproc.pipeline.limits import Limits
from batchproc.pipeline.pipeline import Pipeline
from batchproc.pipeline.wiring import Hooks
from batchproc.settings.options import Options
from batchproc.signals import Signal

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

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
    for signal, rules in router.rules.items():
        for name, count in rules.filtered().items():
            family.add_sample("batchproc_filtered_total", {"signal": signal.label, "rule": name}, count)
    return family


class Exposition:
    """`_identities` is filled before any worker starts. Workers write only the histogram, which locks."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._durations = prometheus_client.Histogram(
            _name(metrics.DURATION),
            metrics.DURATION.description,
            _ATTEMPT_LABELS,
            buckets=metrics.DURATION_BOUNDS,
            registry=registry,
        )
        self._identities: dict[Target, metrics.Identity] = {}
        self._numbers: Counter[Signal] = Counter()
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus_client.ProcessCollector(registry=registry)

    def hooks_for(self, signal: Signal, target: Target) -> Hooks:
        """Register a pipeline that is about to be built, and return the hooks that time its attempts."""
        self._identities[target] = metrics.identify(signal, target, self._numbers[signal])
        self._numbers[signal] += 1
        return Hooks(on_attempt=partial(self._on_attempt, signal, target))

    def render(self, router: Router, admission: Admission) -> bytes:
        families = [*self._registry.collect(), *self._collect(router.pipelines, admission), _filtered(router)]
        return prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families))

    def _collect(self, pipelines: list[Pipeline], admission: Admission) -> Iterator[Family]:
        families: dict[str, Family] = {}
        for pipeline in pipelines:
            signal, target, stats = pipeline.signal, pipeline.target, pipeline.stats()
            limits = Limits.of(self._options, signal, target)
            for metric in metrics.observed(signal):
                name, counts = _name(metric), metric.kind == "counter"
                empty = Family(name, metric.description, "counter" if counts else "gauge")
                family = families.setdefault(name, empty)
                for value, attributes in metric.points(stats, limits, self._identities[target]):
                    family.add_sample(name + "_total" * counts, _labels(signal, target, attributes), value)
        yield from (family for family in families.values() if family.samples)
        requests = Family("batchproc_requests", "Clients' requests, by outcome", "counter")
        for outcome, count in {"accepted": admission.accepted, **admission.refused}.items():
            requests.add_sample("batchproc_requests_total", {"outcome": outcome}, count)
        yield requests
        rejected = Family("batchproc_rejected_records", "Invalid records in accepted requests", "counter")
        for signal, count in admission.rejected.items():
            rejected.add_sample("batchproc_rejected_records_total", {"signal": signal.label}, count)
        yield rejected

    def _on_attempt(self, signal: Signal, target: Target, seconds: float, result: ExportResult) -> None:
        labels = _labels(signal, target, metrics.attempt_attributes(self._identities[target], result))
        self._durations.labels(*(labels.get(name, "") for name in _ATTEMPT_LABELS)).observe(seconds)
