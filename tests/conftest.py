import os

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.app import App, assert_balanced  # noqa: E402
from tests.support.backend import PROTOCOLS, Backend  # noqa: E402


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """No test sees the user's settings or spool, and neither do the processes that it starts."""
    for name in os.environ:
        if name.startswith(("OTEL_", "BATCHPROC_")) or name.lower().endswith("_proxy"):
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
    fronts = []

    def keep(front):
        fronts.append(front)
        return front

    yield keep
    for front in fronts:
        front.shutdown(0)
        assert_balanced(front.stats())


@pytest.fixture
def app(closing):
    """Makes applications, which are closed after the test."""
    return lambda *args, **options: closing(App(*args, **options))
