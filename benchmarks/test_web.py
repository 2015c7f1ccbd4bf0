"""Real instrumented applications on real servers: what `install` is worth to the whole."""

import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import time
from pathlib import Path

import pytest

from benchmarks.sink import serve
from benchmarks.trial import Sample

BIN = Path(__file__).parents[1] / "build" / "web" / "bin"
REQUESTS = 1000
# The ASGI instrumentation adds a span for each of the two parts of a response.
SPANS_PER_REQUEST = {"Flask": 6, "FastAPI": 8}
COMMANDS = {
    "Flask": "gunicorn --log-level=warning --bind=fd://{} web_app:flask()",
    "FastAPI": "uvicorn --log-level=warning --fd={} --factory web_app:fastapi",
}


class Server(contextlib.AbstractContextManager):
    """One worker, and one client that asks again as soon as it is answered."""

    def __init__(self, framework, telemetry, sink, metrics_sink, folder):
        self._framework, self._telemetry, self._sink = framework, telemetry, sink
        self._variables = {
            "TELEMETRY": telemetry,
            "OTEL_EXPORTER_OTLP_ENDPOINT": sink.url,
            "METRICS_URL": metrics_sink.url,
            "BATCHPROC_SPOOL": str(folder / "spool"),
            "HOME": str(folder),
            "XDG_RUNTIME_DIR": str(folder),
        }
        if telemetry == "none":  # or FastAPI would set up telemetry by itself
            del self._variables["OTEL_EXPORTER_OTLP_ENDPOINT"]

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._address, fd = listener.getsockname(), listener.fileno()
            program, *arguments = COMMANDS[self._framework].format(fd).split()
            self._process = subprocess.Popen(
                [BIN / program, *arguments],
                cwd=Path(__file__).parent,
                env=os.environ | self._variables,
                pass_fds=[fd],
            )
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()

    def _get(self, path):
        with contextlib.closing(http.client.HTTPConnection(*self._address, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            assert response.status == 200
            return json.load(response)

    def round(self):
        self._get("/orders/0")
        cpu = self._get("/flush")["cpu"]
        before, millis = self._sink.count, []
        for number in range(REQUESTS):
            start = time.perf_counter()
            self._get(f"/orders/{number}")
            millis.append((time.perf_counter() - start) * 1000)
        cpu = self._get("/flush")["cpu"] - cpu
        spans = REQUESTS * SPANS_PER_REQUEST[self._framework]
        assert self._sink.count - before == (0 if self._telemetry == "none" else spans)
        figures = {
            "rate": REQUESTS / sum(millis) * 1000,
            "p99": statistics.quantiles(millis, n=100)[98],
            "request_cpu": cpu / REQUESTS * 1e6,
        }
        return Sample(spans, cpu, figures, delivered=spans)


@pytest.mark.parametrize("framework", COMMANDS)
def test_web(bench, framework, tmp_path):
    with serve("http") as sink, serve("http") as metrics_sink:
        servers = [Server(framework, one, sink, metrics_sink, tmp_path) for one in ("ours", "stock", "none")]
        ours, stock, bare = bench.interleave(servers, rounds=5)
        assert metrics_sink.count
    added = [samples.median("request_cpu") - bare.median("request_cpu") for samples in (ours, stock)]
    bench.report(f"{framework}, telemetry's cost", "µs/request", *added, times=3)
    for figure, label, unit in [("rate", "throughput", "requests/s"), ("p99", "p99 latency", "ms")]:
        bench.report(
            f"{framework}, {label}",
            unit,
            ours.median(figure),
            stock.median(figure),
            higher_is_better=figure == "rate",
            others={"no telemetry": bare.median(figure)},
        )
