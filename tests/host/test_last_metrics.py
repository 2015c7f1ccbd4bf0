"""A drain collects the metrics that the SDK still holds."""

import signal
import sys

import pytest

from tests.host.comparing import run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forks or sends signals")

METERED = """
import batchproc, multiprocessing, signal, threading, time
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

class Wrapper:
    def __init__(self, inner):
        self.inner = inner
    def export(self, *args, **kwargs):
        return self.inner.export(*args, **kwargs)
    def __getattr__(self, name):
        return getattr(self.inner, name)

def metered(wrap=lambda exporter: exporter):
    global meters
    exporter = batchproc.MetricExporter(batchproc.Destination(URL, protocol="http/protobuf"))
    meters = MeterProvider([PeriodicExportingMetricReader(wrap(exporter), 3_600_000)], shutdown_on_exit=False)
    meters.get_meter("host").create_counter("orders").add(1)
    return meters.get_meter("host")

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

def in_a_child(function):
    (child := multiprocessing.get_context("fork").Process(target=function)).start()
    child.join()
"""
INHERITED = "counter = metered().create_counter('orders'); "
KILLED = -signal.SIGTERM


@pytest.mark.parametrize(
    ("program", "code"),
    [
        ("metered(); terminate(); time.sleep(600)", KILLED),
        ("metered(Wrapper); terminate(); time.sleep(600)", KILLED),
        ("metered()", 0),
        (INHERITED + "in_a_child(lambda: (counter.add(1), terminate(), time.sleep(600))); os._exit(0)", 0),
        (INHERITED + "in_a_child(lambda: counter.add(1)); os._exit(0)", 0),
        (INHERITED + "in_a_child(lambda: (terminate(), time.sleep(600)))", 0),
        ("in_a_child(metered)", 0),
        ("metered(); ours = signal.signal(15, lambda *args: ours(*args)); terminate(); os._exit(3)", 3),
    ],
    ids=[
        "sigterm",
        "wrapped",
        "exit",
        "inherited-sigterm",
        "inherited-exit",
        "idle-child",
        "child",
        "chained-handler",
    ],
)
def test_the_first_interval_s_metrics_arrive_once(program, code):
    ours = run(METERED + program)
    assert (ours.code, ours.names, ours.err) == (code, ["orders"], "")


def test_the_signal_may_interrupt_code_that_holds_a_lock_which_collecting_needs():
    program = """
lock = threading.Lock()
def observe(options):
    with lock:
        return []
metered().create_observable_gauge("gauge", [observe])
with lock:
    terminate()
time.sleep(600)
"""
    ours = run(METERED + program)
    assert (ours.code, ours.names) == (KILLED, ["orders"])


def test_a_callback_that_hangs_does_not_cost_the_spans():
    program = """
metered().create_observable_gauge("gauge", [lambda options: time.sleep(600)])
traced(batch_processor(http_exporter()))[1].start_span("span").end()
terminate()
time.sleep(600)
"""
    ours = run(METERED + program)
    assert (ours.code, ours.names) == (KILLED, ["span"])


def test_a_forked_child_does_not_repeat_its_parent_s_deltas():
    program = """
metered()
tracer = traced(batch_processor(http_exporter()))[1]
in_a_child(lambda: tracer.start_span("span").end())
"""
    ours = run(METERED + program, env={"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"})
    assert (ours.code, ours.names) == (0, ["span", "orders"])
