"""The encoder keeps no reference and no memory, whether it succeeds or fails.

The measuring is done in a fresh process, which runs this file, so that no other test's threads disturb it.
"""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from collections import OrderedDict, UserList
from contextlib import suppress
from dataclasses import is_dataclass, replace
from types import SimpleNamespace

import pytest
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics._internal import point
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util import BoundedList
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, TraceState

from batchproc._native import Codec
from batchproc.internals import layout
from batchproc.signals import Signal

pytestmark = pytest.mark.native

ROUNDS = 300


class Raising:
    def __init__(self, error):
        self.error = error

    def __str__(self):
        raise self.error


class Broken(UserList):
    def __getitem__(self, index):
        raise OSError


class CustomSpan(ReadableSpan):
    pass


def awkward_values():
    cycle = [1.5]
    cycle.append(cycle)
    plain = ["é\ud800" * 2000, b"bytes", None, True, -(10**700), {str(n): n + 0.5 for n in range(50)}]
    return [[*plain, cycle, OrderedDict({3: "x"}), Raising(ValueError), Broken()], Raising(KeyboardInterrupt)]


def spans():
    context = SpanContext(2**100, 2**60, True, TraceFlags(1), TraceState([("key", "value")]))
    attributes = BoundedAttributes(1, {"kept": "text", "dropped": 1.5})
    good = {
        "name": "name",
        "context": context,
        "parent": context,
        "resource": Resource({"a": "b"}, "url"),
        "instrumentation_scope": InstrumentationScope("scope", "1", "url", {"a": "b"}),
        "attributes": attributes,
        "events": BoundedList.from_seq(1, [Event("event", attributes, 1.5e18)] * 2),
        "links": [Link(context, attributes)],
        "status": Status(StatusCode.ERROR, "why"),
        "start_time": 2**62,
    }
    changes = [{}, {"status": None}, {"context": SpanContext(2**130, 1, False)}, {"end_time": -1.5}]
    changes += [{name: Raising(SystemExit)} for name in [*good, "kind"]]
    changes += [{"attributes": {"key": value, "next": [1]}} for value in awkward_values()]
    return [cls(**good | change) for change in changes for cls in (ReadableSpan, CustomSpan)]


def log_records():
    good = {"timestamp": 2**62, "observed_timestamp": 1.5, "severity_number": 1000, "severity_text": b"text"}
    good |= {"trace_id": 2**100, "span_id": 2**60, "trace_flags": TraceFlags(1), "event_name": "event"}
    good |= {"body": "body", "attributes": {"a": "b"}}
    changes = [{}, *({name: Raising(SystemExit)} for name in good), *({"body": v} for v in awkward_values())]
    return [SimpleNamespace(log_record=SimpleNamespace(**good | c), dropped_attributes=1000) for c in changes]


def damaged(node):
    """Copies of a tree of data classes, each with one fault."""
    yield from (Raising(SystemExit), 2**70, Broken([1]))
    if isinstance(node, list):
        yield from ([copy] for item in node for copy in damaged(item))
    elif is_dataclass(node):
        for name, value in vars(node).items():
            yield from (replace(node, **{name: copy}) for copy in damaged(value))


def collections():
    attributes, buckets = {"key": "é"}, point.Buckets(-300, [1000])
    times, totals, extremes = (attributes, 2**62, 1.5e18), (1000, 1.5), (-1000, 2.5)
    number = point.NumberDataPoint(*times, 1000, [Exemplar({"a": "b"}, 1.5, 2**62, 2**60, 2**100)])
    histogram = point.HistogramDataPoint(*times, *totals, [1000], [1.5], *extremes)
    exponential = point.ExponentialHistogramDataPoint(
        *times, *totals, -9, 1000, buckets, buckets, 999, *extremes
    )
    kinds = [point.Gauge([]), point.Sum([number], 1000, True), point.Histogram([histogram], 1)]
    kinds.append(point.ExponentialHistogram([exponential], 2))
    large = [replace(number, attributes={"key": "x" * size}) for size in (4500, 4500, 90_000)]
    metrics = [point.Metric("name", "description", "unit", data) for data in kinds]
    scope = point.ScopeMetrics(InstrumentationScope("scope", "1", "url", {"a": "b"}), metrics, "")
    good = point.MetricsData([point.ResourceMetrics(Resource({"a": "b"}, "url"), [scope], "")])
    grown = replace(scope, metrics=[replace(metrics[0], data=point.Gauge(large))])
    return [good, *damaged(good), point.MetricsData([point.ResourceMetrics(Resource({}), [grown], "")])]


def exercise(work, collected):
    for data in collected:
        with suppress(BaseException):
            layout.codec(Signal.METRICS).collection(data, 5000)
    for codec, records in work:
        for record in records:
            for call in (
                codec.wanted,
                codec.priority,
                codec.encode,
                lambda record, codec=codec: codec.encode(record, 5000),
                lambda record, codec=codec: codec.resource(codec.source(record)[0]),
                lambda record, codec=codec: codec.scope(codec.source(record)[1]),
            ):
                with suppress(BaseException):
                    call(record)
    gc.collect()


def reachable(root):
    found, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in found and not callable(item):
            found[id(item)] = item
            pending += gc.get_referents(item) + (list(item) if isinstance(item, dict) else [])
    return list(found.values())


def measure():
    """Prints the largest change in any reference count, and the growth of the heap in bytes."""
    work = [(layout.codec(Signal.TRACES), spans())]
    if layout.SDK >= (1, 39):
        work.append((layout.codec(Signal.LOGS), log_records()))
    collected = collections()
    objects = [*reachable([work, collected, layout.codec(Signal.METRICS)]), 0]
    gc.freeze()
    tracemalloc.start()
    for _ in range(ROUNDS):  # fills the interpreter's own caches
        exercise(work, collected)
    # As text, the counts add no references to small integers.
    before = tuple(str(sys.getrefcount(item)) for item in objects)
    heap = tracemalloc.get_traced_memory()[0]
    for _ in range(ROUNDS):
        exercise(work, collected)
    growth = tracemalloc.get_traced_memory()[0] - heap
    after = tuple(str(sys.getrefcount(item)) for item in objects)
    print(max(abs(int(a) - int(b)) for a, b in zip(before, after, strict=True)), growth)


def test_encoding_leaks_nothing():
    output = subprocess.check_output([sys.executable, __file__])
    references, growth = map(int, output.split())
    # One leak in any call would show in every round, and no object is smaller than 16 bytes.
    assert references < ROUNDS
    assert growth < 16 * ROUNDS


def test_a_codec_in_a_cycle_is_collected():
    def default_resource():
        pass

    default_resource.codec = Codec(Signal.TRACES, {}, (), (), default_resource)
    reference = weakref.ref(default_resource)
    del default_resource
    gc.collect()
    assert reference() is None


if __name__ == "__main__":
    measure()
