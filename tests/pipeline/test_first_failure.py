"""A wrong setting is reported, with its likely fix, at the first attempt."""

import pytest

from batchproc import Destination
from tests.support.app import eventually
from tests.support.collector import Collector
from tests.support.daemon import Daemon
from tests.support.service import reserve_port


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    with Daemon(folder, "--token=right", "--signals=traces") as daemon, reserve_port() as closed:
        yield {name: daemon.address(name) for name in daemon.ports} | {
            "closed": "{}:{}".format(*closed.getsockname())
        }


@pytest.mark.parametrize(
    ("endpoint", "protocol", "key", "fix"),
    [
        ("http://{http}", "http", "wrong", "check the header that carries it"),
        ("http://{grpc}", "grpc", "wrong", "check the header that carries it"),
        ("http://{http}/otlp", "http", "right", "under /v1/traces"),
        ("http://{closed}", "http", "right", "check the port"),
        ("http://{closed}", "grpc", "right", "check the port"),
        ("http://{grpc}", "http", "right", "Set the protocol to grpc"),
        ("http://{http}", "grpc", "right", "Set the protocol to http/protobuf"),
        ("https://{http}", "http", "right", "start the endpoint with http://"),
    ],
)
def test_one_attempt_is_enough(app, ports, caplog, endpoint, protocol, key, fix):
    headers = {"authorization": f"Bearer {key}"}
    destination = Destination(endpoint.format(**ports), protocol=protocol, headers=headers)
    app(destination, schedule_delay_millis=1, max_attempts=1).end("span")
    eventually(lambda: any("is failing" in line and fix in line for line in caplog.messages))


@pytest.mark.collector
@pytest.mark.parametrize(("port", "protocol"), [("grpc", "http/protobuf"), ("http/protobuf", "grpc")])
def test_the_collector_s_other_port(app, backend, tmp_path, caplog, port, protocol):
    with Collector(tmp_path, backend.url) as collector:
        app(Destination(collector.url(port), protocol=protocol), schedule_delay_millis=1).end("span")
        eventually(lambda: f"et the protocol to {port}" in caplog.text)
