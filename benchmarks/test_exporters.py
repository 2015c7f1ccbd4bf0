"""An exporter that is not OTLP, for which both processors hold the SDK's spans."""

import pytest

from benchmarks import scenarios
from benchmarks.sink import Sink
from benchmarks.trial import Trial


@pytest.mark.vary(protocol=("",), gzip=(False,), tls=(False,))
def test_another_exporter(bench, case, ours, stock):
    sink = Sink()
    trials = [
        Trial(scenarios.another_exporter, sink, each, case.shape, case.threads) for each in (ours, stock)
    ]
    results = bench.interleave(trials, 15)
    caller, whole = ([samples.median(name) for samples in results] for name in ("caller", "cost"))
    bench.report(f"Another exporter's on_end, {case}", "µs/span", *caller, times=2)
    bench.report(f"Another exporter's whole path, {case}", "µs/span", *whole, times=1)
