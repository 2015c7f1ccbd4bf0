"""A processor's own metrics, on the SDK's meters."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from opentelemetry.metrics import MeterProvider, Observation, get_meter_provider

from batchproc.host import green
from batchproc.otlp.sender import ExportResult, Target
from batchproc.pipeline import metrics
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.limits import Limits
from batchproc.settings.options import Options
from batchproc.signals import Signal

_numbers = {signal: count() for signal in Signal}
_watches: list["weakref.ref[Watch]"] = []
# A meter keeps only the first callback that it is given for a name, so one callback serves every processor.
_instruments: "weakref.WeakKeyDictionary[MeterProvider, dict[str, Any]]" = weakref.WeakKeyDictionary()


class Watch:
    """One processor's metrics, which are reported for as long as the processor keeps this object."""

    def __init__(
        self,
        signal: Signal,
        target: Target,
        options: Options,
        stats: Callable[[], Stats],
        provider: MeterProvider | None,
    ) -> None:
        self._stats = stats
        self._limits = Limits.of(options, signal, target)
        self._identity = metrics.identify(signal, target, next(_numbers[signal]))
        self._metrics = metrics.observed(signal)
        provider = provider or get_meter_provider()
        # The global provider is a stand-in until the application sets one.
        self._provider = get_meter_provider if provider is get_meter_provider() else weakref.ref(provider)
        meter, made = provider.get_meter("batchproc"), _instruments.setdefault(provider, {})
        for metric in self._metrics:
            if metric.name not in made:
                callbacks = [partial(_observe, self._provider, metric)]
                create = getattr(meter, f"create_observable_{metric.kind}")
                made[metric.name] = create(metric.name, callbacks, metric.unit, metric.description)
        about = metrics.DURATION
        if about.name not in made:
            advice: Any = {"explicit_bucket_boundaries_advisory": metrics.DURATION_BOUNDS}
            made[about.name] = meter.create_histogram(about.name, about.unit, about.description, **advice)
        self._duration = made[about.name]
        _watches.append(weakref.ref(self, _watches.remove))

    def attempt(self, seconds: float, result: ExportResult) -> None:
        attributes = metrics.attempt_attributes(self._identity, result)
        green.call_soon(partial(self._duration.record, seconds, attributes))  # the SDK takes locks

    def observe(self, provider: object, metric: metrics.Observed) -> Iterator[Observation]:
        if self._provider() is provider and metric in self._metrics:
            for value, attributes in metric.points(self._stats(), self._limits, self._identity):
                yield Observation(value, attributes)


def _observe(provider: Callable[[], object], metric: metrics.Observed, _: object) -> Iterator[Observation]:
    for reference in _watches[:]:
        if one := reference():
            yield from one.observe(provider(), metric)
