"""A signal handler's exception, such as a timeout, is not taken for a fault of ours and costs no span."""

import json

import pytest

from batchproc._native import USES_LINUX, is_interrupt
from tests.host.comparing import run

pytestmark = pytest.mark.native

# Each round has a new provider, and interrupts one more of the functions that its first spans run.
PROGRAM = """
import functools, gc, json, signal
import batchproc
from opentelemetry.sdk.trace import TracerProvider, export

class Limit(Exception):
    pass

def expire(error, *_):
    raise error

def limit(number, frame):
    del number, frame
    raise Limit

def interrupt(frame, event, _):
    code = frame.f_code
    if event == "call" and frame.f_globals.get("__name__", "").startswith("batchproc.") and code not in seen:
        if code.co_name != "<genexpr>":  # which may be running its finalizer, where Python ignores exceptions
            seen.add(code)
            names.append(f"{len(names)} {frame.f_globals['__name__']}.{code.co_name}")
            signal.raise_signal(signal.SIGTERM)

def directly():
    # Newer SDKs log what a processor raises, so this calls the processor itself.
    processor = batch_processor(http_exporter(), priority=lambda span: "high")
    span = TracerProvider().get_tracer("host").start_span("span")
    span.end()
    return processor, [lambda: processor.on_start(span), lambda: processor.on_end(span._readable_span())]

def accelerated():
    batchproc.install()
    provider, tracer = traced(export.BatchSpanProcessor(http_exporter()))
    tracer.start_span("warm").end(), provider.force_flush()
    spans = [tracer.start_span("span", attributes={"text": "x" * 9000}) for _ in range(2)]
    return provider, [span.end for span in spans]

gc.disable()  # Python ignores an exception in a finalizer
seen, names, swallowed, spans = set(), [], [], 0
while True:
    owner, steps = SETUP()
    signal.signal(signal.SIGTERM, limit if ERROR is Limit else functools.partial(expire, ERROR))
    before, raised = len(names), 0
    for step in steps:
        try:
            sys.setprofile(interrupt if len(names) == before else None)
            step()
            sys.setprofile(None)
        except ERROR:
            raised += 1
    swallowed += names[before + raised :]
    owner.shutdown()
    spans += 1 if SETUP is directly else len(steps)
    if len(names) == before:
        break
print(json.dumps([names, swallowed, spans]))
"""


@pytest.mark.parametrize("error", ["Limit", "TimeoutError"])
@pytest.mark.parametrize("setup", ["directly", "accelerated"])
def test_it_reaches_the_application_and_the_span_is_delivered(setup, error):
    ours = run(PROGRAM.replace("SETUP", setup).replace("ERROR", error), timeout=100)
    assert ours.code == 0, ours.err
    interrupted, swallowed, spans = json.loads(ours.out)
    assert len(interrupted) > 10
    assert (swallowed, ours.names.count("span"), ours.err) == ([], spans, "")


def test_warnings_are_still_logged_after_ctrl_c_at_the_start_of_their_thread():
    program = """
    import logging, queue, signal
    from logging.handlers import QueueHandler
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger().addHandler(QueueHandler(lines := queue.Queue()))
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "spawn":
            signal.raise_signal(signal.SIGINT)
    processor = batch_processor(http_exporter(), open_spans="off", priority=lambda span: span.name)
    provider, tracer = traced(processor)
    tracer.start_span("high").end()
    try:
        sys.setprofile(interrupt)
        tracer.start_span("no such priority").end()
    except KeyboardInterrupt:
        provider.shutdown()
        print(lines.get(timeout=30).getMessage())
    """
    assert "the priority function must return" in run(program).out


def test_an_error_in_code_that_inspects_its_caller_is_not_taken_for_a_handler_s():
    program = """
    def look(depth):
        frame = sys._getframe(depth)
        fail(sys._getframe())
    def fail(frame):
        raise TimeoutError
    provider, tracer = traced(processor := batch_processor(http_exporter(), priority=lambda span: look(1)))
    tracer.start_span("kept").end()
    """
    ours = run(program)
    assert (ours.code, ours.names) == (0, ["kept"])
    assert "(TimeoutError); using the default priority" in ours.err


def test_an_error_is_not_taken_for_a_handler_s_because_they_share_a_decorator():
    program = """
    import signal
    def logged(function):
        return lambda *args: function(*args)
    signal.signal(signal.SIGTERM, logged(print))
    provider, tracer = traced(batch_processor(http_exporter(), priority=logged(lambda span: {}["none"])))
    tracer.start_span("kept").end()
    """
    ours = run(program)
    assert (ours.code, ours.names) == (0, ["kept"])
    assert "(KeyError); using the default priority" in ours.err


def test_an_exception_whose_traceback_was_removed_is_no_interrupt():
    assert not is_interrupt(ValueError().with_traceback(None))


def test_a_priority_function_that_timed_out_is_not_called_again():
    program = """
    import signal
    def expire(*_):
        raise TimeoutError
    def priority(span):
        print("called")
        signal.raise_signal(signal.SIGTERM)
    provider, tracer = traced(batch_processor(http_exporter(), priority=priority))
    signal.signal(signal.SIGTERM, expire)
    try:
        tracer.start_span("kept").end()
    except TimeoutError:  # unless the SDK has logged it
        pass
    """
    ours = run(program)
    assert (ours.code, ours.out, ours.names) == (0, "called\n", ["kept"])


INTERRUPTED_ONCE = """
import signal
def expire(*_):
    raise TimeoutError
def interrupt(frame, event, called):
    if {point}:
        print("interrupted", flush=True)
        signal.raise_signal(signal.SIGALRM)
provider, tracer = traced(batch_processor(http_exporter(), spool="{spool}", open_spans="off"))
signal.signal(signal.SIGALRM, expire)
try:
    sys.setprofile(interrupt)
    tracer.start_span("kept").end()
except TimeoutError:  # unless the SDK has logged it
    pass
"""
on_linux = pytest.mark.skipif(not USES_LINUX, reason="it needs SIGALRM, mapped files and /proc")


@on_linux
def test_sigterm_drains_a_pipeline_whose_opening_was_interrupted():
    program = INTERRUPTED_ONCE.format(point="frame.f_code.co_name == 'announce'", spool="off")
    ours = run(program + "signal.raise_signal(signal.SIGTERM); signal.pause()")
    assert (ours.out, ours.names) == ("interrupted\n", ["kept"]), ours.err


@on_linux
def test_a_file_that_was_mapped_before_the_interrupt_is_not_deleted():
    point = "called is os.close and '.ring' in open('/proc/self/maps').read()"
    program = INTERRUPTED_ONCE.format(point=point, spool="on")
    ours = run(program + "print('.ring (deleted)' in open('/proc/self/maps').read())")
    assert (ours.out, ours.names) == ("interrupted\nFalse\n", ["kept"]), ours.err
