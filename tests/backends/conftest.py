import contextlib

import pytest

from batchproc.signals import Signal
from tests.backends.nginx import Nginx
from tests.backends.senders import Library, Relay, ThroughDaemon, stock_exporters
from tests.backends.servers import Jaeger, Prometheus, VictoriaLogs
from tests.support.backend import PROTOCOLS

SERVERS = {Signal.TRACES: Jaeger, Signal.LOGS: VictoriaLogs, Signal.METRICS: Prometheus}


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def signals(protocol):
    """Of the three backends, only Jaeger receives gRPC."""
    return [Signal.TRACES] if protocol == "grpc" else list(SERVERS)


@pytest.fixture
def running():
    """Starts services, and kills them after the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def nginx(tmp_path, running, signals):
    """nginx, with an empty backend behind it for each signal."""
    backends = {kind: running(SERVERS[kind](tmp_path / kind.label)) for kind in signals}
    return running(Nginx(tmp_path / "nginx", backends))


@pytest.fixture
def library(nginx, protocol, closing):
    return Library(stock_exporters(nginx, protocol), closing)


@pytest.fixture
def daemon(tmp_path, running, nginx, protocol, signals, closing):
    return ThroughDaemon(running(Relay(tmp_path / "daemon", nginx, protocol)), signals, closing)


@pytest.fixture(params=["library", "daemon"])
def sender(request, nginx):
    return request.getfixturevalue(request.param)
