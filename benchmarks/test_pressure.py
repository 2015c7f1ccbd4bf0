"""Loss and memory when spans come faster than the backend takes them."""

import sys
from dataclasses import replace

import pytest

from benchmarks import scenarios
from benchmarks.scenarios import MIB
from benchmarks.sink import SPAWN, serve
from benchmarks.trial import Trial

MEMORY_BUDGET_MIB = 64
MEMORY_LIMIT_MIB = MEMORY_BUDGET_MIB * 1.25

reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


@pytest.mark.parametrize(("shape", "count"), [("typical", 200_000), ("20 KB values", 1_500)])
def test_tight_loop(bench, protocol, shape, count, ours, stock):
    # The Collector's default limits.
    with serve(protocol, max_bytes={"grpc": 4 * MIB, "http": 20 * MIB}[protocol]) as sink:
        results = bench.afresh(
            lambda: [
                Trial(scenarios.tight_loop, sink, each, shape, count, lossy=True) for each in (ours, stock)
            ]
        )
    lost = (samples.median("lost") for samples in results)
    bench.report(f"Tight loop of {count:,}, {shape}, {protocol}", "spans lost", *lost, limit=0)


def test_distant_backend(bench, protocol, unspooled, stock):
    # Each is kept as full as is safe: half of our memory budget, and all of the stock queue.
    windows = ((unspooled, 80_000), (stock, 2048))
    with serve(protocol, latency=0.1) as sink:
        results = bench.interleave([Trial(scenarios.saturate, sink, *each, 1) for each in windows], 3)
        rate, theirs = (samples.median("rate") for samples in results)
        with Trial(scenarios.paced, sink, unspooled, 10 * theirs, 5, lossy=True) as trial:
            paced = trial.round()
    label = f"Backend 100 ms away, {protocol}"
    bench.report(f"{label}: loss-free rate", "spans/s", rate, theirs, higher_is_better=True, times=10)
    bench.report(f"{label}: 5 s at 10x stock's", "spans lost", paced.lost, limit=0)
    bench.report(f"{label}: lag after those 5 s", "s", paced.figures["lag"])


@reads_proc
def test_memory_in_an_outage(bench, protocol, unspooled):
    with serve(protocol) as sink:
        size = 10 * MEMORY_BUDGET_MIB * MIB
        [samples] = bench.afresh(lambda: [Trial(scenarios.outage, sink, unspooled, size)])
    label = f"Outage at 10x the memory budget, {protocol}"
    bench.report(label, "MiB added", samples.median("memory"), limit=MEMORY_LIMIT_MIB)


@reads_proc
def test_draining_a_backlog(bench, protocol, ours):
    roomy = replace(ours, options={"max_spool_bytes": 512 * MIB})

    def trials():
        for mib in (256, 64):
            count = SPAWN.RawValue("q")
            with Trial(scenarios.leave_backlog, sink, roomy, mib * MIB, count):
                pass
            yield Trial(scenarios.recover, sink, roomy, count.value)

    with serve(protocol) as sink:
        large, small = bench.afresh(trials)
    label = f"Draining a 256 MiB spool, {protocol}"
    seconds = large.median("seconds")
    bench.report(label, "s", seconds)
    bench.report(f"{label}: memory", "MiB added", large.median("memory"), limit=MEMORY_LIMIT_MIB)
    bench.report(
        f"{label}: per MiB, over 64 MiB's", "ratio", seconds / 4 / small.median("seconds"), limit=1.5
    )
