"""Finds the series that a measurement's attributes lead to, by asking the SDK, and describes them to C."""

import _thread
import sys
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.metrics._internal import aggregation as aggregations
from opentelemetry.sdk.metrics._internal.exemplar import exemplar_reservoir as reservoirs
from opentelemetry.sdk.metrics._internal.measurement import Measurement

from batchproc._native import Series

_Lock = tuple[object, ...]  # `try_lock`, in C, describes it


class _Series(NamedTuple):
    match: object  # the SDK's pairing of the instrument with a view, for one reader
    key: object  # in the match's dict of series, which a delta collection empties
    found: object  # what that has under the key, or None
    aggregation: object = None  # None if the match must take each measurement itself
    boundaries: tuple[float, ...] | None = ()  # None for a sum
    min_max: bool = False
    reservoir: object = None
    buckets: object = {}
    size: int = 0  # of a reservoir that samples uniformly; 0 for one that follows the boundaries
    match_lock: _Lock = ()
    aggregation_lock: _Lock = ()
    reservoir_lock: _Lock = ()


class _KeySpy:
    """Stands in for a match's dict of series, and for each series, to learn the key that is asked for."""

    key: object = None

    def __contains__(self, key: object) -> bool:
        return True

    def get(self, key: object, default: object = None) -> "_KeySpy":
        self.key = key
        return self

    __getitem__ = get

    def aggregate(self, *_: object) -> None:
        pass


class _Lookup:
    """Finds a dict's value for a key, and exchanges the key for the equal one that the dict has."""

    def __init__(self, key: object) -> None:
        self.key = key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if same := other == self.key:
            self.key = other
        return same


def find_series(storages: list[Any], instrument: Any, uniform: type, attributes: Any) -> tuple[Series, ...]:
    """*uniform* is the class of the reservoirs that sample uniformly."""
    measurement = Measurement(0, 0, instrument, Context(), attributes)
    matches = [one for storage in storages for one in storage._get_or_init_view_instrument_match(instrument)]
    return tuple(Series(*found) for match in matches if (found := _describe(match, measurement, uniform)))


def _key_of(match: Any, measurement: Measurement) -> object:
    twin, spy = object.__new__(type(match)), _KeySpy()
    vars(twin).update(vars(match), _attributes_aggregation=spy, _lock=nullcontext())
    twin.consume_measurement(measurement, False)
    return spy.key


def _describe(match: Any, measurement: Measurement, uniform: type) -> _Series | None:
    """None if the view drops the measurement. A series that is missing is over the cardinality limit."""
    lookup = _Lookup(_key_of(match, measurement))
    series = match._attributes_aggregation.get(lookup)
    left_to_sdk = _Series(match, lookup.key, series)
    if type(series) is aggregations._DropAggregation and not getattr(match, "_reset_on_collect", False):
        return None
    if type(series) is aggregations._SumAggregation:
        boundaries, min_max = None, False
    elif type(series) is aggregations._ExplicitBucketHistogramAggregation and _are_plain(series._boundaries):
        boundaries, min_max = tuple(map(float, series._boundaries)), series._record_min_max
    else:
        return left_to_sdk
    reservoir: Any = series._reservoir
    if (size := _size_of(reservoir, uniform, boundaries)) is None:
        return left_to_sdk
    match_lock = match._lock if getattr(match, "_reset_on_collect", False) else None
    locks = _locks(match_lock, series._lock, getattr(reservoir, "_lock", None))
    buckets = reservoir._reservoir_storage
    return _Series(match, lookup.key, series, series, boundaries, min_max, reservoir, buckets, size, *locks)


def _size_of(reservoir: Any, uniform: type, boundaries: tuple[float, ...] | None) -> int | None:
    """As `_Series.size`. None for any other kind of reservoir."""
    kind, size = type(reservoir), getattr(reservoir, "_size", None)
    if kind is reservoirs.AlignedHistogramBucketExemplarReservoir:
        return 0 if tuple(reservoir._boundaries) == boundaries else None
    return size if kind is uniform and type(size) is int and size > 0 else None


def _are_plain(boundaries: tuple[Any, ...]) -> bool:
    exact = all(type(one) is float or (type(one) is int and abs(one) < 1 << 53) for one in boundaries)
    return exact and all(low < high for low, high in pairwise(boundaries))


def _locks(*locks: Any) -> list[_Lock]:
    has_gil = "t" not in getattr(sys, "abiflags", "") and getattr(sys, "_is_gil_enabled", lambda: True)()
    if has_gil and all(lock is None or type(lock) is _thread.LockType for lock in locks):
        return [(lock.locked,) if lock else () for lock in locks]
    return [(lock.acquire, lock.release) if lock else () for lock in locks]
