"""`install` cannot be undone, so each case is a program of its own."""

import pytest

from tests.support.processes import Children

PRELUDE = """
import json, logging, os, signal, sys, time
import batchproc
URL = os.environ["URL"]

def stock_exporter(**options):
    if os.environ["PROTOCOL"] == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        return OTLPSpanExporter(URL, **options)
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    return OTLPSpanExporter(URL + "/v1/traces", **options)

def traced(*processors):
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    global provider
    provider = TracerProvider(resource=Resource({"service.name": "test"}))
    for processor in processors:
        provider.add_span_processor(processor)
    tracer = provider.get_tracer("test")
    return lambda name, **attributes: tracer.start_span(name, attributes=attributes).end()

class Withholding:
    "A library's wrapper. It passes on no flush and no shutdown."
    def __init__(self, inner):
        self.inner, self.results = inner, []
    def export(self, spans):
        self.results.append(self.inner.export([span for span in spans if "secret" not in span.name]))
        return self.results[-1]
    def shutdown(self):
        pass

def paths():
    return [one.path for one in batchproc.stats()]
"""


@pytest.fixture
def start(backend, tmp_path):
    with Children(tmp_path) as children:

        def launch(*parts, to=backend, **variables):
            return children.script(PRELUDE, *parts, URL=to.url, PROTOCOL=to.protocol, **variables)

        yield launch


@pytest.fixture
def run(start):
    """Gives what a program that must succeed printed, and its stderr."""

    def to_the_end(*parts, **options):
        code, out, errors = start(*parts, **options).finish()
        assert code == 0 and "Traceback" not in errors, errors
        return out.strip(), errors

    return to_the_end
