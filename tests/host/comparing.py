"""Running one program under the stock processors and under ours, and failing where ours does worse."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

from tests.support.backend import Backend

# A program begins with these. They import nothing until called, so that it can patch the process first.
PRELUDE = """
import os, sys
OURS, URL = sys.argv[1] == "ours", sys.argv[2]

def batch_processor(*args, **options):
    if OURS:
        from batchproc import BatchSpanProcessor
    else:
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    return BatchSpanProcessor(*args, **options)

def http_exporter(**options):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    return OTLPSpanExporter(URL + "/v1/traces", **options)

def traced(processor):
    from opentelemetry.sdk.trace import TracerProvider
    provider = TracerProvider()
    provider.add_span_processor(processor)
    return provider, provider.get_tracer("host")
"""


@dataclass
class Run:
    code: int | None
    """None if the program hung."""
    out: str
    err: str
    backend: Backend

    @property
    def names(self):
        return self.backend.names


def run(program, *, ours=True, env=None, timeout=60, **backend_options):
    """Run the program against a backend of its own, which is stopped when it has ended."""
    with Backend(**backend_options) as backend:
        source = PRELUDE + textwrap.dedent(program)
        command = [sys.executable, "-c", source, "ours" if ours else "stock", backend.url]
        try:
            done = subprocess.run(
                command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout
            )
        except subprocess.TimeoutExpired as hung:
            return Run(None, (hung.stdout or b"").decode(), (hung.stderr or b"").decode(), backend)
        return Run(done.returncode, done.stdout, done.stderr, backend)


def compare(program, *, withheld=(), **options):
    """Ours must end as stock does, print the same, and deliver all that stock does but none *withheld*.

    Returns our outcome, for the assertions that stock could not meet.
    """
    stock, ours = run(program, ours=False, **options), run(program, **options)
    assert stock.code is not None, f"the program hangs under the stock processor too:\n{stock.err}"
    assert (ours.code, ours.out) == (stock.code, stock.out), ours.err
    assert set(ours.names) >= set(stock.names), ours.err
    assert set(withheld).isdisjoint(stock.names + ours.names)
    assert "Traceback" in stock.err or "Traceback" not in ours.err, ours.err
    return ours
