"""The spans that are open when a process dies."""

import signal
import time

import pytest
from opentelemetry.sdk.trace import SpanProcessor

from tests.support.app import Recorder, eventually
from tests.support.installed import run, start  # noqa: F401
from tests.support.interrupted import attributes_of, outcomes, recover, stored_bytes
from tests.support.spools import data_files

pytestmark = pytest.mark.native

SETUPS = {
    "processor": "Batch = batchproc.BatchSpanProcessor",
    "installed": "batchproc.install(accelerate=False); Batch = export.BatchSpanProcessor",
    "accelerated": "batchproc.install(); Batch = export.BatchSpanProcessor",
}
IMPORTS = """
import gc, threading
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, export

def tracer_of(*processors):
    traced(*processors)
    return provider.get_tracer("scope", "1.0")

def die(how=signal.SIGKILL):
    os.kill(os.getpid(), how)
    time.sleep(100)

def pause():
    print("ready")
    input()
"""
PLAIN = "tracer = tracer_of(processor := Batch(stock_exporter()))"
REQUEST = """
remote = trace.SpanContext(7, 8, True, trace.TraceFlags(1), trace.TraceState([("vendor", "secret-state")]))
caller = trace.set_span_in_context(trace.NonRecordingSpan(remote))
kind = trace.SpanKind.SERVER
with tracer.start_as_current_span("secret-root", caller, kind, {"user": "secret-user"}) as root:
    print(root.get_span_context().span_id, root.start_time)
    tracer.start_span("done").end()
    with tracer.start_as_current_span("secret-query", links=[trace.Link(remote, {"why": "secret-link"})]):
        tracer.start_span("late").end()
        ENDING
"""
DEATHS = {
    "kill": "die()",
    "segfault": "import ctypes; ctypes.string_at(0)",
    "abort": "os.abort()",
    "sigterm": "die(signal.SIGTERM)",
}


@pytest.fixture(params=SETUPS)
def program(request, start):  # noqa: F811
    return lambda *parts, **variables: start(IMPORTS, SETUPS[request.param], *parts, **variables)


@pytest.fixture
def accelerated(start):  # noqa: F811
    return lambda *parts, **variables: start(IMPORTS, SETUPS["accelerated"], *parts, **variables)


def by_name(backend):
    return {span.name: span for span in backend.spans}


@pytest.mark.parametrize("death", DEATHS)
def test_the_open_spans_arrive_whole_and_end_after_their_children(
    program, app, backend, default_spool, death
):
    child = program(PLAIN, REQUEST.replace("ENDING", DEATHS[death]))
    status, output, _ = child.finish()
    died, everything = time.time_ns(), ["!secret-query", "!secret-root", "done", "late"]
    assert status < 0 and outcomes(backend) == (everything if death == "sigterm" else [])
    assert recover(app, backend) == everything and data_files(default_spool) == []
    spans = by_name(backend)
    root, query = spans["secret-root"], spans["secret-query"]
    span_id, start_time = map(int, output.split())
    assert (root.trace_id, root.span_id) == ((7).to_bytes(16, "big"), span_id.to_bytes(8, "big"))
    assert (root.parent_span_id, query.parent_span_id) == ((8).to_bytes(8, "big"), root.span_id)
    assert (root.kind, root.trace_state, root.start_time_unix_nano) == (2, "vendor=secret-state", start_time)
    assert attributes_of(root) == {"user": "secret-user", "batchproc.interrupted": True}
    assert attributes_of(query.links[0]) == {"why": "secret-link"}
    assert root.status.code == 2
    assert ("SIGTERM" if death == "sigterm" else f"process {child.pid} died") in root.status.message
    assert spans["late"].end_time_unix_nano <= query.end_time_unix_nano <= root.end_time_unix_nano <= died
    (request,) = [one for one in backend.requests if "secret-root" in one.names]
    (resource,) = request.message.resource_spans
    scope = next(one.scope for one in resource.scope_spans if root in one.spans)
    assert (attributes_of(resource.resource), scope.name, scope.version) == (
        {"service.name": "test"},
        "scope",
        "1.0",
    )


def test_a_span_that_stays_open_gains_its_later_attributes_and_a_later_end(
    program, app, backend, default_spool
):
    child = program(
        PLAIN,
        """
        span = tracer.start_span("early")
        span.update_name("slow"), span.set_attribute("step", "second-step")
        print(time.time_ns())
        input()
        """,
    )
    changed = int(child.stdout.readline())
    eventually(lambda: b"second-step" in stored_bytes(default_spool))
    child.kill(), child.finish()
    assert recover(app, backend) == ["!slow"]
    span = by_name(backend)["slow"]
    assert attributes_of(span)["step"] == "second-step" and span.end_time_unix_nano > changed


@pytest.mark.parametrize("death", ["kill", "sigterm"])
def test_only_the_ancestors_of_a_child_that_ends_in_the_future_end_there(program, app, backend, death):
    future = time.time_ns() + 10**15
    body = f"""
    unrelated = tracer.start_span("unrelated")
    with tracer.start_as_current_span("root"), tracer.start_as_current_span("parent"):
        tracer.start_span("child").end({future})
        {DEATHS[death]}
    """
    program(PLAIN, body).finish()
    recover(app, backend)
    ends = {name: span.end_time_unix_nano for name, span in by_name(backend).items()}
    assert ends["root"] == ends["parent"] == future and ends["unrelated"] < time.time_ns()


def test_sigterm_ends_the_spans_of_every_thread_once_even_with_no_spool(program, backend):
    body = """
    console = export.ConsoleSpanExporter(formatter=lambda span: span.name)
    tracer = tracer_of(Batch(stock_exporter()), Batch(console))
    def work():
        with tracer.start_as_current_span("worker") as span:
            span.set_status(trace.StatusCode.OK), span.add_event("begun"), started.set(), time.sleep(100)
    started = threading.Event()
    threading.Thread(target=work).start(), started.wait()
    die(signal.SIGTERM)
    """
    assert program(body, BATCHPROC_SPOOL="off").finish() == (-signal.SIGTERM, "worker", "")
    assert outcomes(backend) == ["!worker"]
    assert (backend.spans[0].status.code, backend.spans[0].events[0].name) == (2, "begun")


NOTHING_TO_REPORT = {
    "normal exit": "pass",
    "exception": "1 / 0",
    "shutdown": "provider.shutdown(); die()",
    "collected": "del span; die()",
    "collected in a cycle": "span.me = span; del span; gc.collect(); die()",
    "own handler": "signal.signal(15, lambda *_: sys.exit()); die(signal.SIGTERM)",
}


@pytest.mark.parametrize("ending", NOTHING_TO_REPORT)
def test_nothing_is_reported(program, app, backend, default_spool, ending):
    program(PLAIN, 'span = tracer.start_span("open")', NOTHING_TO_REPORT[ending]).finish()
    assert recover(app, backend) == [] and data_files(default_spool) == []


def test_a_normal_exit_reports_nothing_even_with_no_drain_and_no_shutdown(accelerated, app, backend):
    body = """
    import atexit, ctypes
    atexit.unregister(provider._atexit_handler)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tracer.start_span("open")))
    """
    assert accelerated(PLAIN, body, BATCHPROC_DRAIN_MILLIS="0").finish() == (0, "", "")
    assert recover(app, backend) == []


def test_a_process_that_survives_sigterm_ends_its_spans_itself(program, app, backend):
    body = """
    with tracer.start_as_current_span("open"):
        ours = signal.signal(15, lambda *args: ours(*args))
        signal.raise_signal(15)
    """
    assert program(PLAIN, body).finish() == (0, "", "")
    assert recover(app, backend) == ["open"]


@pytest.mark.parametrize("death", ["kill", "sigterm"])
def test_the_option_turns_it_off(program, app, backend, default_spool, death):
    program(PLAIN, REQUEST.replace("ENDING", DEATHS[death]), BATCHPROC_OPEN_SPANS=" Off ").finish()
    assert b"secret-root" not in stored_bytes(default_spool)
    assert recover(app, backend) == ["done", "late"]


@pytest.mark.parametrize("death", ["kill", "sigterm"])
def test_a_forked_child_reports_its_own_spans_and_never_its_parent_s(program, app, backend, death):
    body = f"""
    dropped = tracer.start_span("dropped by the child")
    with tracer.start_as_current_span("parent"):
        if not (pid := os.fork()):
            del dropped
            span = tracer.start_span("child")
            {DEATHS[death]}
        os.waitpid(pid, 0)
    die()
    """
    program(PLAIN, body, PYTHONWARNINGS="ignore").finish()
    assert recover(app, backend) == ["!child", "!dropped by the child", "parent"]


# Each of these removes "secret-" from a span's name.
SCRUB = """
def scrub(span):
    span._name = span.name.removeprefix("secret-")
    return span
class Scrubber(SpanProcessor):
    def on_end(self, span): scrub(span)
class Wrapper(SpanProcessor):
    def __init__(self, inner): self.inner = inner
    def on_end(self, span): self.inner.on_end(scrub(span))
class Forwarding(Wrapper):
    def on_start(self, span, parent_context=None): self.inner.on_start(span, parent_context)
class Subclass(Batch):
    def on_end(self, span): super().on_end(scrub(span))
class Silent(Subclass):
    def on_start(self, span, parent_context=None): pass
class Exporter(Withholding):
    def export(self, spans): return super().export([scrub(span) for span in spans])
def patched(exporter):
    original = exporter.export
    exporter.export = lambda spans: original([scrub(span) for span in spans])
    return exporter
def patched_end():
    from opentelemetry.sdk.trace import Span
    original = Span.end
    Span.end = lambda span, *args: original(scrub(span), *args)
    return Batch(stock_exporter())
"""
SCRUBBERS = {  # and whether a crash leaves ids
    "earlier processor": ("Scrubber(), Batch(stock_exporter())", True),
    "later processor": ("Batch(stock_exporter()), Scrubber()", True),
    "wrapper": ("Wrapper(Batch(stock_exporter()))", False),
    "wrapper that forwards on_start": ("Forwarding(Batch(stock_exporter()))", True),
    "subclass": ("Subclass(stock_exporter())", True),
    "subclass with its own on_start": ("Silent(stock_exporter())", False),
    "wrapping exporter": ("Batch(Exporter(stock_exporter()))", False),
    "patched exporter": ("Batch(patched(stock_exporter()))", False),
    "patched span": ("patched_end()", True),
}
SECRET_REQUEST = """
with tracer.start_as_current_span("secret-root", trace.set_span_in_context(trace.NonRecordingSpan(
    trace.SpanContext(7, 8, True, trace.TraceFlags(1), trace.TraceState([("vendor", "secret-state")]))
)), attributes={"user": "secret-user"}):
    ENDING
"""


@pytest.mark.parametrize("setup", ["processor", "accelerated"])
@pytest.mark.parametrize("scrubber", SCRUBBERS)
def test_nothing_bypasses_a_scrubber(start, app, backend, default_spool, setup, scrubber):  # noqa: F811
    chain, leaves_ids = SCRUBBERS[scrubber]
    parts = IMPORTS, SETUPS[setup], SCRUB, f"tracer = tracer_of({chain})"
    start(*parts, SECRET_REQUEST.replace("ENDING", "die()")).finish()
    assert b"secret" not in stored_bytes(default_spool) and b"scope" not in stored_bytes(default_spool)
    assert recover(app, backend) == ["!interrupted span"] * leaves_ids
    if leaves_ids:
        span = by_name(backend)["interrupted span"]
        assert (span.trace_id[-1], span.parent_span_id[-1], len(span.attributes)) == (7, 8, 1)
        assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano
    start(*parts, SECRET_REQUEST.replace("ENDING", "die(signal.SIGTERM)")).finish()
    assert outcomes(backend) == ["!interrupted span"] * leaves_ids + ["!root"]


@pytest.mark.parametrize(
    "change",
    ["provider.add_span_processor(Scrubber())", "patched(processor.span_exporter)"],
    ids=["added", "patched"],
)
def test_a_scrubber_that_comes_later_is_honoured_from_then_on(
    accelerated, app, backend, default_spool, change
):
    body = f"""
    first = tracer.start_span("first")
    pause()
    {change}
    first.set_attribute("user", "secret-user")
    second = tracer.start_span("secret-second")
    pause()
    """
    child = accelerated(SCRUB, PLAIN, body)
    child.expect("ready")
    (path,) = data_files(default_spool, "open")
    child.tell(), child.expect("ready")
    stamps = set()
    eventually(lambda: stamps.add(path.read_bytes()[:400]) or len(stamps) > 2)  # two heartbeats have passed
    child.kill(), child.finish()
    assert b"secret" not in stored_bytes(default_spool)
    assert set(recover(app, backend)) == {"!interrupted span"}


def test_a_span_that_ends_under_a_patch_is_not_reported_as_well(accelerated, app, backend):
    body = """
    span = tracer.start_span("secret-span")
    patched(processor.span_exporter)
    span.end(), provider.force_flush(), die()
    """
    accelerated(SCRUB, PLAIN, body).finish()
    assert recover(app, backend) == ["span"]


def test_a_span_that_a_filter_withholds_leaves_the_table(app):
    class Filter(SpanProcessor):
        def on_start(self, span, parent_context=None):
            inner.processor.on_start(span=span, parent_context=parent_context)

    inner = app(Recorder())
    span = app(Recorder(), before=[Filter()], open_spans=False).tracer.start_span("withheld")
    assert [entry() for entry in inner.processor._handle.pipeline.inlet.ring.open_spans()] == [span]
    span.end()
    eventually(lambda: not inner.processor._handle.pipeline.inlet.ring.open_spans())


def test_past_the_bounds_spans_are_counted_and_end_as_usual(app, backend, default_spool, logged):
    one = app(backend.destination(), max_spool_bytes=8 << 20)
    huge = one.tracer.start_span("huge", attributes={"pad": "x" * (1 << 20)})
    assert one.stats().untracked == 1
    spans = [huge, *(one.tracer.start_span("span") for _ in range(17_000))]
    assert 1000 < len(spans) - one.stats().untracked < 2048
    assert sum(path.stat().st_size for path in data_files(default_spool, "open")) <= 1 << 20
    eventually(lambda: "too many or too large" in logged())
    for span in spans:
        span.end()
    assert one.flush() and len(backend.names) == len(spans)
    untracked = one.stats().untracked
    one.burst(10)
    assert one.stats().untracked == untracked
    one.shutdown()
    assert data_files(default_spool) == []


def test_without_a_spool_only_their_number_is_bounded(app):
    one = app(Recorder())
    spans = [one.tracer.start_span("span") for _ in range(16_400)]
    assert one.stats().untracked == len(spans) - 16_384


def test_spans_that_are_never_ended_do_not_use_up_the_bounds(app, backend, default_spool):
    one = app(backend.destination())
    for _ in range(20_000):
        one.tracer.start_span("forgotten")
    assert one.stats().untracked == 0
    assert len(data_files(default_spool, "open")) in (1, 2)  # a heartbeat may race the first span to make one


def test_unsampled_spans_and_odd_arguments_are_passed_over(app, backend):
    one = app(backend.destination())
    for odd in (None, 7, object()):
        one.processor.on_start(odd)
    with pytest.raises(TypeError):
        one.processor.on_start(parent_context=None)
    assert one.processor._handle.pipeline.inlet.ring.open_spans() == [] and one.stats().received == 0


FILTERS = """
class Subclass(Batch):
    def on_end(self, span): pass
class Wrapper(SpanProcessor):
    def __init__(self, inner): self.inner = inner
    def on_start(self, span, parent_context=None): self.inner.on_start(span, parent_context)
"""


@pytest.mark.parametrize("chain", ["Subclass(stock_exporter())", "Wrapper(Batch(stock_exporter()))"])
@pytest.mark.parametrize("ending", ["span.end(); die()", "die(signal.SIGTERM)"])
def test_what_a_filter_has_withheld_does_not_come_back(accelerated, app, backend, chain, ending):
    accelerated(FILTERS, f"span = tracer_of({chain}).start_span('health')", ending).finish()
    assert recover(app, backend) == []


def test_the_main_thread_does_not_run_on_while_slow_processors_get_the_spans(program, backend):
    body = """
    class Slow(SpanProcessor):
        def on_end(self, span): time.sleep(0.3)
    with tracer_of(Slow(), Batch(stock_exporter())).start_as_current_span("open"):
        signal.raise_signal(signal.SIGTERM)
        print("ran on")
    """
    assert program(body).finish() == (-signal.SIGTERM, "", "") and outcomes(backend) == ["!open"]


def test_sigterm_marks_a_span_that_is_locked_full_and_failed_already(program, backend):
    body = """
    span = tracer.start_span("open", attributes={"only": 1})
    span.set_status(trace.StatusCode.ERROR, "db refused")
    with span._lock:
        die(signal.SIGTERM)
    """
    program(PLAIN, body, OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT="1").finish()
    assert outcomes(backend) == ["!open"] and backend.spans[0].status.message.startswith("db refused; ")


ENDED_ELSEWHERE = {
    "in an earlier on_start": """
        class Ending(SpanProcessor):
            def on_start(self, span, parent_context=None): span.end()
        span = tracer_of(Ending(), Batch(stock_exporter())).start_span("span")
    """,
    "on stock code": """
        span = tracer_of(processor := Batch(stock_exporter())).start_span("span")
        processor._batch_processor._queue if hasattr(export, "BatchProcessor") else processor.queue
        span.end()
    """,
}


@pytest.mark.parametrize("where", ENDED_ELSEWHERE)
def test_a_span_that_has_ended_is_not_reported_as_well(accelerated, app, backend, where):
    accelerated(ENDED_ELSEWHERE[where], "provider.force_flush(), die()").finish()
    assert recover(app, backend) == ["span"]


def test_a_child_s_normal_exit_reports_nothing_even_with_no_drain(accelerated, app, backend):
    body = """
    import multiprocessing
    spans = []
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: spans.append(tracer.start_span("open")))
    child.start(), child.join()
    """
    assert accelerated(PLAIN, body, BATCHPROC_DRAIN_MILLIS="0").finish() == (0, "", "")
    assert recover(app, backend) == []


def test_a_value_that_was_overwritten_does_not_stay_on_the_disk(app, backend, default_spool):
    with app(backend.destination()).tracer.start_span("span", attributes={"url": "secret"}) as span:
        assert b"secret" in stored_bytes(default_spool)
        span.set_attribute("url", "redacted")
    assert b"secret" not in stored_bytes(default_spool)


def test_a_span_whose_own_end_is_replaced_loses_its_text(app, backend, default_spool):
    span = app(backend.destination()).tracer.start_span("secret")
    span.end = lambda: None
    eventually(lambda: b"secret" not in stored_bytes(default_spool))
