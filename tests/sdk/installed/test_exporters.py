"""After `install`, a stock OTLP exporter has a pipeline whoever calls it."""

import signal

import pytest

from batchproc.internals.layout import SDK
from tests.support.backend import Reply

START = """
batchproc.install()
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
"""
either_processor = pytest.mark.parametrize("processor", ["BatchSpanProcessor", "SimpleSpanProcessor"])


def stored_in(spool):
    # Windows lets nobody open a lock that is held, and a lock is empty.
    return b"".join(file.read_bytes() for file in spool.rglob("*") if file.is_file() and file.stat().st_size)


@either_processor
def test_a_flush_means_delivered_though_the_wrapper_passes_none_on(run, each_backend, processor):
    program = f"""
    end = traced({processor}(Withholding(stock_exporter())))
    end("secret"), end("a")
    print(provider.force_flush(), batchproc.stats()[-1].exported, paths()[-1], flush=True)
    os._exit(0)
    """
    assert run(START, program, to=each_backend) == ("True 1 native", "")
    assert each_backend.names == ["a"]


@either_processor
def test_an_outage_is_ours_to_retry_and_the_flush_tells_of_it(start, backend, default_spool, processor):
    program = f"""
    end = traced({processor}(wrapper := Withholding(stock_exporter(timeout=1))))
    for name in ("secret", "a", "b"):
        end(name)
    print(provider.force_flush(), {{result.name for result in wrapper.results}})
    input()
    print(provider.force_flush())
    """
    backend.reply = lambda _: Reply.unavailable()
    child = start(START, program)
    child.expect("False {'SUCCESS'}")
    assert b"secret" not in stored_in(default_spool)
    backend.reply = None
    child.tell()
    assert (child.finish()[:2], sorted(backend.names)) == ((0, "True\n"), ["a", "b"])


@pytest.mark.mapped
def test_what_an_export_accepted_survives_a_kill(start, run, backend):
    program = "end = traced(SimpleSpanProcessor(Withholding(stock_exporter())))\nend(os.environ['NAME'])\n"
    backend.stop()
    killed = start(START, program, "os.kill(os.getpid(), signal.SIGKILL)", NAME="first")
    assert killed.finish()[0] == -signal.SIGKILL
    backend.start()
    run(START, program, NAME="second")
    assert sorted(backend.names) == ["first", "second"]


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("signal.raise_signal(signal.SIGTERM)", marks=pytest.mark.signals),
        "provider.shutdown(); os._exit(0)",
    ],
)
@pytest.mark.parametrize("wrapper", ["Withholding", "Closing", "Hidden"])
def test_both_queues_are_drained_in_order(start, each_backend, ending, wrapper):
    program = f"""
    class Closing(Withholding):
        def shutdown(self):
            self.inner.shutdown()
    class Hidden:
        def __init__(self, inner):
            self.export, self.shutdown = lambda spans: inner.export(spans), lambda: None
    end = traced(BatchSpanProcessor({wrapper}(stock_exporter()), schedule_delay_millis=600_000))
    for number in range(1500):
        end(str(number))
    {ending}
    """
    assert start(START, program, to=each_backend).finish()[2] == ""
    assert sorted(map(int, each_backend.names)) == list(range(1500))


def test_a_subclass_that_masks_gets_the_spool_after_its_masking(run, backend, default_spool):
    program = """
    class Masking(type(stock_exporter())):
        def export(self, spans):
            return super().export(spans=[span for span in spans if span.name != "secret"])
    end = traced(BatchSpanProcessor(Masking(URL + "/v1/traces", timeout=0.5)))
    end("secret"), end("kept")
    """
    backend.stop()
    errors = run(START, program)[1]
    assert "kept 1 undelivered span" in errors and "own `export`" not in errors
    assert b"kept" in stored_in(default_spool) and b"secret" not in stored_in(default_spool)


@pytest.mark.parametrize("ours", ["", "batchproc.SpanExporter"])
def test_a_wrapper_that_switches_tenants_sends_each_its_own(start, backend, ours):
    program = f"""
    import requests
    session = requests.Session()
    class Switching(Withholding):
        def export(self, spans):
            session.headers["tenant"] = spans[0].name
            return self.inner.export(spans)
    end = traced(SimpleSpanProcessor(Switching({ours}(stock_exporter(session=session)))))
    end("one"), end("two")
    print("exported")
    input()
    print(provider.force_flush())
    """
    backend.reply = lambda request: Reply.unavailable() if request.names == ["one"] else None
    child = start(START, program)
    child.expect("exported")
    backend.reply = None
    child.tell()
    _, out, errors = child.finish()
    assert (out, backend.names) == ("True\n", ["two", "one"]) and "headers or session have changed" in errors
    assert all(request.names == [request.headers["tenant"]] for request in backend.requests)


def test_a_session_that_may_retry_by_itself_stays_on_stock_code(run, backend):
    program = """
    import requests
    class Retrying(requests.Session): pass
    traced(BatchSpanProcessor(Withholding(stock_exporter(session=Retrying()))))("a")
    print(*paths())
    """
    out, errors = run(START, program)
    assert (out, backend.names) == ("exporter", ["a"])
    assert errors.count("\n") == 1 and "a session of its own" in errors


def test_a_patch_beneath_export_is_honoured_while_it_lasts(run, backend):
    program = """
    from unittest.mock import patch
    end = traced(SimpleSpanProcessor(exporter := stock_exporter()))
    end("a")
    module = sys.modules[type(exporter).__module__]
    with patch.object(module, "encode_spans", lambda _, encode=module.encode_spans: encode([])):
        end("secret")
    end("b")
    print(batchproc.stats()[0].exported)
    """
    assert (run(START, program)[0], backend.names) == ("2", ["a", "b"])


@pytest.mark.fork
@pytest.mark.full_speed
def test_a_forked_child_exports_through_a_pipeline_of_its_own(run, backend):
    program = """
    import multiprocessing
    end = traced(BatchSpanProcessor(Withholding(stock_exporter())))
    end("parent"), provider.force_flush()
    (child := multiprocessing.get_context("fork").Process(target=end, args=["child"])).start()
    child.join()
    """
    assert (run(START, program), backend.names) == (("", ""), ["parent", "child"])


def test_with_overflow_block_an_outage_holds_the_processor_back(start, backend):
    program = """
    batchproc.install(overflow="block", spool="off", max_memory_bytes="1MiB")
    end = traced(BatchSpanProcessor(Withholding(stock_exporter())))
    import threading
    threading.Timer(2, lambda: print(batchproc.stats()[-1].backlog_bytes < 2 << 20)).start()
    for number in range(1000):
        end(str(number), pad="x" * 10_000)
    """
    backend.stop()
    child = start(START, program)
    child.expect("True")
    backend.start()
    assert (child.finish()[0], len(set(backend.names))) == (0, 1000)


WRAPPERS = """
from concurrent.futures import ThreadPoolExecutor
class FanningOut:
    def __init__(self, inner):
        self.all = [inner]
    def export(self, spans):
        return [one.export(spans) for one in self.all][0]
    def shutdown(self):
        pass
class Pooled(Withholding):
    def export(self, spans):
        return ThreadPoolExecutor().submit(self.inner.export, spans).result()
class Closure:
    def __init__(self, inner):
        self.export, self.force_flush = lambda spans: inner.export(spans), lambda *_: inner.force_flush()
        self.shutdown = lambda: None
"""


@pytest.mark.parametrize("wrapper", ["FanningOut", "Pooled", "Closure"])
@either_processor
def test_a_flush_reaches_an_exporter_however_it_is_wrapped(start, backend, processor, wrapper):
    program = f"""
    traced({processor}({wrapper}(stock_exporter(timeout=1))))("a")
    print(provider.force_flush())
    input()
    print(provider.force_flush())
    os._exit(0)
    """
    backend.reply = lambda _: Reply.unavailable()
    child = start(START, WRAPPERS, program)
    child.expect("False")
    backend.reply = None
    child.tell()
    assert (child.finish()[1], backend.names) == ("True\n", ["a"])


def test_a_wrapper_that_flushes_by_itself_hides_no_loss(run, backend):
    program = """
    class Eager(Withholding):
        def export(self, spans):
            self.inner.export(spans), self.inner.force_flush()
    traced(BatchSpanProcessor(Eager(stock_exporter())))("a")
    print(provider.force_flush(), provider.force_flush())
    """
    backend.reply = lambda _: Reply.partial(1)
    assert run(START, program)[0] == "False True"


@pytest.mark.parametrize("shuts_down", [True, False])
def test_an_exporter_for_every_batch_leaves_little_behind(run, backend, shuts_down):
    program = f"""
    class Fresh(Withholding):
        def export(self, spans):
            (inner := stock_exporter()).export(spans)
            {shuts_down} and inner.shutdown()
    end = traced(BatchSpanProcessor(Fresh(None)))
    assert all(end(str(number)) or provider.force_flush() for number in range(40))
    import gc; gc.collect()
    print(len(batchproc.stats()))
    """
    out, errors = run(START, program)
    assert len(backend.names) == 40 and int(out) <= 17 and ("build one" in errors) != shuts_down


@pytest.mark.parametrize("spool", ["on", "off"])
@pytest.mark.parametrize("wrapper", ["", "Withholding"])
def test_a_burst_of_large_spans_that_the_stock_queue_would_hold_is_not_lost(run, backend, wrapper, spool):
    program = f"""
    end = traced(BatchSpanProcessor({wrapper}(stock_exporter())))
    for number in range(1500):
        end(str(number), text="x" * 70_000)
    print(provider.force_flush())
    """
    assert (run(START, program, BATCHPROC_SPOOL=spool), len(backend.names)) == (("True", ""), 1500)


def test_a_cap_on_the_batch_holds_through_a_wrapper(run, backend):
    program = """
    end = traced(BatchSpanProcessor(Withholding(stock_exporter()), max_export_batch_size=10))
    for number in range(300):
        end(str(number))
    """
    run(START, program)
    assert len(backend.names) == 300 and max(len(request.names) for request in backend.requests) <= 10


@pytest.mark.skipif(SDK < (1, 45), reason="the exporter has had a client since SDK 1.45")
@either_processor
def test_a_mock_of_the_client_gets_the_request(run, backend, processor):
    program = f"""
    from unittest.mock import patch
    end = traced({processor}(exporter := stock_exporter()))
    with patch.object(exporter._client, "export") as mock:
        end("a"), provider.force_flush()
    print(mock.call_count)
    """
    assert (run(START, program)[0], backend.requests) == ("1", [])
