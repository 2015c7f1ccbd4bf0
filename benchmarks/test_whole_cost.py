"""What `install` saves on the whole cost of a record, making it included."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import peers, programs, whole
from benchmarks.apps import Contender
from benchmarks.sink import Sink, serve
from benchmarks.trial import Trial

STEADY_SECONDS = 15  # three of the batch timer's periods


@pytest.mark.short
def test_whole_span(bench, installed, stock, pytestconfig):
    with serve("http") as sink:
        trials = {"ours": Trial(whole.spans, sink, installed), "stock": Trial(whole.spans, sink, stock)}
        if pytestconfig.option.markexpr != "short":
            trials["fastotel"] = Trial(whole.spans, sink, peers.Fastotel())
            trials["ddtrace"] = Trial(peers.ddtrace_tracer, sink)
            trials["no-op tracer"] = Trial(whole.unexported, sink, stock, programs.typical, "no-op")
        costs = bench.medians(trials, 11)
    ours, theirs = costs.pop("ours"), costs.pop("stock")
    bench.report("Whole span", "µs/span", ours, theirs, others=costs, times=25, aim=40, floor=10)


VARIANTS = {
    "events and a status": (20, programs.with_events),
    "asyncio": (20, programs.under_asyncio),
    "8 threads": (20, programs.typical, 8),
    "off the fast path": (1, programs.reading_back),
    "another processor too": (1, programs.typical, 1, True),
}


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda name: name.replace(" ", "_"))
def test_whole_span_variant(bench, installed, stock, variant):
    times, *how = VARIANTS[variant]
    with serve("http") as sink:
        costs = bench.medians({one: Trial(whole.spans, sink, one, *how) for one in (installed, stock)}, 5)
    bench.report(f"Whole span, {variant}", "µs/span", *costs.values(), times=times)


def test_unsampled_span(bench, installed, stock):
    kinds = {
        "ours": (installed, "unsampled"),
        "stock": (stock, "unsampled"),
        "no-op tracer": (stock, "no-op"),
    }
    costs = bench.medians(
        {
            name: Trial(whole.unexported, Sink(), one, programs.typical, kind)
            for name, (one, kind) in kinds.items()
        },
        9,
    )
    bench.report("Unsampled span", "µs/span", costs.pop("ours"), costs.pop("stock"), others=costs, times=10)


def test_span_for_another_processor_alone(bench, installed, stock):
    """With no export to save on, this is the accelerator's worst case."""
    how = programs.reading_back, "another processor"
    costs = bench.medians({one: Trial(whole.unexported, Sink(), one, *how) for one in (installed, stock)}, 9)
    bench.report("Span off the fast path, not exported", "µs/span", *costs.values(), times=1)


@pytest.mark.parametrize("kind", ["counter", "up_down_counter", "histogram"])
def test_measurement(bench, installed, stock, kind):
    with serve("http") as sink:
        costs = bench.medians(
            {one: Trial(whole.measurements, sink, one, kind) for one in (installed, stock)}, 5
        )
    bench.report(f"Measurement, {kind.replace('_', ' ')}", "µs", *costs.values(), times=10, aim=20)


def test_log_line(bench, installed, stock):
    with serve("http") as sink:
        costs = bench.medians({one: Trial(whole.log_lines, sink, one) for one in (installed, stock)}, 5)
    bench.report("Whole log line", "µs/line", *costs.values())


class Together(contextlib.ExitStack):
    """Trials that mostly sleep, run at the same time. Each has its own backend."""

    def __init__(self, arguments):
        super().__init__()
        self._arguments = arguments

    def __enter__(self):
        sinks = [self.enter_context(serve("http")) for _ in self._arguments]
        self._trials = [
            Trial(whole.steady, sink, *how) for sink, how in zip(sinks, self._arguments, strict=True)
        ]
        with ThreadPoolExecutor(len(sinks)) as pool:
            list(pool.map(self.enter_context, self._trials))
        return self

    def round(self):
        with ThreadPoolExecutor(len(self._trials)) as pool:
            self.samples = list(pool.map(Trial.round, self._trials))
        return self.samples[0]


@pytest.mark.parametrize(("rate", "times"), [(10, 1), (100, 5), (1000, None)], ids=["10", "100", "1000"])
def test_steady_rate(bench, installed, stock, tmp_path, rate, times):
    processor = Contender(spool=str(tmp_path / "processor"))
    forms = [(installed, False), (stock, False), (processor, True), (stock, True), (None, False)]
    together = Together([(one, rate, STEADY_SECONDS, ready_made) for one, ready_made in forms])
    bench.interleave([together], 1)
    *costs, sleeping = (sample.cost for sample in together.samples)
    costs = [cost - sleeping for cost in costs]
    bench.report(f"Whole span, {rate:,} a second", "µs/span", *costs[:2], times=times)
    bench.report(f"The processor alone, {rate:,} a second", "µs/span", *costs[2:], times=times)
