import contextlib
import os
import threading

import pytest

pytest.register_assert_rewrite("tests.support")

from batchproc.host import diagnostics  # noqa: E402
from tests.support.app import App, assert_balanced  # noqa: E402
from tests.support.backend import PROTOCOLS, Backend  # noqa: E402
from tests.support.daemon import Daemon  # noqa: E402
from tests.support.platforms import LACKS  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:
        for marker in item.iter_markers():
            if LACKS.get(marker.name):
                item.add_marker(pytest.mark.skip(reason=f"this platform lacks `{marker.name}`"))
                break


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """No test sees the user's settings or spool, and neither do the processes that it starts."""
    for name in os.environ:
        if name.startswith(("OTEL_", "BATCHPROC_")) or name.upper().endswith(
            ("_PROXY", "_CA_BUNDLE", "_ROOTS_FILE_PATH")
        ):
            monkeypatch.delenv(name)
    state = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(state))
    return state


@pytest.fixture
def default_spool(isolated):
    return isolated / "batchproc" / "spool"


@pytest.fixture
def backend():
    with Backend() as server:
        yield server


@pytest.fixture(params=PROTOCOLS)
def each_backend(request):
    with Backend(request.param) as server:
        yield server


@pytest.fixture
def closing():
    """Takes anything with `shutdown` and `stats`. Its ledger must balance after the test."""
    processors = []

    def keep(processor):
        processors.append(processor)
        return processor

    yield keep
    for processor in processors:
        processor.shutdown(0)
        assert_balanced(processor.stats())


@pytest.fixture
def app(closing):
    """Makes applications, which are closed after the test."""
    return lambda *args, **options: closing(App(*args, **options))


@pytest.fixture
def env(monkeypatch):
    """Gives a function that sets variables."""

    def set_variables(prefix="OTEL_EXPORTER_OTLP_", **values):
        for name, value in values.items():
            monkeypatch.setenv(prefix + name, str(value))

    return set_variables


@pytest.fixture
def logged(caplog):
    """Gives a function that returns our warnings so far."""

    def text():
        written = threading.Event()
        marker = f"marker {id(written)}"
        caplog.handler.addFilter(lambda record: written.set() if marker in record.getMessage() else True)
        diagnostics.warn(marker)
        assert written.wait(30)
        return caplog.text

    return text


@pytest.fixture
def altered(tmp_path):
    from tests.support.altered import altered_sdk

    return lambda edits: altered_sdk(tmp_path, edits)


@pytest.fixture
def serve(tmp_path):
    """Starts daemons, which share the test's store unless given one, and kills them afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Daemon(tmp_path, *flags, **options))
