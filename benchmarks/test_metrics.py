"""Our metric exporter around the stock one, beside the stock one alone."""

from dataclasses import replace

import pytest
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

import batchproc
from benchmarks.apps import attributes_of
from benchmarks.cases import Case
from benchmarks.scenarios import bursts
from benchmarks.shapes import SHAPES, WITHOUT_EVENTS
from benchmarks.sink import serve
from benchmarks.trial import Trial

METRICS = 200
BOUNDS = (5, 10, 25, 50, 75, 100, 250, 500, 750, 1000)
NOW = 1_800_000_000_000_000_000


def _metric(n, series):
    """Counters and histograms in turn."""
    cumulative = export.AggregationTemporality.CUMULATIVE
    if n % 2:
        data = export.Sum([export.NumberDataPoint(one, NOW, NOW + n, n) for one in series], cumulative, True)
    else:
        values = (11 * n, n * 1.5, (n,) * 11, BOUNDS, 0.5, 1200.0)
        points = [export.HistogramDataPoint(one, NOW, NOW + n, *values) for one in series]
        data = export.Histogram(points, cumulative)
    return export.Metric(f"shop.metric{n}", "What the shop did", "1", data)


def collections(sink, contender, shape):
    """One collection from `export` to the backend's answer, again and again."""
    each, scopes = SHAPES[shape].burst // 512, SHAPES[shape].scopes
    series = attributes_of(shape, METRICS * each)
    metrics = [_metric(n, series[n::METRICS]) for n in range(METRICS)]
    grouped = [
        export.ScopeMetrics(InstrumentationScope(f"library.{n}"), metrics[n::scopes], "")
        for n in range(scopes)
    ]
    data = export.MetricsData([export.ResourceMetrics(Resource.create(), grouped, "")])
    exporter = contender.exporter(sink, "metrics")
    if contender.spool is not None:
        exporter = batchproc.MetricExporter(exporter, spool=contender.spool)
    exporter.export(data)
    exporter.force_flush()
    yield from bursts(exporter.export, [data], exporter.force_flush, weight=len(series))


@pytest.mark.vary(shape=WITHOUT_EVENTS, threads=(1,), short=[Case()])
def test_metrics(bench, case, ours, stock):
    with serve(case.protocol, tls=case.tls) as sink:
        trials = [
            Trial(collections, sink, replace(each, gzip=case.gzip), case.shape) for each in (ours, stock)
        ]
        results = bench.interleave(trials, 5)
    target = {"times": 15, "floor": 5} if case == Case() else {"times": case.replay_target}
    bench.report(f"Metrics, {case}", "µs/point", *(samples.median("cost") for samples in results), **target)
