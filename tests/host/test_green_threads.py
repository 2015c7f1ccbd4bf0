"""Under gevent and eventlet, the application's code runs on its hub, and no wait of ours stalls the hub."""

import signal
import time

import pytest
import trustme

from tests.host.comparing import compare, run
from tests.support.backend import PROTOCOLS, Reply, Tls
from tests.support.sending import write_roots

PATCHES = {"gevent": "import gevent.monkey as m; m.patch_all()", "eventlet": "green.monkey_patch()"}
COMMON = """
import logging, signal, threading, warnings
warnings.simplefilter("ignore")
import {library} as green
MAIN = threading.get_native_id()

def on_hub():
    return threading.get_native_id() == MAIN

def patch():
    {patch}

class Wrapper:
    '''An exporter whose connection belongs to the hub.'''
    def __init__(self):
        self.inner, self.places = http_exporter(), set()
    def export(self, spans):
        self.places.add(on_hub())
        return self.inner.export(spans)
    def force_flush(self):
        self.places.add(on_hub())
    shutdown = force_flush
"""


@pytest.fixture(params=PATCHES)
def unpatched(request):
    pytest.importorskip(request.param)
    return COMMON.format(library=request.param, patch=PATCHES[request.param])


@pytest.fixture
def patched(unpatched):
    return unpatched + "patch()\n"


@pytest.mark.parametrize("patching", ["first", "after the first span"])
def test_our_warnings_do_not_hang_busy_logging(unpatched, patching, tmp_path):
    start = """
provider, tracer = traced(processor := batch_processor(http_exporter(), schedule_delay_millis=10))
tracer.start_span("first").end()
"""
    program = f"""
places = []
class Handler(logging.FileHandler):
    def emit(self, record):
        if record.name == "batchproc":
            places.append(on_hub())
        green.sleep(0.001)  # with the lock held, as a handler that writes to a socket does
        super().emit(record)
logging.root.addHandler(Handler({str(tmp_path / "log")!r}))

def work():
    while not places:
        logging.warning("busy")
        green.sleep(0.001)  # gevent's locks are not fair
workers = [green.spawn(work) for _ in range(4)]
tracer.start_span("second").end()
for worker in workers:
    (getattr(worker, "get", None) or worker.wait)()
processor.shutdown(0)
print(set(places))
"""
    steps = ["patch()", start] if patching == "first" else [start, "processor.force_flush()\npatch()"]
    ours = run(
        "\n".join([unpatched, *steps, program]),
        reply=lambda request: None if request.names == ["first"] else Reply.unavailable(),
    )
    assert (ours.code, ours.out) == (0, "{True}\n"), ours.err
    assert "503" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_flush_lets_other_greenlets_run(patched, protocol):
    program = f"""
from batchproc import Destination
provider, tracer = traced(batch_processor(Destination(URL, protocol={protocol!r})))
tracer.start_span("flushed").end()
green.spawn(print, "a greenlet ran")
print(provider.force_flush())
"""
    ours = run(patched + program, protocol=protocol, reply=slowly)
    assert (ours.code, ours.out, ours.names) == (0, "a greenlet ran\nTrue\n", ["flushed"]), ours.err


def slowly(_):
    time.sleep(0.1)  # so that the flush has to wait


def test_tls_works_when_ssl_is_patched_after_our_import(unpatched, tmp_path):
    ca = trustme.CA()
    program = f"""
from batchproc import Destination
destination = Destination(URL, certificate_file={str(write_roots(tmp_path, ca))!r})
provider, tracer = traced(batch_processor(destination))
patch()
tracer.start_span("sent").end()
"""
    ours = run(unpatched + program, tls=Tls(ca))
    assert (ours.code, ours.names) == (0, ["sent"]), ours.err


def test_another_exporter_runs_on_the_hub_with_no_flush_to_prompt_it(patched):
    program = """
provider, tracer = traced(batch_processor(exporter := Wrapper(), schedule_delay_millis=10))
tracer.start_span("timed").end()
while not exporter.places:
    green.sleep(0.01)
tracer.start_span("flushed").end()
print(provider.force_flush())
provider.shutdown()
print(exporter.places)
"""
    ours = compare(patched + program)
    assert (ours.out, ours.names) == ("True\n{True}\n", ["timed", "flushed"])


def test_a_header_function_and_a_session_run_on_the_hub(patched):
    program = """
import requests
from batchproc import Destination
places = []
def headers():
    places.append(on_hub())
    return {}
session = requests.Session()
session.auth = lambda request: headers() or request
for exporter in Destination(URL, headers=headers), http_exporter(session=session):
    provider, tracer = traced(batch_processor(exporter))
    tracer.start_span("sent").end()
    provider.shutdown()
print(places)
"""
    ours = run(patched + program)
    assert (ours.code, ours.out, ours.names) == (0, "[True, True]\n", ["sent"] * 2), ours.err


def test_what_an_exporter_logs_on_the_hub_is_not_exported(patched):
    pytest.importorskip("opentelemetry.sdk.logs")
    program = """
from batchproc import BatchLogRecordProcessor
from opentelemetry.sdk import logs
exported = []
class Exporter:
    def export(self, records):
        exported.extend(records)
        logger.emit(body="exporting")
provider = logs.LoggerProvider()
provider.add_log_record_processor(BatchLogRecordProcessor(Exporter()))
logger = provider.get_logger("host")
logger.emit(body="once")
provider.force_flush()
provider.force_flush()
print(len(exported))
"""
    ours = run(patched + program)
    assert (ours.code, ours.out) == (0, "1\n"), ours.err


ENDINGS = {
    "exit": ("import atexit; atexit.unregister(provider.shutdown)", 0),
    "sigterm": ("os.kill(os.getpid(), signal.SIGTERM); green.sleep(60)", -signal.SIGTERM),
    "sigterm in the hub": (
        "signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.05); green.sleep(60)",
        -signal.SIGTERM,
    ),
}


@pytest.mark.parametrize("ending", ["exit", "sigterm in the hub"])
def test_a_drain_delivers_through_an_exporter_that_has_used_the_hub(patched, ending):
    program = """
provider, tracer = traced(batch_processor(Wrapper(), schedule_delay_millis=60_000))
tracer.start_span("flushed").end()
provider.force_flush()
tracer.start_span("drained").end()
"""
    statement, code = ENDINGS[ending]
    ours = run(patched + program + statement, reply=slowly)
    assert (ours.code, ours.names, ours.err) == (code, ["flushed", "drained"], "")


@pytest.mark.parametrize(("ending", "locked"), [("exit", False), ("sigterm", True)])
def test_a_drain_s_warnings_get_out(patched, ending, locked):
    program = f"""
logging.basicConfig()
if {locked}:
    green.spawn(lambda: (logging.root.handlers[0].acquire(), green.sleep(60)))
    green.sleep(0.01)
class Failing:
    def export(self, spans):
        return False
provider, tracer = traced(batch_processor(Failing()))
tracer.start_span("lost").end()
"""
    statement, code = ENDINGS[ending]
    ours = run(patched + program + statement)
    assert ours.code == code and "dropped 1 span" in ours.err, ours.err


def test_a_hub_on_another_thread_runs_the_exporter(unpatched):
    program = """
from _thread import start_new_thread
from time import sleep
patch()
done = []
def serve():
    global MAIN
    MAIN = threading.get_native_id()
    green.sleep(0)
    provider, tracer = traced(batch_processor(exporter := Wrapper(), schedule_delay_millis=10))
    tracer.start_span("elsewhere").end()
    while not exporter.places:
        green.sleep(0.01)
    done.append((provider.force_flush(), exporter.places))
start_new_thread(serve, ())
while not done:
    sleep(0.01)
print(done, flush=True)
os._exit(0)
"""
    ours = run(unpatched + program)
    assert (ours.out, ours.names) == ("[(True, {True})]\n", ["elsewhere"]), ours.err
