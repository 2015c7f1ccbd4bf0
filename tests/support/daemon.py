"""`batchproc serve` as a child process on loopback, and small clients for it."""

import http.client
import json
import sys
import time
from typing import NamedTuple

from batchproc.otlp.requests import request_type
from batchproc.signals import Signal
from tests.support.service import Service

COMMAND = (sys.executable, "-m", "batchproc")
PROTOBUF = "application/x-protobuf"


def request_of(names, kind=Signal.TRACES, *, padding=0, severity=9, service=None):
    """A serialized request whose records have these `Backend.names`, and *padding* bytes more each.

    A *severity* of 17 or more makes a span an error too.
    """
    attributes = [{"key": "padding", "value": {"string_value": "x" * padding}}] if padding else []
    if kind is Signal.TRACES:
        ids = {"trace_id": b"t" * 16, "span_id": b"s" * 8}
        status = {"status": {"code": 2}} if severity >= 17 else {}
        records = [{"name": name, "attributes": attributes, **ids, **status} for name in names]
        fields = {"resource_spans": [{"scope_spans": [{"spans": records}]}]}
    elif kind is Signal.LOGS:
        common = {"severity_number": severity, "attributes": attributes}
        records = [{"body": {"string_value": name}, **common} for name in names]
        fields = {"resource_logs": [{"scope_logs": [{"log_records": records}]}]}
    else:
        gauge = {"data_points": [{"as_int": 1, "attributes": attributes}]}
        fields = {
            "resource_metrics": [
                {"scope_metrics": [{"metrics": [{"name": n, "gauge": gauge} for n in names]}]}
            ]
        }
    if service:
        ((entry,),) = fields.values()
        entry["resource"] = {"attributes": [{"key": "service.name", "value": {"string_value": service}}]}
    return request_type(kind)(**fields).SerializeToString()


def method_of(kind):
    (service,) = request_type(kind).DESCRIPTOR.file.services_by_name.values()
    return f"/{service.full_name}/Export"


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Daemon(Service):
    """*flags* follow `serve`, and may be changed between starts. *store* is by default within *folder*."""

    ready_line = "batchproc: ready"

    def __init__(self, folder, *flags, store=None, env=None, command=COMMAND):
        super().__init__(folder, ("grpc", "http", "admin"), env)
        self.store = str(store or self.folder / "store")
        self.flags = list(flags)
        self._command = command

    def arguments(self):
        places = [f"--{name}={self.address(name)}" for name in self.ports]
        return [*self._command, "serve", *places, "--store", self.store, *map(str, self.flags)]

    def call(self, server, method, path, body=None, headers=None, *, tls=None):
        """One HTTP request on a connection of its own. *tls* is an `SSLContext`."""
        kind, options = (
            (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
        )
        connection = kind(self.address(server), timeout=60, **options)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def post(self, body, kind=Signal.TRACES, headers=None, **options):
        headers = {"Content-Type": PROTOBUF} | (headers or {})
        return self.call("http", "POST", f"/v1/{kind.label}", body, headers, **options)

    def export(self, body, kind=Signal.TRACES, headers=None, *, credentials=None, compression=None):
        """One gRPC call on a channel of its own. Returns the finished call, with its `code()`."""
        import grpc

        address, options = self.address("grpc"), [("grpc.use_local_subchannel_pool", 1)]
        secure = credentials and grpc.secure_channel(address, credentials, options)
        with secure or grpc.insecure_channel(address, options) as channel:
            call = channel.unary_unary(method_of(kind)).future(
                body, timeout=60, metadata=list((headers or {}).items()), compression=compression
            )
            call.code()
            return call

    def get(self, path):
        return self.call("admin", "GET", path)

    def status(self):
        return json.loads(self.get("/status").body)

    def stats(self, kind=Signal.TRACES, destination=0):
        """One pipeline's `Stats`, as a dict."""
        return [one["stats"] for one in self.status()["pipelines"] if one["signal"] == kind.label][
            destination
        ]

    def wait_for_stats(self, condition, kind=Signal.TRACES, destination=0, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition(stats := self.stats(kind, destination)):
            assert time.monotonic() < deadline, stats
            time.sleep(0.02)
        return stats
