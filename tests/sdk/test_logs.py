import gc
import logging
import logging.handlers
import queue
import subprocess
import sys
import textwrap
import threading
import weakref
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider

from batchproc.signals import Signal
from tests.support import logs
from tests.support.app import eventually
from tests.support.backend import Reply
from tests.support.logs import LogApp, LogRecorder

pytestmark = [pytest.mark.native, logs.needs_logs]

app_log = logging.getLogger("shop")


@pytest.fixture
def make(closing):
    return lambda *args, **options: closing(LogApp(*args, **options))


@pytest.fixture
def bridge(caplog):
    """Puts a handler on the root logger, which passes every level."""
    handlers = []

    def add(handler):
        handlers.append(handler)
        logging.root.addHandler(handler)

    with caplog.at_level(logging.DEBUG):
        yield add
    for handler in handlers:
        logging.root.removeHandler(handler)


def run(program, *args):
    prelude = "import logging, sys\nfrom batchproc import *\nfrom tests.support.logs import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(program), *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=Path(__file__).parents[2])


def test_the_stock_exporter_is_bypassed_and_the_backend_gets_what_it_would_have_sent(each_backend, make):
    app = make(each_backend.exporter(Signal.LOGS))
    theirs = logs.stock.SimpleLogRecordProcessor(each_backend.exporter(Signal.LOGS))
    both = logs.sdk.LoggerProvider(shutdown_on_exit=False)
    both.add_log_record_processor(theirs)
    both.add_log_record_processor(app.processor)
    with TracerProvider().get_tracer("tests").start_as_current_span("request"):
        both.get_logger("shop", "2").emit(body={"a": [1, b"x"]}, attributes={"n": 1.5}, event_name="sale")
    assert app.flush()
    theirs.shutdown()
    first, second = each_backend.requests
    assert first.message == second.message
    assert app.stats().path == "native"


def test_with_no_exporter_the_variables_say_where_and_how_much(backend, make, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", f"{backend.url}/v1/logs")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_BLRP_MAX_EXPORT_BATCH_SIZE", "2")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    app = make()
    for number in range(5):
        app.emit(str(number))
    backend.wait_for(5)  # the odd one leaves on the timer
    assert max(len(request.records) for request in backend.requests) == 2


def test_with_no_later_processor_a_record_is_captured_at_emit(backend, make):
    app, body = make(backend.destination()), ["before"]
    app.emit(body)
    body[0] = "after"
    assert app.flush()
    assert backend.logs[0].body.array_value.values[0].string_value == "before"


def test_another_exporter_gets_the_snapshot_that_the_stock_processor_gives(make):
    ours, theirs = LogRecorder(), LogRecorder()
    app, stock = make(ours), logs.stock.BatchLogRecordProcessor(theirs)
    provider = logs.sdk.LoggerProvider(shutdown_on_exit=False)
    provider.add_log_record_processor(stock)
    provider.add_log_record_processor(app.processor)
    record = logs.api.LogRecord(body="hello", attributes={"a": 1}, severity_text="INFO")
    record.exception = ValueError("boom")
    with TracerProvider().get_tracer("tests").start_as_current_span("request"):
        provider.get_logger("shop").emit(record)
        provider.get_logger("shop").emit(body="in a span")
    provider.shutdown()
    assert ours.names == ["hello", "in a span"]
    for got, expected in zip(ours.records, theirs.records, strict=True):
        assert type(got) is logs.sdk.ReadableLogRecord
        assert (got.to_json(), got.limits) == (expected.to_json(), expected.limits)
        for name in ("context", "exception"):
            assert getattr(got.log_record, name, None) == getattr(expected.log_record, name, None)
    assert ours.calls[-1] == "shutdown"


def test_a_burst_during_an_export_is_kept_in_order(make):
    exporter = LogRecorder()
    exporter.gate.clear()
    app, bodies = make(exporter), [str(number) for number in range(2048 + 512 + 1)]
    for body in bodies:
        app.emit(body)
    exporter.gate.set()
    assert app.flush()
    assert exporter.names == bodies


def test_a_full_queue_sheds_debug_lines_to_keep_errors(make):
    exporter = LogRecorder()
    exporter.gate.clear()
    app = make(exporter, max_queue_size=4, max_export_batch_size=1)
    app.emit("first")
    assert exporter.entered.wait(30)
    for severity in ["ERROR", "INFO"] + ["DEBUG"] * 20 + ["FATAL"] + ["DEBUG"] * 20:
        app.emit(severity, severity)
    exporter.gate.set()
    assert not app.flush()
    assert [name for name in exporter.names if name != "DEBUG"] == ["first", "ERROR", "INFO", "FATAL"]
    assert app.stats().dropped == {"queue_full": 44 - len(exporter.names)}


class Unprintable:
    def __str__(self):
        raise RuntimeError


def cyclic():
    body = ["start"]
    body.append(body)
    return body


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (Path("/srv/file"), 'string_value: "/srv/file"'),
        (b"\x01", "bytes_value"),
        (2**64, f'string_value: "{2**64}"'),
        ("half \ud83e", "half "),
        (cyclic(), "start"),
        (Unprintable(), "Unprintable"),
    ],
    ids=["path", "bytes", "huge", "surrogate", "cycle", "unprintable"],
)
def test_any_body_arrives_readable_between_its_neighbours(backend, make, body, shown):
    app = make(backend.destination())
    for one in ("before", body, None, "after"):
        app.emit(one, attributes={"big": 2**64})
    assert app.flush()
    before, odd, empty, after = backend.logs
    assert (before.body.string_value, after.body.string_value) == ("before", "after")
    assert shown in str(odd.body)
    assert empty.body.WhichOneof("value") is None
    assert odd.attributes[0].value.string_value == str(2**64)


def test_a_body_that_logs_when_printed_arrives_with_its_line(backend, make):
    class Chatty:
        def __str__(self):
            app.emit("printing")
            return "chatty"

    app = make(backend.destination())
    app.emit(Chatty())
    assert app.flush()
    assert sorted(backend.names) == ["chatty", "printing"]


def test_the_next_process_sends_what_an_outage_left_in_the_spool(backend, make):
    backend.stop()
    first = make(backend.destination())
    first.emit("old")
    first.shutdown(0)
    eventually(lambda: first.stats().handed_over == 1)
    backend.start()
    make(backend.destination()).emit("new")
    backend.wait_for(2)
    assert sorted(backend.names) == ["new", "old"]


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "os._exit(0)"])
def test_even_a_first_record_that_waited_for_a_later_processor_outlives_its_process(backend, make, ending):
    run(
        f"""
        import os, signal
        app = LogApp(Destination(sys.argv[1]), 60_000)
        app.provider.add_log_record_processor(stock.SimpleLogRecordProcessor(LogRecorder()))
        app.emit("last words")
        {ending}
        """,
        backend.url,
    )
    make(backend.destination()).emit("new")
    backend.wait_for(2)
    assert sorted(backend.names) == ["last words", "new"]


def test_a_failing_destination_makes_no_more_records(backend, make, bridge, caplog):
    backend.stop()
    app = make(backend.destination(), max_attempts=1)
    bridge(app.handler())
    app_log.warning("once")
    assert not app.flush()
    eventually(lambda: "dead-lettered 1 log record" in caplog.text)
    app.shutdown()
    assert app.stats().received == 1


@pytest.mark.parametrize("queued", [False, True])
def test_transports_and_our_warnings_stay_out_at_debug_level(each_backend, make, bridge, caplog, queued):
    each_backend.reply = lambda _: Reply.partial(0, "some advice")
    app = make(each_backend.exporter(Signal.LOGS))
    lines = queue.Queue()
    handler = logging.handlers.QueueHandler(lines) if queued else app.handler()
    # The backend's threads log too.
    handler.addFilter(lambda record: record.name == "shop" or record.threadName.startswith("Dummy"))
    listener = logging.handlers.QueueListener(lines, app.handler())
    listener.start()
    bridge(handler)
    app_log.warning("once")
    lines.join()
    assert app.flush()
    eventually(lambda: "some advice" in caplog.text)
    listener.stop()
    app.shutdown()
    assert each_backend.names == ["once"]


def test_what_a_headers_function_logs_stays_out(backend, make, bridge):
    app = make(backend.destination(headers=lambda: app_log.info("fetching a token") or {}))
    bridge(app.handler())
    app.emit("once")
    assert app.flush()
    assert app.stats().received == 1


def test_what_another_exporter_logs_stays_out_but_reaches_other_handlers(make, bridge, caplog):
    exporter = LogRecorder(lambda _: logging.getLogger("vendor").info("exporting"))
    app = make(exporter)
    bridge(app.handler())
    app_log.warning("once")
    assert app.flush()
    app.shutdown()
    assert exporter.names == ["once"]
    assert "exporting" in caplog.text


def test_what_another_exporter_logs_stays_out_behind_a_queue_handler(make, bridge):
    exporter = LogRecorder(lambda _: logging.getLogger("vendor").info("exporting"))
    app, lines, others = make(exporter), queue.Queue(), logging.handlers.BufferingHandler(100)
    listener = logging.handlers.QueueListener(lines, app.handler(), others)
    listener.start()
    bridge(logging.handlers.QueueHandler(lines))
    app_log.warning("once")
    lines.join()
    assert app.flush()
    listener.stop()
    assert app.stats().received == 1
    assert [record.msg for record in others.buffer if record.name != "batchproc"] == ["once", "exporting"]


@pytest.mark.parametrize("kind", ["__del__", "finalize", "collected"])
def test_a_finalizer_that_runs_during_an_export_keeps_its_line(make, bridge, kind):
    class Connection:
        if kind == "__del__":

            def __del__(self):
                app_log.warning("unclosed")

    def drop(_):
        if held:
            held.clear()
            gc.collect()

    held = [Connection()]
    if kind == "finalize":
        weakref.finalize(held[0], app_log.warning, "unclosed")
    if kind == "collected":
        held[0].cycle = held[0]
        drop.watch = weakref.ref(held[0], lambda _: app_log.warning("unclosed"))
    exporter = LogRecorder(drop)
    app = make(exporter)
    bridge(app.handler())
    app.emit("first")
    assert app.flush()
    assert app.flush()
    assert exporter.names == ["first", "unclosed"]


def test_a_blocked_logger_and_an_exporter_that_logs_do_not_wait_for_each_other(make, bridge):
    exporter = LogRecorder(lambda _: logging.getLogger("vendor").info("exporting"))
    app = make(exporter, max_queue_size=2, overflow="block", max_age_millis=20_000)
    bridge(app.handler())
    producer = threading.Thread(target=lambda: [app_log.info("%d", number) for number in range(50)])
    producer.start()
    producer.join(30)
    assert app.flush()
    assert exporter.names == [str(number) for number in range(50)]


def test_loss_reaches_stderr_when_the_only_handler_is_the_bridge(backend):
    backend.reply = lambda _: Reply.bad_request("no thanks")
    result = run(
        """
        app = LogApp(Destination(sys.argv[1]))
        logging.root.addHandler(app.handler())
        logging.getLogger("shop").warning("once")
        app.shutdown()
        """,
        backend.url,
    )
    assert result.stderr.count("no thanks") == 1


RECONFIGURE = """
    import logging.config
    class Flushing(logging.Handler):
        def emit(self, record):
            app.emit(record.getMessage())
        def flush(self):
            results.append(app.flush(timeout))
    results = []
    logging.root.setLevel("DEBUG")
    logging.root.addHandler(Flushing())
    logging.getLogger("shop").warning("once")
    logging.shutdown() if sys.argv[1] == "shutdown" else logging.config.dictConfig({"version": 1})
    print(results[0], app.flush(), app.stats().exported)
"""


@pytest.mark.parametrize("action", ["dictConfig", "shutdown"])
def test_exporting_needs_none_of_loggings_locks(each_backend, action):
    start = """
    app, timeout = LogApp(Destination(sys.argv[2], protocol=sys.argv[3]), 60_000), 20_000"""
    result = run(start + RECONFIGURE, action, each_backend.url, each_backend.protocol)
    assert result.stdout == "True True 1\n", result.stderr


@pytest.mark.parametrize("action", ["dictConfig", "shutdown"])
def test_reconfiguring_logging_outlasts_an_exporter_that_logs(action):
    start = """
    app, timeout = LogApp(LogRecorder(lambda _: logging.getLogger("vendor").info("busy")), 60_000), 200"""
    result = run(start + RECONFIGURE, action)
    assert result.stdout == "False True 1\n", result.stderr


def test_spans_alone_load_nothing_of_logs_or_metrics():
    program = "import sys, batchproc; batchproc.BatchSpanProcessor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "batchproc.sdk.spans" in loaded
    assert not [name for name in loaded if name.endswith(("sdk.logs", "sdk._logs", "sdk.metrics"))]
