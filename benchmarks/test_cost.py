"""CPU and latency: what each span processor costs the application."""

import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest

from benchmarks import peers, scenarios
from benchmarks.cases import Case
from benchmarks.sink import serve
from benchmarks.trial import Sample, Trial

TYPICAL = (Case("http"), Case("grpc"))


@pytest.mark.vary(short=TYPICAL)
def test_replay(bench, case, ours, stock, pytestconfig):
    with serve(case.protocol, tls=case.tls) as sink:
        trials = {
            name: Trial(
                scenarios.replay, sink, replace(each, gzip=case.gzip), case.shape, False, case.threads
            )
            for name, each in {"ours": ours, "stock": stock}.items()
        }
        # Its own protocol has no gRPC or gzip, and TLS would need the system to trust our certificate.
        if case.protocol == "http" and not (case.gzip or case.tls or pytestconfig.option.markexpr == "short"):
            trials["ddtrace"] = Trial(peers.ddtrace_writer, sink, case.shape, case.threads)
        costs = bench.medians(trials, 21 if case in TYPICAL else 5)
    target = {"times": 30, "aim": 40, "floor": 6} if case in TYPICAL else {"times": case.replay_target}
    bench.report(f"Replay, {case}", "µs/span", costs.pop("ours"), costs.pop("stock"), others=costs, **target)


def test_replay_without_the_spool(bench, protocol, ours, unspooled, stock):
    with serve(protocol) as sink:
        trials = [Trial(scenarios.replay, sink, each, "typical") for each in (unspooled, ours, stock)]
        off, on, theirs = (samples.median("cost") for samples in bench.interleave(trials, 7))
    bench.report(f"Replay, {protocol}, typical, spool off", "µs/span", off, theirs, times=30)
    bench.report(f"Replay, {protocol}, typical, spool on over off", "ratio", on / off, limit=1.3)


@pytest.mark.parametrize("shape", ["typical", "bare"])
def test_encoding(bench, shape):
    with serve("http") as sink:
        costs = bench.medians({name: Trial(peers.encoding, sink, name, shape) for name in peers.ENCODERS}, 3)
    bench.report_beside_best(f"Encoding alone, {shape}", "µs/span", costs.pop("ours"), costs, times=1)


@pytest.mark.parametrize("protocol", [pytest.param("http", marks=pytest.mark.short), "grpc"])
def test_in_app(bench, protocol, ours, stock):
    with serve(protocol) as sink:
        results = bench.interleave([Trial(scenarios.in_app, sink, each) for each in (ours, stock)], 5)
    costs, tails = ([samples.median(name) for samples in results] for name in ("cost", "p99.9"))
    bench.report(f"In-app, {protocol}", "µs/span", *costs, times=15, aim=25, floor=3)
    bench.report(f"In-app p99.9 iteration, {protocol}", "µs", *tails, times=10)


@pytest.mark.parametrize(("count", "label"), [(1, "one span"), (4, "four spans")], ids=["1", "4"])
def test_flush(bench, protocol, ours, stock, count, label):
    with serve(protocol) as sink:
        results = bench.interleave([Trial(scenarios.flush, sink, each, count) for each in (ours, stock)], 9)
    bench.report(f"Flush of {label}, {protocol}", "µs", *(each.median("wait") for each in results), times=1)


SCRIPT = """
from opentelemetry.sdk.trace import TracerProvider
from {package} import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor({exporter}))
provider.get_tracer("script").start_span("work").end()
"""


def script(sink, spool, package, exporter):
    """Each round is a new interpreter, which ends one span and exits."""
    source = SCRIPT.format(package=package, exporter="OTLPSpanExporter()" * exporter)
    if exporter:
        module = f"opentelemetry.exporter.otlp.proto.{sink.protocol}.trace_exporter"
        source = f"from {module} import OTLPSpanExporter{source}"
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": sink.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": {"grpc": "grpc", "http": "http/protobuf"}[sink.protocol],
        "BATCHPROC_SPOOL": spool,
    }
    run = partial(subprocess.run, [sys.executable, "-c", source], env=environment, check=True)
    run()
    yield
    while True:
        start = time.perf_counter()
        run()
        yield Sample(1, time.perf_counter() - start)


def test_short_script(bench, protocol, ours):
    forms = [("batchproc", True), ("batchproc", False), ("opentelemetry.sdk.trace.export", True)]
    with serve(protocol) as sink:
        results = bench.interleave([Trial(script, sink, ours.spool, *form) for form in forms], 21)
    swapped, alone, theirs = (samples.median("cpu") * 1e3 for samples in results)
    bench.report(f"A short script, {protocol}, given the stock exporter", "ms", swapped, theirs, times=1)
    bench.report(f"A short script, {protocol}, given no exporter", "ms", alone, theirs, times=1)
