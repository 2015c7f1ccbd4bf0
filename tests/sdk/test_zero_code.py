import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.logs import needs_logs

PROGRAM = """
import logging, os
from opentelemetry import metrics, trace
trace.get_tracer("shop").start_span("span").end()
logging.getLogger("shop").addHandler(logging.NullHandler())
logging.getLogger("shop").warning("line")
metrics.get_meter("shop").create_counter("count").add(1)
chain = getattr(trace.get_tracer_provider(), "_active_span_processor", None)
ours = lambda one: type(getattr(one.on_end, "__self__", None)).__module__
print(*map(ours, getattr(chain, "_span_processors", ())), os.environ.get("MARK"))
"""
PATHS = """
import batchproc
print(*[one.path for one in batchproc.stats()])
"""
OURS, STOCK = "batchproc.sdk.spans", "opentelemetry.sdk.trace.export"
RUN = [sys.executable, "-m", "batchproc", "run"]
INSTRUMENT = [str(Path(sys.executable).with_name("opentelemetry-instrument"))]
APP = [sys.executable, "-c", PROGRAM]

VENDOR = """
import os
from opentelemetry.instrumentation.distro import BaseDistro
from opentelemetry.sdk._configuration import _OTelSDKConfigurator

class Distro(BaseDistro):
    mark = "vendor"
    def _configure(self, **kwargs):
        os.environ.update(MARK=self.mark, OTEL_TRACES_EXPORTER="otlp")

class Second(Distro):
    mark = "second"

class Configurator(_OTelSDKConfigurator):
    def _configure(self, **kwargs):
        super()._configure(**kwargs)
        if "OWN_PROCESSOR" in os.environ:
            from opentelemetry import trace
            from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
            exporter = type("Quiet", (SpanExporter,), {"export": lambda *_: None, "shutdown": lambda _: None})
            trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(exporter()))
"""


# With any processor, the SDK's bridge from `logging` flushes on a new thread, which 3.12 refuses at exit.
BRIDGE_AT_EXIT = (
    r"(?s)Exception ignored in atexit callback: <function shutdown.*?h\.flush\(\).*?interpreter shutdown\n"
)


@pytest.fixture
def start(backend, tmp_path):
    def run(*command, **variables):
        settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": backend.protocol,
        }
        if version("opentelemetry-sdk") < "1.40":  # the SDK had the bridge from `logging`, switched off
            settings["OTEL_PYTHON_LOGGING_AUTO_INSTRUMENTATION_ENABLED"] = "true"
        env = os.environ | settings | variables
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        done.stderr = re.sub(BRIDGE_AT_EXIT, "", done.stderr)
        return done

    return run


@pytest.fixture
def vendor(tmp_path):
    """Another distro and configurator, installed in the folder where commands run."""
    (tmp_path / "vendor.py").write_text(VENDOR)
    (about := tmp_path / "vendor-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (about / "entry_points.txt").write_text(
        "[opentelemetry_distro]\nvendor = vendor:Distro\nsecond = vendor:Second\n"
        "[opentelemetry_configurator]\nvendor = vendor:Configurator\n"
    )


@needs_logs
def test_run_delivers_all_three_signals_through_our_pipeline(start, backend):
    program = PROGRAM + PATHS
    # That queue size alone stops the stock processor from starting.
    result = start(*RUN, "--service_name", "shop", "--", *APP[:2], program, OTEL_BSP_MAX_QUEUE_SIZE="256")
    assert (result.stdout, result.stderr) == (f"{OURS} None\nnative native native\n", "")
    names = [name for name in backend.names if not name.startswith("otel.sdk.")]  # SDK 1.41 adds those
    assert sorted(names) == ["count", "line", "span"]
    for request in backend.requests:
        assert 'string_value: "shop"' in str(request.message)


def test_run_becomes_the_command(backend, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url)
    script = 'echo $$ "$@"; exit 7'
    with subprocess.Popen([*RUN, "sh", "-c", script, "sh", "--", "-h"], stdout=subprocess.PIPE) as child:
        assert child.stdout.read().decode() == f"{child.pid} -- -h\n"
    assert child.returncode == 7


def test_the_command_does_not_inherit_pythons_ignored_signals(start):
    assert start(*RUN, "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "usage"),
        (["--"], 2, "usage"),
        (["--", "no-such-program"], 127, "'no-such-program' is not found"),
    ],
)
def test_a_missing_command_is_named(start, arguments, status, message):
    result = start(*RUN, *arguments)
    assert result.returncode == status
    assert message in result.stderr


def test_one_variable_does_it_under_opentelemetry_instrument(start, vendor, backend):
    result = start(*INSTRUMENT, *APP, OTEL_PYTHON_DISTRO="batchproc")
    assert result.stdout.split()[0] == OURS
    assert result.stdout.split()[1] in ("vendor", "second")
    assert backend.names == ["span"]


def test_two_variables_do_it_for_a_plain_python_command(start, backend):
    folder = Path(find_spec("opentelemetry.instrumentation.auto_instrumentation").origin).parent
    assert start(*APP, OTEL_PYTHON_DISTRO="batchproc", PYTHONPATH=str(folder)).stdout == f"{OURS} None\n"
    assert "span" in backend.names


def test_run_keeps_the_distro_that_the_user_chose(start, vendor):
    for name in ("vendor", "second"):
        assert start(*RUN, *APP, OTEL_PYTHON_DISTRO=name).stdout == f"{OURS} {name}\n"


def test_installing_configures_nothing_and_loads_no_pipeline(start, backend):
    result = start(
        *INSTRUMENT, *APP[:2], PROGRAM + "import sys; assert 'batchproc._native' not in sys.modules"
    )
    assert (result.stdout, result.stderr) == ("None\n", "")
    assert backend.requests == []


def test_installing_displaces_no_distro_that_comes_later_on_the_path(start, vendor, tmp_path):
    (folder := tmp_path / "later").mkdir()
    for name in ("vendor.py", "vendor-1.dist-info"):
        (tmp_path / name).rename(folder / name)
    prelude = (
        f"import sys; sys.path.append({str(folder)!r})\n"
        "from opentelemetry.instrumentation.auto_instrumentation import sitecustomize\n"
    )
    result = start(*APP[:2], prelude + PROGRAM, PYTHONPATH="")
    assert (result.stdout.split()[0], result.stderr) == (STOCK, "")
    assert result.stdout.split()[1] in ("vendor", "second")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--distro", "vendor", "--", *APP], {}, "give that name in BATCHPROC_DISTRO"),
        (APP, {"BATCHPROC_DISTRO": "absent"}, "no exporter is configured"),
        ([sys.executable, "-uI", "-c", ""], {}, "with -uI, Python skips"),
    ],
)
def test_where_it_cannot_be_used_it_says_so(start, vendor, arguments, variables, message):
    result = start(*RUN, *arguments, **variables)
    assert result.returncode == 0
    assert "batchproc: NOT in use" in result.stderr
    assert message in result.stderr


def test_a_processor_that_a_distro_builds_itself_is_ours_too(start, vendor):
    result = start(*RUN, *APP, OWN_PROCESSOR="1")
    assert (result.stdout.split()[:2], result.stderr) == ([OURS, OURS], "")


CONFIGURATION = """
file_format: "1.0"
tracer_provider:
  processors: [{batch: {exporter: {otlp_http: {endpoint: URL/v1/traces}}}}]
logger_provider:
  processors: [{batch: {exporter: {otlp_http: {endpoint: URL/v1/logs}}}}]
meter_provider:
  readers: [{periodic: {exporter: {otlp_http: {endpoint: URL/v1/metrics}}}}]
"""


def test_a_configuration_file_builds_our_pipelines(start, backend, tmp_path):
    pytest.importorskip("opentelemetry.configuration")
    (file := tmp_path / "otel.yaml").write_text(CONFIGURATION.replace("URL", backend.url))
    result = start(*RUN, *APP[:2], PROGRAM + PATHS, OTEL_CONFIG_FILE=str(file))
    assert (result.stdout, result.stderr) == (f"{OURS} None\nnative native native\n", "")
    assert {"count", "span"} <= set(backend.names)
