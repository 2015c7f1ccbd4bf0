"""The real OpenTelemetry Collector (`make collector`) as a child process on loopback."""

import json
from pathlib import Path

from tests.support.service import Service

BINARY = Path(__file__).parents[2] / "build" / "otelcol"


class Collector(Service):
    """Relays all signals from its gRPC and HTTP receivers to the URL *to*.

    *queue* is None (answer only once *to* has), "memory" or "disk" (file storage, synced). *batch* holds the
    settings of a batch processor, and *exporter* overrides the exporter's. `config` may be changed before
    `start`.
    """

    ready_line = "Everything is ready"

    def __init__(self, folder, to, protocol="grpc", *, queue=None, batch=None, exporter=None):
        super().__init__(folder, ("grpc", "http"))
        sending = {"endpoint": to, "sending_queue": {"enabled": queue is not None}}
        if to.startswith("http://"):
            sending["tls"] = {"insecure": True}
        extensions = {}
        if queue == "disk":
            storage = {"directory": str(self.folder / "storage"), "create_directory": True, "fsync": True}
            extensions["file_storage"] = storage
            sending["sending_queue"]["storage"] = "file_storage"
        name = f"otlp_{protocol[:4]}"
        processors = {} if batch is None else {"batch": batch}
        pipeline = {"receivers": ["otlp"], "processors": list(processors), "exporters": [name]}
        self.config = {
            "receivers": {"otlp": {"protocols": {p: {"endpoint": self.address(p)} for p in self.ports}}},
            "processors": processors,
            "exporters": {name: sending | (exporter or {})},
            "extensions": extensions,
            "service": {
                "extensions": list(extensions),
                "pipelines": dict.fromkeys(("traces", "logs", "metrics"), pipeline),
                "telemetry": {"metrics": {"level": "none"}},
            },
        }

    def arguments(self):
        assert BINARY.exists(), "run `make collector` first"
        config = self.folder / "collector.yaml"
        config.write_text(json.dumps(self.config))
        return [BINARY, "--config", config]
