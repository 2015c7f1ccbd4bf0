"""Scenarios for the peers in peers.txt, which `make bench` installs outside the environment."""

import os
import sys
from pathlib import Path
from time import process_time

import urllib3
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData

from batchproc.internals.layout import codec
from batchproc.signals import Signal
from benchmarks import programs, whole
from benchmarks.apps import App, Contender
from benchmarks.scenarios import bursts
from benchmarks.trial import Sample

FOLDER = Path(__file__).parents[1] / "build" / "peers"
SPANS_A_TRACE = 8

# Nothing but its trace writer may use the network.
_DDTRACE_OFF = (
    "DD_CRASHTRACKING_ENABLED",
    "DD_DATA_STREAMS_ENABLED",
    "DD_INSTRUMENTATION_TELEMETRY_ENABLED",
    "DD_REMOTE_CONFIGURATION_ENABLED",
    "DD_RUNTIME_METRICS_ENABLED",
    "DD_TRACE_HEALTH_METRICS_ENABLED",
    "DD_TRACE_STARTUP_LOGS",
    "DD_TRACE_STATS_COMPUTATION_ENABLED",
)


class Fastotel(Contender):
    def exporter(self, sink):
        return f"{sink.url}/v1/traces"

    def processor(self, endpoint):
        sys.path.append(str(FOLDER))
        from fastotel import OTLPSpanProcessor

        return OTLPSpanProcessor(endpoint=endpoint)


def _prepare_ddtrace(sink, **variables):
    os.environ.clear()
    os.environ.update(dict.fromkeys(_DDTRACE_OFF, "false"), DD_TRACE_AGENT_URL=sink.url, **variables)
    sys.path.append(str(FOLDER))


def ddtrace_tracer(sink):
    """Its own tracer and API, from starting a span to the answer in its protocol."""
    _prepare_ddtrace(sink, DD_TRACE_API_VERSION="v0.5", DD_TRACE_WRITER_INTERVAL_SECONDS="3600")
    from ddtrace.trace import tracer

    yield from whole.span_rounds(programs.in_ddtrace, tracer, tracer.flush)


def ddtrace_writer(sink, shape, threads):
    """Its own spans, with the same attributes and events, from `write` to the answer in its protocol."""
    _prepare_ddtrace(sink, _DD_GLOBAL_TRACER_INIT="false")
    from ddtrace._trace.span import Span as DatadogSpan
    from ddtrace.internal.writer import NativeWriter

    def convert(span):
        theirs = DatadogSpan(span.name, service="benchmark")
        theirs.set_tags(dict(span.attributes))
        for event in span.events:
            theirs._add_event(event.name, dict(event.attributes))
        theirs.finish()
        return theirs

    spans = list(map(convert, App(shape).ready_made()))
    traces = [spans[n : n + SPANS_A_TRACE] for n in range(0, len(spans), SPANS_A_TRACE)]
    # Its timer is put out of reach, since a flush does not wait for a send that the timer began.
    writer = NativeWriter(sink.url, processing_interval=3600, api_version="v0.5", report_metrics=False)
    writer.write(traces[0])
    writer.flush_queue(raise_exc=True)
    yield from bursts(
        writer.write, traces, lambda: writer.flush_queue(raise_exc=True), threads, SPANS_A_TRACE
    )


def _ours(spans):
    encode = codec(Signal.TRACES).encode
    return lambda: list(map(encode, spans))


def _stock(spans):
    return lambda: encode_spans(spans).SerializeToString()


def _otlp_proto(spans):
    sys.path.append(str(FOLDER))
    import otlp_proto

    return lambda: otlp_proto.encode_spans(spans)


ENCODERS = {"ours": _ours, "stock": _stock, "otlp-proto, which leaves out attributes": _otlp_proto}


def encoding(sink, name, shape):
    """Only the encoding is timed. What it gives is then sent to be counted."""
    spans = App(shape).ready_made()
    encode = ENCODERS[name](spans)
    yield
    while True:
        cpu = process_time()
        encoded = encode()
        cpu = process_time() - cpu
        if isinstance(encoded, list):
            scope = {"spans": map(Span.FromString, encoded)}
            encoded = TracesData(resource_spans=[{"scope_spans": [scope]}]).SerializeToString()
        urllib3.request("POST", f"{sink.url}/v1/traces", body=encoded)
        yield Sample(len(spans), cpu)
