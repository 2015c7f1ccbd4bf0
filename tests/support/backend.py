"""A real OTLP backend on loopback, in this process, that records what it gets and answers as told."""

import importlib.util
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from batchproc.otlp.destination import Destination
from batchproc.otlp.requests import request_type
from batchproc.signals import Signal
from tests.support.platforms import WINDOWS
from tests.support.servers import GrpcServer, HttpServer, Tls
from tests.support.service import reserve_port

__all__ = ["PROTOCOLS", "Backend", "Reply", "Request", "Tls", "refusing"]

PROTOCOLS = ("grpc", "http/protobuf")


@dataclass(frozen=True)
class Reply:
    """An answer in both protocols. Raw ones: `Reply(http=302, headers={...})`, `Reply(grpc="ABORTED")`."""

    http: int = 200
    grpc: str = "OK"
    message: str = ""
    retry_after: float | None = None
    rejected: int = 0
    headers: dict = field(default_factory=dict)
    """Response headers, or gRPC trailers."""
    body: bytes | None = None
    """Replaces the body that OTLP prescribes."""

    @classmethod
    def unavailable(cls, retry_after=None):
        return cls(503, "UNAVAILABLE", "try later", retry_after)

    @classmethod
    def throttled(cls, retry_after=1):
        return cls(429, "RESOURCE_EXHAUSTED", "slow down", retry_after)

    @classmethod
    def too_large(cls):
        return cls(413, "RESOURCE_EXHAUSTED", "message too large")

    @classmethod
    def unauthorized(cls, message="bad credentials"):
        return cls(401, "UNAUTHENTICATED", message)

    @classmethod
    def bad_request(cls, message="bad data"):
        return cls(400, "INVALID_ARGUMENT", message)

    @classmethod
    def partial(cls, rejected, message=""):
        return cls(message=message, rejected=rejected)

    def response(self):
        """The body of a success. The three signals' responses are the same on the wire."""
        if self.body is not None:
            return self.body
        if not (self.rejected or self.message):
            return b""
        partial = {"rejected_spans": self.rejected, "error_message": self.message}
        return trace_service_pb2.ExportTraceServiceResponse(partial_success=partial).SerializeToString()


def refusing(*names, reply=None):
    """A `Backend.reply` that refuses, whole, each request that has a record with one of these names."""
    return lambda request: (reply or Reply.bad_request()) if set(names) & set(request.names) else None


@dataclass
class Request:
    """One attempt, accepted or not."""

    signal: Signal
    path: str
    headers: dict
    """Names are in lower case."""
    body: bytes
    """Decompressed."""
    message: Any
    peer: str
    """Differs from one connection to the next."""
    time: float
    """Of arrival, on the monotonic clock."""
    accepted: bool = False

    @property
    def records(self):
        """Its spans, log records or metrics."""
        message = self.message
        if self.signal is Signal.TRACES:
            return [x for r in message.resource_spans for s in r.scope_spans for x in s.spans]
        if self.signal is Signal.LOGS:
            return [x for r in message.resource_logs for s in r.scope_logs for x in s.log_records]
        return [x for r in message.resource_metrics for s in r.scope_metrics for x in s.metrics]

    @property
    def names(self):
        """The names of its spans or metrics, or the text bodies of its log records."""
        return [x.body.string_value if self.signal is Signal.LOGS else x.name for x in self.records]


class Backend:
    """Use it as a context manager. `reply` and `max_bytes` may be changed.

    So may `tls`, `host` and `port`, for the next `start`.
    """

    def __init__(self, protocol="http/protobuf", *, tls: Tls | None = None, max_bytes=None, reply=None):
        self.protocol = protocol
        self.tls = tls
        self.max_bytes: int | None = max_bytes
        self.reply: Callable[[Request], Reply | None] | None = reply
        self.requests: list[Request] = []
        self._accepted: list[Request] = []
        self._count = 0
        self._held = False
        self._changed = threading.Condition()
        self._server = None
        self._reservation = reserve_port(socket.SO_REUSEADDR if WINDOWS else socket.SO_REUSEPORT)
        self.host, self.port = self._reservation.getsockname()
        if WINDOWS:  # where gRPC cannot share a port, so a stopped backend's may be given to another test
            self._reservation.close()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._reservation.close()

    def start(self):
        if self._server is None:
            server = {"grpc": GrpcServer, "http/protobuf": HttpServer}[self.protocol]
            self._server = server(self.port, self.tls, self._handle, self.host)

    def stop(self):
        """Close the port and every connection. Held requests are not accepted."""
        with self._changed:
            server, self._server = self._server, None
            self._changed.notify_all()
        if server is not None:
            server.stop()

    def hold(self):
        """Record requests as they arrive, but answer none until `release`."""
        self._held = True

    def release(self):
        with self._changed:
            self._held = False
            self._changed.notify_all()

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def destination(self, **options):
        return Destination(self.url, protocol=self.protocol, **options)

    def exporter(self, signal=Signal.TRACES, **options):
        """The stock exporter, aimed here."""
        module, name = (
            ("trace_exporter", "OTLPSpanExporter"),
            ("log_exporter", "OTLPLogExporter"),
            ("metric_exporter", "OTLPMetricExporter"),
        )[signal]
        package = f"opentelemetry.exporter.otlp.proto.{self.protocol[:4]}"
        if not importlib.util.find_spec(f"{package}.{module}"):
            module = f"_{module}"  # the log exporter, before 1.46
        options.setdefault(
            "endpoint", self.url if self.protocol == "grpc" else f"{self.url}/v1/{signal.label}"
        )
        return getattr(importlib.import_module(f"{package}.{module}"), name)(**options)

    @property
    def spans(self):
        return self._records(Signal.TRACES)

    @property
    def logs(self):
        return self._records(Signal.LOGS)

    @property
    def metrics(self):
        return self._records(Signal.METRICS)

    @property
    def names(self):
        return [name for request in self._accepted[:] for name in request.names]

    def wait_for(self, count, timeout=30):
        """Return True once *count* records have been accepted; fail the test if they are not."""
        with self._changed:
            arrived = self._changed.wait_for(lambda: self._count >= count, timeout)
        assert arrived, f"{self._count} of {count} records were accepted"
        return True

    def wait_for_requests(self, count, timeout=30):
        """Return True once *count* attempts have arrived; fail the test if they do not."""
        with self._changed:
            arrived = self._changed.wait_for(lambda: len(self.requests) >= count, timeout)
        assert arrived, f"{len(self.requests)} of {count} requests arrived"
        return True

    def _records(self, signal):
        return [x for request in self._accepted[:] if request.signal is signal for x in request.records]

    def _handle(self, path, headers, body, peer):
        """Decide on one request. None hangs up."""
        server = self._server
        signal = next((s for s in (Signal.LOGS, Signal.METRICS) if s.label in path), Signal.TRACES)
        message = request_type(signal).FromString(body)
        request = Request(signal, path, headers, body, message, peer, time.monotonic())
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._held or self._server is not server)
            if server is not None and self._server is not server:
                return None
        if self.max_bytes is not None and len(body) > self.max_bytes:
            return Reply.too_large()
        reply = (self.reply and self.reply(request)) or Reply()
        if reply.grpc == "OK" if self.protocol == "grpc" else reply.http in range(200, 208):
            count = len(request.records)
            with self._changed:
                request.accepted = True
                self._accepted.append(request)
                self._count += count
                self._changed.notify_all()
        return reply
