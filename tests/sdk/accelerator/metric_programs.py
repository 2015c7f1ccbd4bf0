"""Random programs of measurements. `random_programs` describes the command line."""

import itertools
from contextlib import ExitStack
from types import MappingProxyType
from unittest import mock

from opentelemetry import context, trace
from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics import export, view
from opentelemetry.sdk.metrics._internal import aggregation
from opentelemetry.sdk.metrics._internal.measurement_consumer import SynchronousMeasurementConsumer
from opentelemetry.sdk.resources import Resource

from tests.sdk.accelerator.random_programs import Program, note, prepare, run

KINDS = sdk.Counter, sdk.UpDownCounter, sdk.Histogram
AMOUNTS = [0, 1, 1, 2, 5, 5.0, 0.1, 7.5, 10, 1e4, 20_000, 1e-9]
ODD_AMOUNTS = [-1, -0.5, -0.0, True, 2**53 + 1, 10**30, float("inf"), float("nan"), "1", None]
stock_calls = itertools.count()


class EveryOther(sdk.ExemplarFilter):
    def should_sample(self, value, *_):
        return value > 2


class Latest(sdk.SimpleFixedSizeExemplarReservoir):
    def _find_bucket_index(self, *_):
        return 0


def views():
    def reservoir(make):
        return {"exemplar_reservoir_factory": lambda _: make}

    choices = [
        {"attribute_keys": {"a", "b"}},
        {"attribute_keys": set()},
        {"aggregation": view.DropAggregation()},
        {"aggregation": view.SumAggregation()},
        {"aggregation": view.LastValueAggregation()},
        {"aggregation": view.ExplicitBucketHistogramAggregation([1, 5.0], record_min_max=False)},
        {"aggregation": view.ExplicitBucketHistogramAggregation([])},
        {"aggregation": view.ExponentialBucketHistogramAggregation()},
        reservoir(lambda **_: sdk.SimpleFixedSizeExemplarReservoir(3)),
        reservoir(lambda **_: Latest()),
    ]
    if "aggregation_cardinality_limit" in view.View.__init__.__code__.co_varnames:
        choices += [{"aggregation_cardinality_limit": 2}] * 2
    return choices


class Measurements(Program):
    WEIGHTS = {"step_measure": 40, "step_collect": 2, "step_change_span": 5}  # noqa: RUF012

    def __init__(self, seed):
        super().__init__(seed)
        self.readers = [self.reader() for _ in range(self.pick([1, 1, 2, 3]))]
        filters = [sdk.TraceBasedExemplarFilter] * 4 + [
            sdk.AlwaysOnExemplarFilter,
            sdk.AlwaysOffExemplarFilter,
        ]
        self.provider = sdk.MeterProvider(
            list(self.readers),
            Resource({}),
            (EveryOther if self.odd() else self.pick(filters))(),
            shutdown_on_exit=False,
            views=[
                view.View(instrument_name="*", **self.pick(views())) for _ in range(self.pick([0, 0, 1, 2]))
            ],
        )
        meter = self.provider.get_meter("random")
        self.calls = [
            (meter.create_counter("counter"), "add"),
            (meter.create_up_down_counter("up_down"), "add"),
            (meter.create_histogram("histogram"), "record"),
        ]
        alike = [{"a": value, "c": 1} for value in (1, 1.0, True, 0.0, -0.0)]
        self.sets = [None, {}, {"c": 1, "a": 1}, *alike, *(self.attributes() for _ in range(6))]
        self.sets = self.random.sample(self.sets, 4)
        self.stack, self.patches = ExitStack(), ExitStack()

    def reader(self):
        return export.InMemoryMetricReader(
            dict.fromkeys(KINDS, export.AggregationTemporality(self.pick([1, 2])))
        )

    def span(self):
        flags = trace.TraceFlags(self.pick([0, 1, 1, 3]))
        return trace.NonRecordingSpan(trace.SpanContext(9, self.random.getrandbits(50), False, flags))

    def step_measure(self):
        (instrument, name), attributes = self.pick(self.calls), self.pick(self.sets)
        for _ in range(self.pick([1, 3, 6])):
            amount = self.pick(ODD_AMOUNTS if self.odd() else AMOUNTS)
            given = attributes and (MappingProxyType(attributes) if self.odd() else dict(attributes))
            contexts = [context.Context(), {}, trace.set_span_in_context(self.span())]
            getattr(instrument, name)(amount, given, self.pick(contexts) if self.odd() else None)

    def step_change_span(self):
        self.stack.close()
        self.stack.enter_context(trace.use_span(self.pick([self.span(), self.span(), trace.INVALID_SPAN])))

    def step_collect(self, reader=None):
        data = (reader or self.pick(self.readers)).get_metrics_data()
        scopes = [scope for one in (data.resource_metrics if data else ()) for scope in one.scope_metrics]
        return [metric for scope in scopes if scope.scope.name == "random" for metric in scope.metrics]

    def step_add_reader(self):
        self.provider.add_metric_reader(reader := self.reader())
        self.readers.append(reader)

    def step_remove_reader(self):
        self.provider.remove_metric_reader(self.readers[-1])
        self.readers.pop()

    def step_evict(self):
        """As programs do that have to be rid of old series."""
        storage = self.pick(list(self.provider._measurement_consumer._reader_storages.values()))
        matches = storage._instrument_view_instrument_matches
        self.pick(
            [matches, *(one._attributes_aggregation for some in matches.values() for one in some)]
        ).clear()

    def step_patch(self):
        owners = {
            SynchronousMeasurementConsumer: "consume_measurement",
            aggregation._SumAggregation: "aggregate",
        }
        owner, name = self.pick([*owners.items(), (sdk.Histogram, "record")])
        original = getattr(owner, name)

        def patched(*args, **kwargs):
            note("patched", name)
            return original(*args, **kwargs)

        self.patches.close()
        if self.pick([True, False]):
            self.patches.enter_context(mock.patch.object(owner, name, patched))

    def close(self):
        self.stack.close(), self.patches.close()
        return [self.step_collect(reader) for reader in self.readers]


if __name__ == "__main__":
    import sys

    prepare()
    made = SynchronousMeasurementConsumer.consume_measurement.__code__
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is made and next(stock_calls))
    run(Measurements, steps=40)
    print(next(stock_calls))
