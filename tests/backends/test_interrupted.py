"""A real Jaeger shows the whole trace of a request that was running when its process crashed."""

import subprocess
import sys

import pytest

from batchproc import Destination
from tests.backends.servers import Jaeger
from tests.support.app import flush_with_recovered

pytestmark = [pytest.mark.backends, pytest.mark.timeout(300)]

CRASH = """
import ctypes, sys
from batchproc import Destination
from tests.support.app import App
app = App(Destination(sys.argv[1]))
with app.tracer.start_as_current_span("GET /report") as root:
    print(f"{root.get_span_context().trace_id:032x}", flush=True)
    app.end("authenticate")
    with app.tracer.start_as_current_span("render"):
        app.end("query")
        ctypes.string_at(0)
"""


def test_the_trace_has_its_root_and_no_span_outlasts_its_parent(app, running, tmp_path):
    jaeger = running(Jaeger(tmp_path / "jaeger"))
    crashed = subprocess.run(
        [sys.executable, "-c", CRASH, jaeger.url("http")], capture_output=True, text=True
    )
    assert crashed.returncode == -11
    successor = app(Destination(jaeger.url("http")))
    successor.end("successor")
    flush_with_recovered(successor.flush)
    spans = {span["spanId"]: span for span in jaeger.trace(crashed.stdout.strip())}
    parents = {span["name"]: spans.get(span.get("parentSpanId"), {}).get("name") for span in spans.values()}
    assert parents == {
        "GET /report": None,
        "authenticate": "GET /report",
        "render": "GET /report",
        "query": "render",
    }
    for span in spans.values():
        keys = [pair["key"] for pair in span.get("attributes", ())]
        interrupted = span["name"] in ("GET /report", "render")
        assert keys == ["batchproc.interrupted"] * interrupted  # Jaeger adds its warnings there too
        assert (span["status"].get("code") == 2) == interrupted
        assert int(span["endTimeUnixNano"]) <= int(
            spans.get(span.get("parentSpanId"), span)["endTimeUnixNano"]
        )
