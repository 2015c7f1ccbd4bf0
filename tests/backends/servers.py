"""Real Prometheus, Jaeger and VictoriaLogs (`make backends`) as child processes on loopback.

Each has `stored()`, which asks its query API for the number of every record that it holds, duplicates
included. A record's number is a span's name, a log's body or a data point's value.
"""

import json
import signal
import time
from pathlib import Path

import requests

from tests.support.daemon import PROTOBUF
from tests.support.service import Service

BUILD = Path(__file__).parents[2] / "build"
METRIC = "reading"


def program(name):
    assert (BUILD / name).exists(), f"{name} is missing: run `make nginx backends` first"
    return BUILD / name


def _get(url, parameters=None):
    response = requests.get(url, parameters, timeout=60)
    assert response.ok, response.text
    return response


class Prometheus(Service):
    """It refuses a sample that is older than its series' newest, and rolls the whole request back.

    It never stores a duplicate: a repeated sample is ignored if it is the newest, and otherwise refused.
    """

    ready_line = "Server is ready to receive web requests"

    def __init__(self, folder):
        super().__init__(folder, ("http",))
        self.otlp_url = f"{self.url('http')}/api/v1/otlp/v1/metrics"

    def arguments(self):
        config = self.folder / "prometheus.yaml"
        config.write_text("{}")
        return [
            program("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={self.folder / 'data'}",
            f"--web.listen-address={self.address('http')}",
            "--web.enable-otlp-receiver",
        ]

    def write(self, request):
        """Store a serialized request directly, without batchproc or nginx."""
        response = requests.post(self.otlp_url, request, headers={"Content-Type": PROTOBUF}, timeout=60)
        assert response.ok, response.text

    def series(self, **labels):
        """The values of each series that has these labels, oldest first."""
        matchers = ",".join(f'{name}="{value}"' for name, value in labels.items())
        query = {"query": f"{METRIC}{{{matchers}}}[1h]", "time": time.time() + 1}
        found = _get(f"{self.url('http')}/api/v1/query", query).json()["data"]["result"]
        return [[int(value) for _, value in series["values"]] for series in found]

    def stored(self, **labels):
        return [value for series in self.series(**labels) for value in series]


class Jaeger(Service):
    """It stores spans in memory, which keeps duplicates where Badger would overwrite them.

    Its pipeline has no batch processor, so a span can be queried as soon as it is acknowledged.
    """

    ready_line = "Everything is ready"

    def __init__(self, folder):
        super().__init__(folder, ("grpc", "http", "query", "query_grpc"))
        self.otlp_url = f"{self.url('http')}/v1/traces"
        self._before_restart = []

    def arguments(self):
        query = {
            "http": {"endpoint": self.address("query")},
            "grpc": {"endpoint": self.address("query_grpc")},
        }
        extensions = {
            "jaeger_storage": {"backends": {"main": {"memory": {"max_traces": 100_000}}}},
            "jaeger_query": {"storage": {"traces": "main"}, **query},
        }
        settings = {
            "receivers": {
                "otlp": {"protocols": {p: {"endpoint": self.address(p)} for p in ("grpc", "http")}}
            },
            "exporters": {"jaeger_storage_exporter": {"trace_storage": "main"}},
            "extensions": extensions,
            "service": {
                "extensions": list(extensions),
                "pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}},
                "telemetry": {"metrics": {"level": "none"}},
            },
        }
        config = self.folder / "jaeger.yaml"
        config.write_text(json.dumps(settings))
        return [program("jaeger"), "--config", config]

    def stop(self, how=signal.SIGTERM, timeout=60):
        """A graceful stop first reads the spans out of memory, so that `stored` covers every start."""
        if self.process and how == signal.SIGTERM:
            self._before_restart = self.stored()
        return super().stop(how, timeout)

    def stored(self):
        api = f"{self.url('query')}/api/v3"
        numbers = list(self._before_restart)
        for service in _get(f"{api}/services").json().get("services", []):
            query = {
                "query.service_name": service,
                "query.start_time_min": "2000-01-01T00:00:00Z",
                "query.start_time_max": "2200-01-01T00:00:00Z",
                "query.num_traces": 99_999,
                "query.raw_traces": "true",  # otherwise the query service removes duplicates
            }
            for resource in _get(f"{api}/traces", query).json()["result"]["resourceSpans"]:
                numbers += [int(span["name"]) for scope in resource["scopeSpans"] for span in scope["spans"]]
        return numbers

    def trace(self, trace_id):
        resources = _get(f"{self.url('query')}/api/v3/traces/{trace_id}").json()["result"]["resourceSpans"]
        return [span for resource in resources for scope in resource["scopeSpans"] for span in scope["spans"]]


class VictoriaLogs(Service):
    ready_line = "started server at"

    def __init__(self, folder):
        super().__init__(folder, ("http",))
        self.otlp_url = f"{self.url('http')}/insert/opentelemetry/v1/logs"

    def arguments(self):
        return [
            program("victoria-logs"),
            f"-storageDataPath={self.folder / 'data'}",
            f"-httpListenAddr={self.address('http')}",
        ]

    def stored(self):
        _get(f"{self.url('http')}/internal/force_flush")  # queries do not see the ingestion buffer
        lines = _get(f"{self.url('http')}/select/logsql/query", {"query": "* | fields _msg"}).iter_lines()
        return [int(json.loads(line)["_msg"]) for line in lines]
