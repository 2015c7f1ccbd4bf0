"""Waits in an outage, the memory behind a stalled exporter, and 1,000 providers, beside stock."""

import json
import time

import pytest

from benchmarks.trial import Sample
from tests.host.comparing import run
from tests.support.backend import Reply

OUTAGES = {
    "503": lambda request: Reply.unavailable(),
    "401": lambda request: Reply.unauthorized(),
    "hanging": lambda request: time.sleep(12),
}
REPORT = """
import atexit, json, time
figures = {}
atexit.register(lambda: print(json.dumps(figures | {"exit": time.monotonic() - ended})))
"""
CHILDREN = """
import multiprocessing
provider, tracer = traced(batch_processor(http_exporter()))
ended = time.monotonic()
for _ in range(8):
    child = multiprocessing.get_context("fork").Process(target=lambda: tracer.start_span("child").end())
    child.start()
    child.join()
"""
ONE_SPAN = """
traced(batch_processor(http_exporter()))[1].start_span("span").end()
ended = time.monotonic()
"""
THREE_SIGNALS = """
os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=URL, OTEL_EXPORTER_OTLP_TIMEOUT="1")
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.logs import LoggerProvider, export
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
import batchproc

exporter = batchproc.MetricExporter(OTLPMetricExporter()) if OURS else OTLPMetricExporter()
MeterProvider([PeriodicExportingMetricReader(exporter)]).get_meter("host").create_counter("metric").add(1)
loggers = LoggerProvider()
loggers.add_log_record_processor((batchproc if OURS else export).BatchLogRecordProcessor(OTLPLogExporter()))
loggers.get_logger("host").emit(body="log")
"""
STALLED = """
import resource
class Stalled:
    def export(self, spans):
        time.sleep(600)
tracer = traced(batch_processor(Stalled(), **({"max_memory_bytes": "16MiB"} if OURS else {})))[1]
for number in range(10_000):
    tracer.start_span("large", attributes={"pad": str(number).ljust(40_000)}).end()
print(json.dumps({"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}), flush=True)
os._exit(0)
"""
PROVIDERS = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
began = time.monotonic()
made = [traced(batch_processor(http_exporter())) for _ in range(COUNT)]
for provider, tracer in made:
    tracer.start_span("first").end()
    provider.force_flush()
figures["start"] = time.monotonic() - began
time.sleep(12)
used = time.process_time()
time.sleep(5)
figures.update(idle=(time.process_time() - used) * 20, threads=len(os.listdir("/proc/self/task")))
for provider, tracer in made:
    tracer.start_span("last").end()
ended = time.monotonic()
"""


@pytest.fixture
def measure(bench, tmp_path):
    """Runs a program once under each processor, and reports the figures that have a label and a unit."""

    class Program:
        def __init__(self, source, **options):
            self._source, self._options = source, options

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def round(self):
            outcome = run(REPORT + self._source, timeout=200, **self._options)
            assert outcome.code == 0, outcome.err
            return Sample(1, 1.0, json.loads(outcome.out), delivered=1)

    def measure(source, rows, spool="on", **options):
        env = {"XDG_STATE_HOME": str(tmp_path), "BATCHPROC_SPOOL": spool}
        both = bench.afresh(
            lambda: [Program(source, ours=ours, env=env, **options) for ours in (True, False)]
        )
        for name, (label, unit) in rows.items():
            bench.report(label, unit, *(samples.median(name) for samples in both))

    return measure


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize(
    ("label", "source"),
    [("Eight children", CHILDREN), ("Exit", ONE_SPAN), ("Exit, three signals", THREE_SIGNALS + ONE_SPAN)],
    ids=["children", "exit", "three-signals"],
)
def test_waits(measure, label, source, outage):
    measure(source, {"exit": (f"{label}, backend {outage}", "s")}, reply=OUTAGES[outage])


def test_memory_behind_a_stalled_exporter(measure):
    measure(STALLED, {"peak": ("Peak memory, stalled exporter, 40 KB spans", "MiB")})


@pytest.mark.parametrize("spool", ["off", "on"])
@pytest.mark.parametrize("count", [250, 1000])
def test_many_providers(measure, count, spool):
    units = {"start": "s", "idle": "% of a core", "threads": "threads", "exit": "s"}
    rows = {name: (f"{count:,} providers, spool {spool}: {name}", unit) for name, unit in units.items()}
    measure(f"COUNT = {count}" + PROVIDERS, rows, spool)
