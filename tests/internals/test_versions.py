"""What must hold on every Python and SDK. `make matrix` runs it on each, in processes that start clean."""

import sys
import sysconfig

import pytest

from tests.support import logs
from tests.support.backend import Backend
from tests.support.processes import Children

pytestmark = pytest.mark.native

SPANS = """
    import batchproc, sys
    from opentelemetry.sdk.trace import TracerProvider
    KIND, Ours = "trace", batchproc.BatchSpanProcessor
    provider = TracerProvider()
    add, tracer = provider.add_span_processor, provider.get_tracer("test")
    def emit(name):
        tracer.start_span(name, attributes={"answer": 42}).end()
"""
LOGS = f"""
    import batchproc, sys
    from {logs.sdk.__name__} import LoggerProvider
    KIND = "{logs.api.__name__.removeprefix("opentelemetry.")[:-1]}"
    Ours = batchproc.BatchLogRecordProcessor
    provider = LoggerProvider()
    add, logger = provider.add_log_record_processor, provider.get_logger("test")
    def emit(name):
        logger.emit(body=name, attributes={{"answer": 42}})
"""
STOCK_EXPORTER = """
    import importlib, os
    transport = os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"][:4]
    module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{KIND}_exporter")
    exporter = getattr(module, "OTLPSpanExporter" if KIND == "trace" else "OTLPLogExporter")()
"""
NO_EXPORTER = "exporter = None"
ONE_RECORD = """
    add(processor := Ours(exporter))
    emit("only")
    print(processor.force_flush(), processor.stats().path)
"""

each_signal = pytest.mark.parametrize(
    "signal", [pytest.param(SPANS, id="spans"), pytest.param(LOGS, id="logs", marks=logs.needs_logs)]
)


@pytest.fixture
def run(tmp_path):
    """Runs a script with warnings as errors, and returns what it printed."""
    # Protobuf 5 warns of its own C types on Python 3.12 and later.
    with Children(
        tmp_path, PYTHONWARNINGS="error,ignore:Type google,ignore:_SixMetaPathImporter"
    ) as children:

        def script(backend, *parts):
            where = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url,
                "OTEL_EXPORTER_OTLP_PROTOCOL": backend.protocol,
                "BATCHPROC_SPOOL": str(tmp_path / "spool"),  # an old gRPC exporter gets no unnamed one
            }
            status, output, errors = children.script(*parts, **where).finish()
            assert (status, errors) == (0, "")
            return output.strip()

        yield script


def assert_one_record(backend):
    assert backend.names == ["only"]
    (record,) = backend.requests[0].records
    assert [(one.key, one.value.int_value) for one in record.attributes] == [("answer", 42)]


@each_signal
@pytest.mark.parametrize("exporter", [STOCK_EXPORTER, NO_EXPORTER], ids=["stock", "variables"])
def test_it_takes_the_native_path_with_no_warning(run, each_backend, signal, exporter):
    private = "assert batchproc.internals.layout.recognised(Ours._signal)"
    assert run(each_backend, signal, exporter, ONE_RECORD, private) == "True native"
    assert_one_record(each_backend)


@pytest.mark.skipif(logs.SUPPORTED, reason="this SDK is new enough")
def test_logs_on_an_old_sdk_name_the_version_that_they_need():
    with pytest.raises(ImportError, match=r"needs opentelemetry-sdk 1\.39 or later, not 1\.3"):
        from batchproc import BatchLogRecordProcessor  # noqa: F401


# The private field is still there, but no longer holds what is to be exported.
MOVED_NAME = """
    from opentelemetry.sdk import trace
    def moved(self, name, *args, original=trace.ReadableSpan.__init__, **kwargs):
        original(self, "stale", *args, **kwargs)
        self._title = "only"
    trace.ReadableSpan.__init__ = moved
    exec("def name(self): return self._title", vars(trace))
    trace.ReadableSpan.name = property(trace.name)
"""


@pytest.mark.parametrize("exporter", [STOCK_EXPORTER, NO_EXPORTER], ids=["stock", "variables"])
def test_an_sdk_with_another_layout_is_read_by_the_stock_encoder(run, backend, exporter):
    quiet = "import logging; logging.getLogger('batchproc').disabled = True"
    assert run(backend, quiet, MOVED_NAME, SPANS, exporter, ONE_RECORD) == "True stock-encoder"
    assert_one_record(backend)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
@each_signal
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_parallel_threads_lose_nothing_and_the_gil_stays_off(run, signal, compression):
    threads = f"""
        from concurrent.futures import ThreadPoolExecutor
        add(processor := Ours(batchproc.Destination(URL, compression="{compression}")))
        batchproc.MetricExporter().shutdown()
        def work(thread):
            for number in range(500):
                emit(f"{{thread}}-{{number}}")
            return processor.force_flush()
        with ThreadPoolExecutor(8) as pool:
            print(all(pool.map(work, range(8))), sys._is_gil_enabled(), processor.stats().path)
    """
    with Backend() as backend:
        assert run(backend, f"URL = {backend.url!r}", signal, threads) == "True False native"
    assert sorted(backend.names) == sorted(f"{thread}-{n}" for thread in range(8) for n in range(500))
    assert not sys._is_gil_enabled()


@pytest.mark.parametrize("when", ["before", "after"])
def test_threads_start_under_tracemalloc(run, backend, when):
    trace = "import tracemalloc; tracemalloc.start()"
    parts = (trace, SPANS) if when == "before" else (SPANS, trace)
    assert run(backend, *parts, NO_EXPORTER, ONE_RECORD) == "True native"
    assert_one_record(backend)
