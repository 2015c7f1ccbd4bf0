"""Rules in an application: they hold on every path, or nothing is exported."""

from unittest import mock

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SpanExportResult

import batchproc
from batchproc.otlp.requests import request_type
from batchproc.signals import Signal
from tests.otlp.rules.test_model import Maker
from tests.support import spools
from tests.support.app import Recorder
from tests.support.installed import run, start  # noqa: F401
from tests.support.interrupted import attributes_of, recover, stored_bytes
from tests.support.logs import LogApp, needs_logs
from tests.support.rules import CARD, apply, needs_re2, records_of, write_example

pytestmark = pytest.mark.native

RULES = [
    {"name": "health", "action": "drop", "where": {"name": "health*"}},
    {"action": "remove", "keys": ["*password*"]},
]


def sent_bytes(backend):
    return b"".join(request.body for request in backend.requests)


@needs_re2
@pytest.mark.parametrize("after", [(), [SpanProcessor()]], ids=["alone", "followed"])
@pytest.mark.mapped
def test_the_manual_s_rules_hold_before_the_disk(app, backend, default_spool, tmp_path, env, after):
    env("BATCHPROC_", RULES=write_example(tmp_path, 100))
    one = app(backend.destination(), after=after)
    one.end("probe", **{"url.path": "/healthz", "card": CARD})
    one.end(f"pay {CARD}", **{"db.Password": "hunter2", "note": "é" * 3000})
    assert b"pay ***" in (stored := stored_bytes(default_spool))
    assert not any(secret in stored for secret in (CARD.encode(), b"hunter2", b"probe"))
    assert one.flush() and backend.names == ["pay ***"]
    assert attributes_of(backend.spans[0]) == {"note": "é" * 2048}
    resource = backend.requests[0].message.resource_spans[0].resource
    assert attributes_of(resource) == {"service.name": "test", "deployment.environment.name": "staging"}
    assert (one.stats().received, one.stats().dropped, one.stats().filtered) == (1, {}, {"health checks": 1})


@needs_re2
@pytest.mark.parametrize("seed", range(12))
def test_a_processor_gives_what_the_daemon_would_make_of_its_request(app, backend, seed):
    maker = Maker(seed)
    rules = [maker.rule(Signal.TRACES) for _ in range(4)]
    ruled = app(backend.destination(headers={"x-ruled": "1"}), rules=rules)
    plain = app(backend.destination(), after=[ruled.processor], service=maker.text())
    for _ in range(60):
        attributes = {key: maker.scalar() for key in ("a", "url.path", "Password", "n")}
        plain.provider.get_tracer(maker.pick(["a", "ab", "é"])).start_span(
            maker.text(), attributes=attributes
        ).end()
    assert plain.flush() and ruled.flush()
    given, ours = request_type(Signal.TRACES)(), request_type(Signal.TRACES)()
    for request in backend.requests:
        (ours if "x-ruled" in request.headers else given).MergeFrom(request.message)

    def described(message):
        scopes = [(one.resource, scope) for one in message.resource_spans for scope in one.scope_spans]
        return {
            span.span_id: (resource, scope.scope, span) for resource, scope in scopes for span in scope.spans
        }

    expected, dropped = apply(rules, Signal.TRACES, given)
    assert len(records_of(given)) == 60
    assert described(ours) == described(expected) and ruled.stats().filtered == dropped


@needs_logs
def test_logs_are_dropped_by_severity(closing, backend):
    one = closing(LogApp(backend.destination(), rules=[{"action": "drop", "where": {"severity": "Debug"}}]))
    one.emit("chatter", "DEBUG"), one.emit("news", "INFO")
    assert one.flush() and backend.names == ["news"] and one.stats().filtered == {"rule 1": 1}


def test_series_that_a_rule_makes_identical_are_merged(closing, backend):
    exporter = closing(batchproc.MetricExporter(backend.destination(), rules=RULES))
    provider = MeterProvider([PeriodicExportingMetricReader(exporter, 3_600_000)], shutdown_on_exit=False)
    meter = provider.get_meter("tests")
    for number in range(1, 5):
        meter.create_counter("logins").add(number, {"password": number, "even": number % 2 == 0})
    meter.create_counter("health").add(1)
    provider.force_flush()
    (metric,) = backend.metrics
    assert {attributes_of(point)["even"]: point.as_int for point in metric.sum.data_points} == {
        False: 4,
        True: 6,
    }
    assert (exporter.stats().exported, exporter.stats().filtered) == (2, {"health": 1, "merged series": 2})
    provider.shutdown()


@pytest.mark.mapped
def test_an_open_span_is_stored_after_the_rules_and_redacted_in_case_it_comes_to_match(
    app, backend, default_spool
):
    rules = [*RULES, {"action": "remove", "keys": ["user"], "where": {"attributes.private": True}}]
    program = """
attributes = {"password": "secret", "user": "secret", "kept": 1}
spans = [app.tracer.start_span(name, attributes=attributes) for name in ("health-secret", "open")]
os._exit(0)
"""
    spools.run(backend, program, rules=rules)
    assert b"secret" not in stored_bytes(default_spool)
    assert recover(app, backend) == ["!open"]
    assert "kept" in attributes_of(next(span for span in backend.spans if span.name == "open"))


def test_a_bad_list_or_an_exporter_that_takes_objects_raises(app):
    with pytest.raises(ValueError, match=r"^rule 1: action must be"):
        app(rules=[{}])
    for make in (app, batchproc.SpanExporter):
        with pytest.raises(ValueError, match="this Recorder must be given the SDK's objects"):
            make(Recorder(), rules=RULES)
    one = app(recorder := Recorder(), rules=[{"action": "drop", "signals": ["logs"]}])
    one.end("span")
    assert one.flush() and recorder.names == ["span"]


@pytest.mark.parametrize("text", [None, "[[rules]]\naction = 'shred'"], ids=["missing", "bad"])
def test_with_a_bad_file_the_program_runs_and_nothing_is_exported(
    app, backend, tmp_path, env, logged, caplog, text
):
    env("BATCHPROC_", RULES=(path := tmp_path / "rules.toml"))
    text and path.write_text(text)
    one, exporter = app(backend.destination()), batchproc.SpanExporter(recorder := Recorder())
    one.end()
    assert not one.flush() and backend.requests == [] and one.stats().dropped == {"export_failed": 1}
    assert exporter.export([mock.Mock()]) is SpanExportResult.FAILURE and recorder.batches == []
    assert str(path) in logged()
    assert [record.levelname for record in caplog.records if "no spans are exported" in record.message] == [
        "ERROR"
    ]


def test_an_exporter_that_is_patched_later_gets_nothing(app, backend):
    one = app(exporter := backend.exporter(), rules=RULES)
    with mock.patch.object(exporter, "export") as export:
        one.end(password="secret")
        assert not one.flush()
    assert not export.called and backend.requests == []


INSTALLED = f"""
batchproc.install(rules={RULES})
from opentelemetry.sdk.trace import export
class Subclass(type(stock_exporter())):
    def export(self, spans):
        print(spans[0].attributes)
end = traced(PROCESSOR)
end("health"), end("login", password="secret")
"""


@pytest.mark.parametrize(
    ("processor", "works"),
    [
        ("export.BatchSpanProcessor(stock_exporter())", True),
        ("export.SimpleSpanProcessor(stock_exporter())", True),
        ("export.BatchSpanProcessor(Withholding(stock_exporter()))", True),
        ("export.BatchSpanProcessor(export.ConsoleSpanExporter())", False),
        ("export.BatchSpanProcessor(Subclass(URL))", False),
        ("export.BatchSpanProcessor(Withholding([stock_exporter(), export.ConsoleSpanExporter()]))", False),
        ("export.SimpleSpanProcessor(stock_exporter(session=__import__('requests').Session()))", None),
    ],
)
def test_under_install_they_hold_or_an_error_says_why_not(run, backend, processor, works):  # noqa: F811
    output, errors = run(INSTALLED.replace("PROCESSOR", processor))
    assert "secret" not in output and b"secret" not in sent_bytes(backend)
    refused = "no spans are exported" in errors
    assert backend.names == ["login"] * (not refused) and works in (None, not refused)


@pytest.mark.parametrize("exporter", ["stock_exporter()", "export.ConsoleSpanExporter()"])
def test_those_of_install_reach_our_own_classes_whenever_they_were_built(run, backend, exporter):  # noqa: F811
    program = f"""
    from opentelemetry.sdk.trace import export
    end = traced(batchproc.BatchSpanProcessor({exporter}))
    end("before"), provider.force_flush()
    batchproc.install(rules={RULES})
    provider.add_span_processor(export.BatchSpanProcessor(batchproc.SpanExporter(stock_exporter())))
    end("login", password="secret")
    """
    output, _ = run(program)
    assert "secret" not in output and b"secret" not in sent_bytes(backend)
    assert backend.names.count("login") == (2 if exporter == "stock_exporter()" else 1)


def test_a_processor_that_goes_back_to_stock_code_stays_refused(run):  # noqa: F811
    program = INSTALLED.replace(
        "PROCESSOR", "processor := export.BatchSpanProcessor(export.ConsoleSpanExporter())"
    )
    touch = "processor._batch_processor._queue if hasattr(export, 'BatchProcessor') else processor.queue"
    quiet = "logging.getLogger('opentelemetry').setLevel(100)"
    assert run(quiet, program, touch, "end('login', password='secret')")[0] == ""


@pytest.mark.mapped
def test_a_service_name_that_a_rule_hides_is_not_in_the_spool_s_headers(app, backend, default_spool):
    rules = [{"action": "remove", "keys": "service.name"}]
    app(backend.destination(), service="secret", rules=rules).end()
    assert b"span" in stored_bytes(default_spool) and b"secret" not in stored_bytes(default_spool)


MASKING = """
batchproc.install(rules=[{"action": "mask", "pattern": "secret"}])
from opentelemetry.sdk.trace import export
end = traced(export.BatchSpanProcessor(stock_exporter()))
"""


@needs_re2
def test_daemon_threads_in_a_pattern_do_not_abort_the_exit(start):  # noqa: F811
    program = """
    import threading
    logging.disable()
    def work():
        while True:
            end("span", text="x" * 100_000), busy.set()
    busy = threading.Event()
    for _ in range(4):
        threading.Thread(target=work, daemon=True).start()
    busy.wait()
    """
    assert [child.finish()[0] for child in [start(MASKING, program) for _ in range(3)]] == [0] * 3


@needs_re2
def test_a_signal_handler_s_exception_in_a_pattern_reaches_the_application(run, backend):  # noqa: F811
    program = """
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "find" and frame.f_code.co_filename.endswith("patterns.py"):
            sys.setprofile(None)
            raise TimeoutError
    end("first")
    span = provider.get_tracer("test").start_span("a secret")
    try:
        sys.setprofile(interrupt)
        span.end()
        for _ in range(100):
            time.sleep(0.01)
    except TimeoutError:
        print("raised")
    """
    assert run(MASKING, program)[0] == "raised" and backend.names == ["first", "a ***"]
