"""Checks an installed wheel on any platform: a span and its flush reach a loopback server, through the spool.

It needs nothing but the package, so it can run where the test suite's dependencies are not installed.
"""

import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from opentelemetry.sdk.trace import TracerProvider

import batchproc

names = []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = TracesData.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        names.extend(span.name for span in data.resource_spans[0].scope_spans[0].spans)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


with HTTPServer(("127.0.0.1", 0), Handler) as server, tempfile.TemporaryDirectory() as spool:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    destination = batchproc.Destination(f"http://127.0.0.1:{server.server_port}")
    processor = batchproc.BatchSpanProcessor(destination, spool=spool)
    provider = TracerProvider()
    provider.add_span_processor(processor)
    provider.get_tracer("smoke").start_span("installed").end()
    flushed, stats = processor.force_flush(), processor.stats()
    provider.shutdown()
    server.shutdown()

assert (flushed, names, stats.path) == (True, ["installed"], "native"), stats
print(f"delivered by {batchproc.__file__}")
