"""After `install`, the stock batch processors run on our pipeline."""

import os
import signal

import pytest

from batchproc.internals.layout import SDK
from batchproc.signals import Signal
from tests.support import logs

IMPORT = "from opentelemetry.sdk.trace.export import BatchSpanProcessor\n"
INSTALL = "batchproc.install()\n"
START = INSTALL + IMPORT
has_core = pytest.mark.skipif(SDK < (1, 34), reason="`_batch_processor` came with SDK 1.34")


@pytest.mark.parametrize("order", [START, IMPORT + INSTALL, INSTALL + IMPORT + INSTALL])
def test_a_stock_processor_takes_the_native_path_whichever_came_first(
    run, each_backend, order, default_spool
):
    program = """
    import threading
    end = traced(processor := BatchSpanProcessor(exporter := stock_exporter()))
    end("a")
    assert provider.force_flush() and type(processor) is BatchSpanProcessor
    assert processor.span_exporter is exporter and not any("Otel" in x.name for x in threading.enumerate())
    (stats,) = batchproc.stats()
    print(stats.signal, stats.destination.startswith(URL), stats.path, stats.exported, stats.spool)
    """
    assert run(order, program, to=each_backend) == (f"traces True native 1 {default_spool}", "")
    assert each_backend.names == ["a"]


def test_importing_changes_nothing_and_installing_imports_no_sdk(run):
    program = f"""
    {IMPORT}
    before = dict(vars(BatchSpanProcessor)), sys.meta_path[:]
    batchproc.install, batchproc.stats(), batchproc.SpanExporter
    assert before == (dict(vars(BatchSpanProcessor)), sys.meta_path)
    batchproc.install()
    print([name for name in ("grpc", "opentelemetry.sdk.metrics") if name in sys.modules])
    """
    assert run(program) == ("[]", "")


def test_an_earlier_processor_is_left_alone_and_named(run, backend):
    program = f"""
    {IMPORT}
    class Early(BatchSpanProcessor): pass
    end = traced(Early(Withholding(stock_exporter())))
    batchproc.install()
    end("a")
    print(provider.force_flush(), batchproc.stats())
    time.sleep(0.3)
    """
    out, errors = run(program)
    assert (out, backend.names) == ("True []", ["a"])
    assert errors.count("\n") == 1 and "NOT in use for __main__.Early(Withholding)" in errors


@pytest.mark.mapped
def test_a_subclass_filters_and_a_later_processor_scrubs_before_the_disk(start, backend, default_spool):
    program = """
    from opentelemetry.sdk.trace import SpanProcessor
    class Filtering(BatchSpanProcessor):
        def on_end(self, span):
            if "secret" not in span.name:
                super().on_end(span)
    class Scrubber(SpanProcessor):
        def on_end(self, span):
            span._attributes = {}
    end = traced(Filtering(stock_exporter()), Scrubber())
    end("secret"), end("kept", password="secret")
    print(*paths(), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    assert start(START, program).finish()[:2] == (-signal.SIGKILL, "native-after-chain\n")
    stored = b"".join(file.read_bytes() for file in default_spool.rglob("*.ring"))
    assert b"kept" in stored and b"secret" not in stored


@pytest.mark.parametrize(
    "patch",
    [
        "theirs = BatchSpanProcessor.on_end\n"
        "BatchSpanProcessor.on_end = lambda self, span: span.name == 'secret' or theirs(self, span)",
        "import wrapt\n"
        "wrapt.wrap_function_wrapper(BatchSpanProcessor, 'on_end', lambda theirs, _, args, kwargs: "
        "args[0].name == 'secret' or theirs(*args))",
        "theirs = processor.on_end\nprocessor.on_end = lambda span: span.name == 'secret' or theirs(span)",
    ],
    ids=["class", "wrapt", "instance"],
)
def test_a_later_patch_of_on_end_is_honoured(run, backend, patch):
    before = "end = traced(processor := BatchSpanProcessor(stock_exporter()))\nend('a')"
    assert run(START, before, patch, "end('secret'), end('b')") == ("", "")
    assert backend.names == ["a", "b"]


def test_an_earlier_patch_keeps_the_processor_on_stock_code(run, backend):
    program = f"""
    {IMPORT}
    theirs = BatchSpanProcessor.on_end
    BatchSpanProcessor.on_end = lambda self, span: span.name == "secret" or theirs(self, span)
    batchproc.install()
    end = traced(BatchSpanProcessor(stock_exporter()))
    end("secret"), end("a")
    """
    assert "stays on stock code, because its `on_end` is patched" in run(program)[1]
    assert backend.names == ["a"]


def test_code_that_uses_the_private_queue_gets_the_real_one(run, backend):
    program = """
    end = traced(processor := BatchSpanProcessor(stock_exporter()))
    end("before")
    old = "queue" in vars(type(processor))
    queue = lambda: processor.queue if old else processor._batch_processor._queue
    assert len(queue()) == 0
    end("after")
    print(len(queue()), provider.force_flush(), len(queue()))
    """
    out, errors = run(START, program)
    assert (out, sorted(backend.names)) == ("1 True 0", ["after", "before"])
    assert errors.count("\n") == 1 and "other code uses its private" in errors


@has_core
def test_a_replaced_exporter_is_honoured(run, backend):
    program = """
    end = traced(processor := BatchSpanProcessor(stock_exporter()))
    processor._batch_processor._exporter = Withholding(processor._batch_processor._exporter)
    end("secret"), end("a")
    """
    assert "sets its private `_exporter`" in run(START, program)[1]
    assert backend.names == ["a"]


@has_core
def test_its_settings_can_be_read_and_its_delay_changed(start, backend):
    program = """
    end = traced(processor := BatchSpanProcessor(stock_exporter(), schedule_delay_millis=600_000))
    core = processor._batch_processor
    print(core._schedule_delay, core._max_queue_size, core._shutdown, hasattr(core, "unheard_of"), *paths())
    core._schedule_delay = 0.01
    end("a")
    input()
    """
    child = start(START, program)
    child.expect("600.0 2048 False False native")
    backend.wait_for(1)
    child.tell()
    assert child.finish() == (0, "", "")


def test_bad_arguments_raise_as_they_did(run):
    program = """
    for arguments in ({"max_queue_size": -1}, {"spool": "off"}):
        try:
            BatchSpanProcessor(stock_exporter(), **arguments)
        except Exception as error:
            print(repr(error))
    """
    assert run(START, program) == run(IMPORT, program)


def test_options_apply_to_later_pipelines_and_a_bad_one_raises_at_once(run):
    program = f"""
    try:
        batchproc.install(spool_off=True)
    except TypeError as error:
        print(str(error)[:26])
    batchproc.install(spool="off")
    {IMPORT}
    traced(BatchSpanProcessor(Withholding(stock_exporter())))
    print([one.spool for one in batchproc.stats()])
    """
    assert run(program) == ("unknown option 'spool_off'\n[None, None]", "")


def test_each_pipeline_logs_one_line_as_it_starts(run, backend, default_spool):
    program = """
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    end = traced(BatchSpanProcessor(stock_exporter(headers={"key": "hush"})))
    end("a"), end("b")
    """
    line = f"INFO batchproc: sending spans to {backend.url}/v1/traces; path: native; spool: {default_spool}\n"
    assert run(START, program)[1] == line


@logs.needs_logs
@pytest.mark.signals
def test_logs_and_metrics_are_drained_on_sigterm(start, backend):
    program = f"""
    from {logs.sdk.__name__} import LoggerProvider
    from {logs.stock.__name__} import BatchLogRecordProcessor
    from {type(backend.exporter(Signal.LOGS)).__module__} import OTLPLogExporter
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.sdk.metrics import MeterProvider, export
    (lines := LoggerProvider()).add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    meters = MeterProvider([export.PeriodicExportingMetricReader(OTLPMetricExporter())])
    lines.get_logger("test").emit(body="line")
    meters.get_meter("test").create_counter("count").add(1)
    print(*paths(), flush=True)
    signal.raise_signal(signal.SIGTERM)
    """
    child = start(INSTALL, program, OTEL_EXPORTER_OTLP_ENDPOINT=backend.url)
    assert child.finish() == (-signal.SIGTERM, "native native\n", "")
    assert {"count", "line"} <= set(backend.names)


def test_the_first_of_two_processors_to_shut_down_leaves_their_exporter_to_the_other(run, backend):
    program = """
    first, second = BatchSpanProcessor(exporter := stock_exporter()), BatchSpanProcessor(exporter)
    first.shutdown()
    traced(second)("a")
    provider.shutdown()
    print(exporter._shutdown)
    """
    assert (run(START, program), backend.names) == (("True", ""), ["a"])


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.signals
def test_a_processor_that_feeds_another_is_drained_first(start, backend, warm):
    program = f"""
    last = BatchSpanProcessor(stock_exporter())
    class Forwarding:
        def export(self, spans):
            time.sleep(0.01)
            last.on_end(*spans)
        def shutdown(self):
            pass
    end = traced(first := BatchSpanProcessor(Forwarding(), max_export_batch_size=1))
    if {warm}:
        end("0"), first.force_flush()
    for number in range({warm}, 50):
        end(str(number))
    signal.raise_signal(signal.SIGTERM)
    """
    assert start(START, program).finish() == (-signal.SIGTERM, "", "")
    assert sorted(map(int, backend.names)) == list(range(50))


@has_core
def test_a_later_patch_of_the_class_that_holds_the_queue_is_honoured(run, backend):
    program = """
    from opentelemetry.sdk._shared_internal import BatchProcessor
    end = traced(BatchSpanProcessor(stock_exporter()))
    end("a")
    emit = BatchProcessor.emit
    BatchProcessor.emit = lambda self, span: span.name == "secret" or emit(self, span)
    end("secret"), end("b")
    """
    assert "its `emit` is patched" in run(START, program)[1]
    assert sorted(backend.names) == ["a", "b"]


@has_core
def test_a_private_field_that_is_read_after_shutdown_starts_nothing(run):
    program = """
    (processor := BatchSpanProcessor(stock_exporter())).shutdown()
    print(processor._batch_processor._worker_thread.is_alive())
    """
    assert run(START, program) == ("False", "")


@has_core
def test_a_flush_on_stock_code_covers_what_its_exporter_has_queued(run, backend):
    program = """
    end = traced(processor := BatchSpanProcessor(stock_exporter(timeout=1)))
    processor._batch_processor._queue
    end("a")
    print(provider.force_flush())
    """
    backend.stop()
    assert run(START, program)[0] == "False"


def test_a_stock_processor_can_be_mocked_and_copied(run):
    program = """
    import copy, inspect
    from unittest.mock import create_autospec
    (mock := create_autospec(BatchSpanProcessor, instance=True)).on_end("span")
    mock.on_end.assert_called_once_with("span")
    print(inspect.signature(BatchSpanProcessor.on_end), inspect.signature(BatchSpanProcessor))
    print(type(copy.copy(original := BatchSpanProcessor(stock_exporter())).span_exporter))
    original.shutdown()
    """
    assert run(START, program) == run(IMPORT, program)


def test_a_warning_at_import_still_points_at_the_importer(run, altered):
    warns = [("sdk/trace/sampling.py", r"\Z", "import warnings; warnings.warn('old', stacklevel=2)")]
    _, errors = run("batchproc.install(); import opentelemetry.sdk.trace", **altered(warns))
    assert os.path.join("trace", "__init__.py") in errors.partition("UserWarning: old")[0]
