"""Plans the fast path of a counter, an up-down counter or a histogram."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from opentelemetry.sdk.metrics._internal import _view_instrument_match as matches
from opentelemetry.sdk.metrics._internal import aggregation as aggregations
from opentelemetry.sdk.metrics._internal import instrument as sdk
from opentelemetry.sdk.metrics._internal import measurement
from opentelemetry.sdk.metrics._internal.exemplar import exemplar_filter as filters
from opentelemetry.sdk.metrics._internal.exemplar import exemplar_reservoir as reservoirs

from batchproc._native import InstrumentPlan
from batchproc.internals.accelerator.api import Api, read_api
from batchproc.internals.accelerator.methods import fast
from batchproc.internals.accelerator.series import find_series
from batchproc.internals.inspection import Inspection, require

SIGHTINGS_TO_LEARN = 10
"""Finding the series for some attributes costs about one measurement, so the SDK takes this many first."""

METHODS = {sdk.Counter: "add", sdk.UpDownCounter: "add", sdk.Histogram: "record"}
# In the order of the choices in C.
_FILTERS = filters.AlwaysOffExemplarFilter, filters.AlwaysOnExemplarFilter, filters.TraceBasedExemplarFilter
_UNIFORM = reservoirs.SimpleFixedSizeExemplarReservoir


class _Details(NamedTuple):
    """In the order of `InstrumentPlan_new`, in C."""

    find_series: object
    measurement_class: type
    exemplar_filter: int
    monotonic: bool
    sightings_to_learn: int


def hook(plan: Callable[[Any], object]) -> None:
    """As `tracers.hook`."""
    for cls, name in METHODS.items():
        Inspection().require_stock(cls, name)
    for cls, name in METHODS.items():
        setattr(cls, name, fast(name, vars(cls)[name], plan))


def inspect_classes(inspection: Inspection) -> Api:
    """Checks all that the fast path bypasses, whichever the instrument."""
    require_stock = inspection.require_stock
    require_stock(sdk, "Measurement get_current math")
    require_stock(measurement, "_clean_attribute_value")
    require_stock(measurement.Measurement, "__post_init__")
    require_stock(matches, "_hash_attributes")
    require_stock(matches._ViewInstrumentMatch, "_get_or_create_aggregation consume_measurement")
    for name in ("_DropAggregation", "_SumAggregation", "_ExplicitBucketHistogramAggregation"):
        require_stock(getattr(aggregations, name), "_sample_exemplar aggregate")
    for cls in (_UNIFORM, reservoirs.AlignedHistogramBucketExemplarReservoir, reservoirs.ExemplarBucket):
        require_stock(cls, "_find_bucket_index offer")
    draw = inspection.field(reservoirs, "randrange")
    require(getattr(draw, "__qualname__", "") == "Random.randrange", "`randrange` is not Python's own")
    return read_api(inspection, sdk)


def details_of(inspection: Inspection, instrument: Any, uniform: type = _UNIFORM) -> _Details:
    """Raises `Customised` if the instrument must run the SDK's code."""
    field, require_stock = inspection.field, inspection.require_stock
    require_stock(instrument, "_is_enabled")
    if config := inspection.own(instrument, "_meter_config"):
        require(field(inspection.own(config, "_config", config), "is_enabled") is True, "it is disabled")
    consumer = field(instrument, "_measurement_consumer")
    require(type(consumer).__name__ == "SynchronousMeasurementConsumer", "its consumer is not the SDK's")
    require_stock(consumer, "consume_measurement")
    exemplar_filter = field(field(consumer, "_sdk_config"), "exemplar_filter")
    require(type(exemplar_filter) in _FILTERS, f"its exemplar filter is a {type(exemplar_filter).__name__}")
    require_stock(exemplar_filter, "should_sample")
    for storage in (storages := inspection.items(field(consumer, "_reader_storages"))):
        require_stock(storage, "_get_or_init_view_instrument_match consume_measurement")
        inspection.own(field(storage, "_instrument_view_instrument_matches"), instrument)
    return _Details(
        partial(find_series, storages, instrument, uniform),
        measurement.Measurement,
        _FILTERS.index(type(exemplar_filter)),
        not isinstance(instrument, sdk.UpDownCounter),
        SIGHTINGS_TO_LEARN,
    )


def plan_of(inspection: Inspection, instrument: object, api: Api, details: _Details) -> InstrumentPlan:
    return InstrumentPlan(vars(instrument), inspection.snapshot(), api, details)
