"""The daemon with real peers: three SDKs and the Collector as clients, and the Collector as backend."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from batchproc.otlp.destination import Destination, resolve
from batchproc.otlp.sender import Outcome
from batchproc.signals import Signal
from tests.support.backend import PROTOCOLS
from tests.support.collector import Collector
from tests.support.daemon import Daemon, request_of

pytestmark = pytest.mark.collector

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build"
COUNT = 600
CLIENTS = {
    "python": [sys.executable, HERE / "client.py"],
    "node": ["node", HERE / "node" / "client.js"],
    "go": [BUILD / "go-client"],
}


@pytest.mark.parametrize("compression", ["", "gzip"], ids=["plain", "gzip"])
@pytest.mark.parametrize(
    ("sdk", "transport"), [*((sdk, one) for sdk in CLIENTS for one in ("grpc", "http")), ("node", "proto")]
)
def test_an_sdk_delivers_all_three_signals(tmp_path, backend, sdk, transport, compression):
    flags = ("--to", backend.url, "--token", "sesame", "--forward-header", "x-tenant")
    with Daemon(tmp_path, *flags) as daemon:
        env = {
            "NODE_PATH": str(BUILD / "node" / "node_modules"),
            "OTEL_EXPORTER_OTLP_ENDPOINT": daemon.url("grpc" if transport == "grpc" else "http"),
            "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20sesame,x-tenant=shop",
            **({"OTEL_EXPORTER_OTLP_COMPRESSION": compression} if compression else {}),
        }
        subprocess.run([*CLIENTS[sdk], transport, str(COUNT)], env=os.environ | env, check=True, timeout=100)
        assert daemon.status()["requests"]["refused"] == 0
        assert daemon.stop() == 0
    spans = {
        (
            span.name,
            len(span.trace_id),
            *(x.value.int_value or x.value.string_value or 0 for x in span.attributes),
        )
        for span in backend.spans
    }
    assert spans == {(f"span {n}", 16, n, "größe 📦") for n in range(COUNT)}
    assert sorted(log.body.string_value for log in backend.logs) == sorted(f"log {n}" for n in range(COUNT))
    (point,) = backend.metrics[-1].histogram.data_points
    assert (point.count, point.sum) == (COUNT, sum(range(COUNT)))
    assert {request.headers["x-tenant"] for request in backend.requests} == {"shop"}


def send_to(collector, body, kind):
    sender = resolve(Destination(collector.url("http"), protocol="http"), kind).open()
    assert sender.send(body, ()).outcome is Outcome.DELIVERED
    sender.close()


@pytest.mark.parametrize(
    ("protocol", "exporter"), [("grpc", {}), ("http/protobuf", {}), ("http/protobuf", {"encoding": "json"})]
)
def test_the_collector_as_client_retries_a_full_store_and_loses_nothing(
    tmp_path, backend, protocol, exporter
):
    exporter = exporter | {"retry_on_failure": {"initial_interval": "100ms"}}
    backend.hold()
    with (
        Daemon(tmp_path, "--to", backend.url, "--max-memory-bytes", "256KiB", store="memory") as daemon,
        Collector(tmp_path, daemon.url(protocol), protocol, queue="memory", exporter=exporter) as collector,
    ):
        sent = [(kind, f"{kind.label} {n}") for kind in Signal for n in range(4)]
        for kind, name in sent:
            send_to(collector, request_of([name], kind, padding=100_000), kind)
        daemon.wait_for_log("is full")
        backend.release()
        backend.wait_for(len(sent))
    assert sorted(backend.names) == sorted(name for _, name in sent)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_collector_as_backend_gets_everything_through_its_restart(tmp_path, backend, protocol):
    with (
        Collector(tmp_path, backend.url, backend.protocol) as collector,
        Daemon(tmp_path, "--to", collector.url(protocol), "--protocol", protocol) as daemon,
    ):
        collector.stop(signal.SIGKILL)
        large = [f"large {n}" for n in range(100)]
        assert daemon.post(request_of(large, padding=100_000)).status == 200
        for kind in Signal:
            assert daemon.post(request_of([kind.label], kind), kind).status == 200
        daemon.wait_for_stats(lambda stats: stats["retried"])
        collector.start()
        backend.wait_for(103)
        assert daemon.stop() == 0
    assert sorted(backend.names) == sorted([*large, "traces", "logs", "metrics"])
