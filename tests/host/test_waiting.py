"""With the backend down and the data in the spool, nobody waits longer than under the stock processor."""

import signal
import sys
import time

import pytest

from tests.host.comparing import PRELUDE, run
from tests.support import logs
from tests.support.app import eventually
from tests.support.backend import Reply
from tests.support.processes import Children
from tests.support.spools import leave_backlog

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="it forks or sends signals")

ONE_SPAN = """
provider, tracer = traced(batch_processor(http_exporter()))
tracer.start_span("last").end()
"""
THREE_SIGNALS = f"""
import batchproc
from {logs.sdk.__name__} import LoggerProvider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=URL, OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf")
meters = MeterProvider([PeriodicExportingMetricReader(batchproc.MetricExporter())])
meters.get_meter("host").create_counter("metric").add(1)
loggers = LoggerProvider()
loggers.add_log_record_processor(batchproc.BatchLogRecordProcessor(schedule_delay_millis=3_600_000))
loggers.get_logger("host").emit(body="log")
traced(batch_processor())[1].start_span("span").end()
"""


@pytest.fixture
def start(backend, tmp_path):
    with Children(tmp_path) as children:
        yield lambda program, **env: children.python("-c", PRELUDE + program, "ours", backend.url, **env)


@on_posix
@pytest.mark.parametrize("reply", [Reply.unavailable(), Reply.unavailable(5), Reply.unauthorized()])
def test_a_child_with_stored_data_makes_one_attempt(reply):
    program = """
    import multiprocessing
    provider, tracer = traced(batch_processor(http_exporter()))
    for _ in range(4):
        child = multiprocessing.get_context("fork").Process(target=lambda: tracer.start_span("child").end())
        child.start()
        child.join()
    os._exit(0)
    """
    ours = run(program, reply=lambda _: reply)
    # A child's workers may also have begun on the batches that it inherited.
    assert ours.code == 0 and 4 <= len(ours.backend.requests) <= 10
    assert ours.err.count("undelivered") == 4 and "dropped" not in ours.err


@on_posix
def test_a_child_with_stored_data_does_not_wait_out_a_hanging_backend(backend, start):
    """The whole drain outlasts the test's own timeout."""
    backend.hold()
    program = """
import multiprocessing
provider, tracer = traced(batch_processor(http_exporter(timeout=600), drain_millis=62e3, grace_millis=6e5))
multiprocessing.get_context("fork").Process(target=lambda: tracer.start_span("child").end()).start()
"""
    code, _, errors = start(program).finish()
    assert code == 0 and "kept 1 undelivered span" in errors


@on_posix
def test_only_the_first_child_waits_for_a_hanging_backend(backend, start):
    backend.hold()
    program = """
import atexit, multiprocessing
from batchproc import BatchSpanProcessor
def job(name):
    os.environ["OTEL_SERVICE_NAME"] = name  # or it would also start to send what the one before left
    provider, tracer = traced(batch_processor(http_exporter()))
    atexit.unregister(provider.shutdown)  # newer Pythons run it in a child, which is a shutdown and no drain
    tracer.start_span(name).end()
for name in "abc":
    child = multiprocessing.get_context("fork").Process(target=job, args=[name])
    child.start()
    child.join()
"""
    code, _, errors = start(program).finish()
    assert (code, errors.count("undelivered")) == (0, 3)
    assert [request.names for request in backend.requests] == [["a"]]


@on_posix
def test_only_the_first_child_waits_in_full_for_another_exporter_that_hangs():
    program = """
    import multiprocessing, time
    class Hanging:
        def export(self, spans):
            time.sleep(2)
            os.write(1, b"waited ")
            time.sleep(600)
    provider, tracer = traced(batch_processor(Hanging(), drain_millis=4000))
    for _ in range(3):
        child = multiprocessing.get_context("fork").Process(target=lambda: tracer.start_span("child").end())
        child.start()
        child.join()
    """
    ours = run(program)
    assert (ours.code, ours.out, ours.err.count("dropped 1 span")) == (0, "waited ", 3)


def test_providers_that_shut_down_in_turn_leave_each_other_s_backlogs_alone():
    program = """
    providers = [traced(batch_processor(http_exporter())) for _ in range(20)]
    for provider, tracer in providers:
        tracer.start_span("one").end()
    """
    ours = run(program, reply=lambda _: Reply.unauthorized())
    assert (ours.code, ours.err.count("kept 1 undelivered span"), "recovered" in ours.err) == (0, 20, False)


@logs.needs_logs
def test_three_signals_wait_once():
    ours = run(THREE_SIGNALS, reply=lambda _: Reply.unavailable(), env={"OTEL_EXPORTER_OTLP_TIMEOUT": "1"})
    later = [request.names for request in ours.backend.requests if request.names != ["span"]]
    assert (ours.code, later, ours.err.count("undelivered")) == (0, [["log"], ["metric"]], 3)


@logs.needs_logs
@on_posix
def test_ctrl_c_ends_the_exit(backend, start):
    backend.hold()
    limits = {"BATCHPROC_DRAIN_MILLIS": "400000", "BATCHPROC_GRACE_MILLIS": "600000"}
    child = start(THREE_SIGNALS, OTEL_EXPORTER_OTLP_TIMEOUT="600", BATCHPROC_SPOOL="off", **limits)
    backend.wait_for_requests(1)
    time.sleep(0.1)  # the request can overtake the start of the wait for it
    child.send_signal(signal.SIGINT)
    child.wait(25)


@pytest.mark.parametrize("spool", ["on", "off", "named"])
def test_an_exit_retries_through_a_blip(spool, tmp_path):
    first = []

    def blip(request):
        first.append(request.time)
        return Reply.unavailable() if request.time < first[0] + 1.5 else None

    ours = run(ONE_SPAN, reply=blip, env={"BATCHPROC_SPOOL": str(tmp_path) if spool == "named" else spool})
    assert ours.names == ["last"]


def test_an_exit_does_not_wait_for_a_retry_after_beyond_the_timeout():
    ours = run(ONE_SPAN, reply=lambda _: Reply.unavailable(20), timeout=19)
    assert (ours.code, len(ours.backend.requests)) == (0, 1)


def test_a_flush_gives_up_when_the_exporter_s_timeout_allows_no_retry(app, backend):
    backend.reply = lambda _: Reply.unavailable()
    one = app(backend.destination(timeout_millis=700))
    one.end()
    assert not one.flush(600_000)
    assert len(backend.requests) <= 2


def test_a_flush_does_not_answer_for_inherited_data(app, backend):
    leave_backlog(app, backend, 5)
    backend.reply = lambda request: None if request.names == ["successor"] else Reply.bad_request()
    successor = app(backend.destination(), max_attempts=1)
    successor.end("successor")
    eventually(lambda: successor.stats().dead_lettered == 5)
    assert successor.flush()


def test_a_flush_overtakes_an_inherited_backlog_and_an_exit_makes_headway_on_it(app, backend):
    names = leave_backlog(app, backend, 60, max_export_batch_size=1)
    backend.reply = lambda _: time.sleep(0.1)
    successor = app(backend.destination(), workers=1, max_export_batch_size=1)
    successor.end("successor")
    assert successor.flush()
    successor.shutdown()
    assert 1 < len(backend.names) < len(names)
    assert len(backend.names) + successor.stats().handed_over == len(names) + 1


@on_posix
def test_a_signal_handler_can_flush_wherever_it_interrupts_us(start, backend):
    program = """
import signal, batchproc
provider, tracer = traced(processor := batch_processor(http_exporter(), max_memory_bytes="64KiB"))

def handler(*_):
    tracer.start_span("flushed").end()
    processor.force_flush(600_000)

def interrupt_each_line(frame, event, argument):
    if not frame.f_code.co_filename.startswith(os.path.join(batchproc.__path__[0], "pipeline")):
        return None
    place = frame.f_code, frame.f_lineno
    if place not in seen and f"{type(frame.f_locals.get('self')).__name__}.{frame.f_code.co_name}" in WHERE:
        seen.add(place)
        signal.raise_signal(signal.SIGUSR1)
    return interrupt_each_line

seen = set()
signal.signal(signal.SIGUSR1, handler)
sys.settrace(interrupt_each_line)
tracer.start_span("lost", attributes={"pad": "x" * 100_000}).end()
processor.force_flush()
sys.settrace(None)
print(len(seen))
"""
    # The second case is the instant between deciding to start the builder and starting it.
    for where in ('{"Ledger.report", "Pipeline._request"}', '{"Starter.start"}'):
        before = len(backend.names)
        code, out, errors = start(f"WHERE = {where}" + program).finish()
        assert code == 0 and len(backend.names) - before == int(out) > 0
        assert errors.count("dropped 1 span") == 1


def test_one_slow_answer_costs_later_children_nothing_without_a_spool():
    program = """
    import multiprocessing
    fork = multiprocessing.get_context("fork")
    provider, tracer = traced(batch_processor(http_exporter(), spool="off"))
    for number in range(3):
        job = fork.Process(target=lambda: tracer.start_span(f"job-{number}").end())
        job.start()
        job.join()
    """
    pauses = iter([3.0])
    ours = run(program, reply=lambda _: time.sleep(next(pauses, 0)))
    assert {"job-1", "job-2"} <= set(ours.names), ours.err
