"""What the random programs cannot show: when the fast path is taken, and how it looks to other code."""

import signal

import pytest

from batchproc.internals.layout import SDK

pytestmark = pytest.mark.native

IMPORTS = """
from unittest import mock
from opentelemetry import trace
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace.export import BatchSpanProcessor
"""
TRACED = """
end = traced(BatchSpanProcessor(stock_exporter()))
tracer = provider.get_tracer("test")
def accelerated():
    return batchproc.stats()[0].accelerated
"""
START = "batchproc.install()" + IMPORTS + TRACED


def test_each_way_to_start_a_span_is_accelerated(run, backend):
    program = """
    import asyncio
    early = trace.get_tracer("early")
    @early.start_as_current_span("decorated")
    def decorated(): pass
    @early.start_as_current_span("awaited")
    async def awaited(): await asyncio.sleep(0)
    decorated()
    batchproc.install()
    end = traced(BatchSpanProcessor(stock_exporter()))
    trace.set_tracer_provider(provider)
    early.start_span("finds its tracer").end()
    @early.start_as_current_span("decorated later")
    def later(): pass
    decorated(), asyncio.run(awaited()), later(), end("started")
    with early.start_as_current_span("current") as span, early.start_span("entered"):
        span.record_exception(ValueError()), span.set_status(trace.Status())
        assert span.name == "current" and span.kind is trace.SpanKind.INTERNAL
    print(batchproc.stats()[0].accelerated)
    """
    assert run(IMPORTS, program) == ("7", "") and len(backend.names) == 7


@pytest.mark.parametrize(
    ("calls", "variable", "count"),
    [
        ("batchproc.install(accelerate=False)", "", "0"),
        ("batchproc.install()", " OFF ", "0"),
        ("batchproc.install(accelerate=True)", "off", "1"),
        ("batchproc.install(); batchproc.install(accelerate=False); batchproc.install()", "", "0"),
        ("batchproc.install(accelerate=False); batchproc.install(accelerate=True)", "", "1"),
    ],
)
def test_it_can_be_turned_off(run, backend, calls, variable, count):
    program = 'end("a"); print(accelerated())'
    assert run(calls, IMPORTS, TRACED, program, BATCHPROC_ACCELERATE=variable) == (count, "")
    assert backend.names == ["a"]


def test_a_bad_setting_is_named(start, run):
    assert 'accelerate must be "on" or "off"' in start("batchproc.install(accelerate=2)").finish()[2]
    out, errors = run(START, 'end("a"); print(accelerated())', BATCHPROC_ACCELERATE="fast")
    assert out == "1" and 'ignoring BATCHPROC_ACCELERATE="fast"' in errors


def test_an_accelerated_span_survives_a_kill(start, run, backend):
    program = 'end("a", n=1); print(accelerated(), flush=True); os.kill(os.getpid(), signal.SIGKILL)'
    assert start(START, program).finish()[:2] == (-signal.SIGKILL, "1\n")
    child = start(START, 'end("b"); provider.force_flush(); input()')
    backend.wait_for(2)
    child.tell()
    assert sorted(backend.names) == ["a", "b"]


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"], ids=["python", "c"])
def test_ids_never_repeat_after_a_fork(run, fork):
    program = f"""
    import ctypes, warnings
    warnings.simplefilter("ignore")
    def print_id():
        print(tracer.start_span("a").get_span_context().trace_id, flush=True)
    print_id()
    for _ in range(3):
        if (child := {fork}()) == 0:
            print_id()
            os._exit(0)
        os.waitpid(child, 0)
    print_id()
    """
    # A fork that skips Python's hooks can hang if any other thread wants the GIL, so none is started.
    assert len(set(run(START, program, BATCHPROC_OPEN_SPANS="off")[0].split())) == 5


@pytest.mark.parametrize(
    "patch",
    [
        "mock.patch.object(sdk.Span, 'set_attribute', lambda *_: None)",
        "mock.patch.object(sdk.Span, 'set_attribute')",
        "mock.patch.object(sdk.Span, 'set_attribute', autospec=True)",
        "mock.patch.object(type(span), 'set_attribute', autospec=True)",
        "mock.patch.object(span, 'set_attribute')",
    ],
)
def test_a_patch_is_honoured_by_a_span_that_is_already_open(run, backend, patch):
    program = f"""
    span = tracer.start_span("a", attributes={{"kept": 1}})
    with {patch}:
        span.set_attribute("secret", 1)
    span.end(), end("b")
    print(accelerated() > 0)
    """
    assert run(START, program) == ("True", "")
    assert [item.key for item in backend.spans[0].attributes] == ["kept"]


def test_a_patch_from_before_install_is_honoured(run, backend):
    program = f"""
    original = sdk.Tracer.start_span
    sdk.Tracer.start_span = lambda self, name, **options: original(self, name.upper(), **options)
    batchproc.install()
    exec({TRACED!r})
    with tracer.start_as_current_span("a"): pass
    print(accelerated())
    """
    assert (run(IMPORTS, program), backend.names) == (("0", ""), ["A"])


def test_a_patch_of_what_is_never_bypassed_costs_nothing(run, backend):
    program = """
    sdk.Span.record_exception = lambda self, error: self.add_event("theirs")
    try:
        with tracer.start_as_current_span("a"):
            raise ValueError
    except ValueError:
        print(accelerated())
    """
    assert run(START, program) == ("1", "") and backend.spans[0].events[0].name == "theirs"


def test_a_proxy_may_stand_in_for_the_tracer(run, backend):
    program = """
    class Proxy:
        id_generator = mock.Mock(generate_trace_id=lambda: 1, generate_span_id=lambda: 2)
        def __getattr__(self, name):
            return getattr(tracer, name)
    end("a")
    sdk.Tracer.start_span(Proxy(), "b").end()
    """
    run(START, program)
    assert backend.spans[1].span_id == (2).to_bytes(8, "big")


def test_the_methods_look_like_the_stock_ones(run):
    program = """
    import inspect
    span = provider.get_tracer("test").start_span("a")
    for method in (tracer.start_span, sdk.Tracer.start_as_current_span, span.end, span.set_status):
        print(method.__name__, inspect.signature(method), inspect.isroutine(method), bool(method.__doc__))
    (double := mock.create_autospec(sdk.Tracer, instance=True)).start_span("a")
    double.start_span.assert_called_once_with("a")
    print(isinstance(span, sdk.Span), isinstance(span, sdk.ReadableSpan), isinstance(span, trace.Span))
    """
    assert run(START, program) == run(IMPORTS, TRACED, program)


def test_frozen_time_is_honoured(run, backend):
    program = """
    end("a")
    with mock.patch.object(sdk, "time_ns", lambda: 5):
        end("b")
    """
    run(START, program)
    assert (backend.spans[1].start_time_unix_nano, backend.spans[1].end_time_unix_nano) == (5, 5)


def test_a_span_that_is_left_in_another_context_is_still_ended(run, backend):
    program = """
    import contextvars
    manager = tracer.start_as_current_span("a")
    contextvars.copy_context().run(manager.__enter__)
    manager.__exit__(None, None, None)
    """
    to_stdout = "logging.basicConfig(stream=sys.stdout)"
    assert "Failed to detach context" in run(START, to_stdout, program)[0] and backend.names == ["a"]


@pytest.mark.parametrize("option", ["priority=lambda span: print(type(span).__name__)", "max_queue_size=9"])
def test_python_code_gets_a_readable_span(run, option):
    program = f"""
    class Printing:
        def export(self, spans):
            print(type(spans[0]).__name__)
    exporter = stock_exporter() if "priority" in {option!r} else Printing()
    traced(batchproc.BatchSpanProcessor(exporter, {option}))("a")
    """
    assert run("batchproc.install()", program) == ("ReadableSpan", "")


def test_a_program_that_voids_every_plan_makes_few(run):
    program = """
    from batchproc.internals.accelerator import tracers
    with mock.patch.object(tracers, "plan_of", wraps=tracers.plan_of) as plans:
        for _ in range(3000):
            tracer.id_generator = sdk.RandomIdGenerator()
            end("a")
    for _ in range(300):
        end("b")
    before = accelerated()
    end("c")
    print(plans.call_count < 600, accelerated() - before)
    """
    assert run(START, program) == ("True 1", "")


def test_another_sampler_is_named_at_info(run):
    program = """
    logging.basicConfig(level=logging.INFO)
    class Custom(sdk.sampling.Sampler):
        get_description = None
        def should_sample(self, *_):
            return sdk.sampling.SamplingResult(sdk.sampling.Decision.RECORD_AND_SAMPLE)
    tracer.sampler = Custom()
    tracer.start_span("a").end()
    print(accelerated())
    """
    out, errors = run(START, program)
    assert (
        out == "0" and "INFO:batchproc:batchproc: some spans are not accelerated, because `Custom" in errors
    )


@pytest.mark.skipif(SDK < (1, 42), reason="they became an option then")
def test_the_sdk_s_own_metrics_count_accelerated_spans(run):
    program = """
    from opentelemetry.sdk.metrics import MeterProvider, export
    meters = MeterProvider([reader := export.InMemoryMetricReader()])
    tracer = sdk.TracerProvider(meter_provider=meters).get_tracer("test")
    tracer.start_span("a").end(), (span := tracer.start_span("b"))
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    print({one.name: one.data.data_points[0].value for one in metrics if "span" in one.name})
    """
    variables = {"OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED": "true"}
    out, _ = run("batchproc.install()", IMPORTS, program, "print(type(span).__module__)", **variables)
    assert out.startswith("{'otel.sdk.span.started': 2, 'otel.sdk.span.live': 1}\nbatchproc.")


def test_threads_that_share_a_span_lose_no_change(run, backend):
    program = """
    from concurrent.futures import ThreadPoolExecutor
    sys.setswitchinterval(1e-6)
    def change(span, name):
        for number in range(10):
            span.set_attribute(f"{name}{number}", 1), span.add_event(name)
            name == "c" and number == 5 and span.attributes
    with ThreadPoolExecutor(4) as threads:
        for _ in range(100):
            with tracer.start_span("shared") as span:
                list(threads.map(change, [span] * 4, "abcd"))
    """
    run(START, program)
    assert [(len(span.attributes), len(span.events)) for span in backend.spans] == [(40, 40)] * 100


@pytest.mark.parametrize(
    "patch",
    [
        "sdk.ReadableSpan.resource = property(lambda _: sdk.Resource({}))",
        "sdk.BoundedAttributes.__getitem__ = lambda *_: 'masked'",
        "sdk.Span.add_event = trace.NonRecordingSpan.add_event",
        "sdk.Tracer.sampler = property(lambda _: sdk.sampling.ALWAYS_OFF)",
        "one = provider._active_span_processor._span_processors[0]; one.__class__ = "
        "type('Dropping', (type(one),), {'on_end': lambda *_: None})",
    ],
)
def test_a_change_that_could_withhold_data_ends_the_fast_path(run, patch):
    assert run(START, 'end("a")', patch, 'end("b"); print(accelerated())')[0] == "1"


def test_what_could_be_pickled_or_weakly_referenced_still_can(run):
    program = """
    import copy, pickle, weakref
    (early := trace.get_tracer("early")).start_span("a")
    pickle.loads(pickle.dumps(early)).start_span("b"), copy.deepcopy(early).start_span("c")
    assert pickle.loads(pickle.dumps(sdk.Tracer.start_span)) is sdk.Tracer.start_span
    manager = tracer.start_as_current_span("d")
    manager.mine = weakref.ref(manager)
    with manager as span:
        weakref.WeakMethod(span.set_attribute)()("a", 1)
    print(accelerated())
    """
    assert run(START, program) == ("1", "")


def test_a_signal_handler_s_exception_passes_through_the_probe(run):
    program = """
    from batchproc.internals.accelerator import tracer_probe
    def expire(*_):
        raise TimeoutError
    signal.signal(signal.SIGTERM, expire)
    probe, signals = tracer_probe.probe, [signal.SIGTERM]
    tracer_probe.probe = lambda *args: signal.raise_signal(signals.pop()) if signals else probe(*args)
    try:
        end("a")
    except TimeoutError:
        end("b"), print(accelerated())
    """
    assert run(START, program) == ("1", "")


def test_runaway_recursion_leaves_no_span_open(run):
    program = """
    spans, tracer = [], sdk.TracerProvider().get_tracer("test")
    def recurse():
        with tracer.start_as_current_span("deep") as span:
            spans.append(span), recurse()
    sys.setrecursionlimit(120)
    try:
        recurse()
    except RecursionError:
        print(sum(span.is_recording() for span in spans))
    """
    assert run(START, program)[0] == "0"
