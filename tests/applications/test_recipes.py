"""The examples of docs/recipes.md, under real servers, against the real Collector."""

import contextlib
import http.client
import socket
import threading
from itertools import count

import pytest

from batchproc.signals import Signal
from tests.support.app import eventually
from tests.support.celery_workers import FILESYSTEM_BROKER
from tests.support.collector import Collector
from tests.support.manual import ROOT, Shell, runs, script, untested
from tests.support.processes import TIMEOUT

pytestmark = pytest.mark.collector

PAGE = "recipes.md"
PROGRAMS = ROOT / "build" / "web" / "bin"
EXPORTS = script(PAGE, "SERVICE_NAME=", "ENDPOINT=", "PROTOCOL=")
MOST_REQUESTS = 20_000


@pytest.fixture
def protocol():
    return "http/protobuf"


@pytest.fixture
def collector(tmp_path, backend):
    with Collector(tmp_path / "collector", backend.url, backend.protocol) as running:
        yield running


@pytest.fixture
def start(tmp_path, collector, protocol):
    """Runs a command among the page's files, with its variables."""
    assert PROGRAMS.exists(), "run `make web` first"
    places = {"http://localhost:4318": collector.url(protocol), "http/protobuf": protocol}
    with Shell(tmp_path, places, PROGRAMS) as shell:
        shell.save(PAGE)
        yield lambda command, *fds, **variables: shell.begin(f"{EXPORTS}\n{command}", *fds, **variables)


class Load(contextlib.AbstractContextManager):
    """Four clients. A request that a stopping server hangs up on does not count."""

    def __init__(self, address):
        self.answered = []
        self._address = address
        self._numbers = count()
        self._over = threading.Event()
        self._clients = [threading.Thread(target=self._ask) for _ in range(4)]
        for client in self._clients:
            client.start()

    def __exit__(self, *_):
        self._over.set()
        for client in self._clients:
            client.join()

    def wait_for_more(self):
        goal = len(self.answered) + 100
        eventually(lambda: len(self.answered) >= goal, TIMEOUT)

    def _ask(self):
        while not self._over.wait(0.02) and (number := next(self._numbers)) < MOST_REQUESTS:
            connection = http.client.HTTPConnection(*self._address, timeout=TIMEOUT)
            with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                connection.request("GET", f"/orders/{number}")
                if connection.getresponse().status == 200:
                    self.answered.append(number)


def traced_orders(backend):
    """The orders whose log line has arrived, and the span that it was logged in too."""
    arrived = {signal: [] for signal in Signal}
    for request in backend.requests[:]:
        arrived[request.signal] += request.records
    spans = {span.span_id for span in arrived[Signal.TRACES]}
    lines = [line.body.string_value for line in arrived[Signal.LOGS] if line.span_id in spans]
    return {int(line.split()[1]) for line in lines if line.startswith("order ")}


def test_every_command_has_a_test():
    assert untested(PAGE) == []


@pytest.mark.parametrize(
    ("example", "protocol"),
    [
        (script(PAGE, "flask_shop:app") + " --bind=fd://{}", "http/protobuf"),
        (script(PAGE, "django_shop:app") + " --bind=fd://{}", "grpc"),
        (script(PAGE, "fastapi_shop:app") + " --fd={}", "grpc"),
        (script(PAGE, "uwsgi").replace("127.0.0.1:8000", "fd://{}"), "http/protobuf"),
    ],
    ids=["flask-gunicorn", "django-gunicorn", "fastapi-uvicorn", "flask-uwsgi"],
)
def test_every_span_and_log_arrives_though_the_server_restarts_while_the_collector_does(
    start, collector, backend, example
):
    def serve():
        # A named spool spares the test a stopping server's patience with the Collector.
        return start(example.format(fd), [fd], BATCHPROC_SPOOL="spool")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        first = serve()
        with Load(listener.getsockname()) as load:
            load.wait_for_more()
            collector.stop()
            load.wait_for_more()
            second = serve()
            first.terminate()
            assert "NOT in use" not in first.finish()[2]
            inherited = set(load.answered)
            load.wait_for_more()
            collector.start()
            load.wait_for_more()
        # The second server has the first's backlog to find, and its own last batch to send as it stops.
        eventually(lambda: inherited <= traced_orders(backend), TIMEOUT)
        second.terminate()
        second.finish()
    assert set(load.answered) - traced_orders(backend) == set()


def test_a_short_script_delivers_as_it_exits(start, backend):
    assert start("python job.py").finish() == (0, "", "")
    assert backend.names == ["import row"] * 1000


def test_a_serverless_handler_has_delivered_when_it_returns(start, backend):
    invoke = "import function, os; function.handler({}, None); os.kill(os.getpid(), 9)"
    assert start(f"python -c '{invoke}'").finish() == (-9, "", "")
    assert backend.names == ["handle"]


@runs(PAGE, "^celery")
def test_celery_delivers_from_recycled_workers(start, backend, tmp_path, example):
    (tmp_path / "queue").mkdir()
    (tmp_path / "celeryconfig.py").write_text(FILESYSTEM_BROKER)
    broker = {"CELERY_BROKER_URL": "filesystem://", "CELERY_CONFIG_MODULE": "celeryconfig"}
    send = "import tasks; [tasks.ship.delay(number) for number in range(6)]"
    assert start(f"python -c '{send}'", **broker).finish()[0] == 0
    worker = start(example, C_FORCE_ROOT="1", **broker)
    eventually(lambda: len(backend.names) == 6, TIMEOUT)
    worker.terminate()
    assert worker.finish()[0] == 0
    assert backend.names == ["ship"] * 6
