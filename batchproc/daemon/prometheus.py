"""The pipelines' metrics, in Prometheus's text format."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import prometheus_client
from prometheus_client.metrics_core import Metric as Family

from batchproc.daemon.reception import Reception
from batchproc.otlp.sender import Answer
from batchproc.otlp.signals import Signal
from batchproc.pipeline import metrics
from batchproc.pipeline.pipeline import Pipeline

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_UNITS = {"s": "_seconds", "By": "_bytes"}
_ATTEMPT_LABELS = ("signal", "destination", "otel_component_name", "error_type")


def _name(metric: metrics.Metric) -> str:
    return _plain(metric.name) + _UNITS.get(metric.unit, "")


def _plain(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _labels(pipeline: Pipeline, attributes: metrics.Attributes) -> dict[str, str]:
    labels = {_plain(name): str(value) for name, value in attributes.items()}
    return {"signal": pipeline.signal.label, "destination": pipeline.target.name, **labels}


class Exposition:
    def __init__(self, pipelines: list[Pipeline], reception: Reception) -> None:
        self._reception = reception
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._durations = prometheus_client.Histogram(
            _name(metrics.DURATION),
            metrics.DURATION.description,
            _ATTEMPT_LABELS,
            buckets=metrics.DURATION_BOUNDS,
            registry=registry,
        )
        self._identities: dict[Pipeline, metrics.Identity] = {}
        numbers: Counter[Signal] = Counter()
        for pipeline in pipelines:
            signal = pipeline.signal
            self._identities[pipeline] = metrics.identify(signal, pipeline.target, numbers[signal])
            numbers[signal] += 1
            pipeline.pool.on_attempt = partial(self._on_attempt, pipeline)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Family]:
        families: dict[str, Family] = {}
        for pipeline, identity in self._identities.items():
            stats = pipeline.stats()
            for metric in metrics.observed(pipeline.signal):
                name, counts = _name(metric), metric.kind == "counter"
                empty = Family(name, metric.description, "counter" if counts else "gauge")
                family = families.setdefault(name, empty)
                for value, attributes in metric.points(stats, pipeline.limits, identity):
                    family.add_sample(name + "_total" * counts, _labels(pipeline, attributes), value)
        yield from (family for family in families.values() if family.samples)
        requests = Family("batchproc_requests", "Clients' requests, by outcome", "counter")
        for outcome, count in {"accepted": self._reception.accepted, **self._reception.refused}.items():
            requests.add_sample("batchproc_requests_total", {"outcome": outcome}, count)
        yield requests
        rejected = Family("batchproc_rejected_records", "Invalid records in accepted requests", "counter")
        for signal, count in self._reception.rejected.items():
            rejected.add_sample("batchproc_rejected_records_total", {"signal": signal.label}, count)
        yield rejected

    def _on_attempt(self, pipeline: Pipeline, seconds: float, answer: Answer) -> None:
        labels = _labels(pipeline, metrics.attempt_attributes(self._identities[pipeline], answer))
        self._durations.labels(*(labels.get(name, "") for name in _ATTEMPT_LABELS)).observe(seconds)
