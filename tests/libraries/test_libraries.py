"""Real tracing libraries, which build their own processors, under `batchproc.install()`."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.libraries.programs import SECRET
from tests.support.app import eventually
from tests.support.backend import Backend, Reply
from tests.support.interrupted import stored_bytes
from tests.support.processes import Children

pytestmark = pytest.mark.libraries

ROOT = Path(__file__).parents[2]
PATHS = {
    "langfuse": "exporter native",
    "phoenix": "native",
    "traceloop": "native-after-chain",
    "mlflow": "native-after-chain",
    "sentry": "native",
    "logfire": "exporter exporter exporter",  # two of them are its queues for scrubbing
}
# Attributes that differ between any two runs.
VARYING = ("process.pid", "service.instance.id", "mlflow.traceRequestId", "mlflow.spanStartTimeNs")


@pytest.fixture(params=os.environ.get("LIBRARIES", " ".join(PATHS)).split())
def library(request):
    return request.param


@pytest.fixture
def start(library, tmp_path):
    """Starts the library's program, and gives it commands."""
    with Children(tmp_path, PYTHONPATH=str(ROOT), HOME=str(tmp_path), OTEL_SERVICE_NAME="test") as children:

        def launch(backend, *commands, install=True):
            python = ROOT / "build" / "libraries" / library / "bin" / "python"
            command = [python, "-m", "tests.libraries.programs", library, backend.url]
            child = children.start(command, **({"INSTALL": "1"} if install else {}))
            obey(child, *commands)
            return child

        yield launch


def obey(child, *commands):
    for command in commands:
        child.tell(command)
        child.expect(command)


def finish(child):
    child.stdin.close()
    code, _, errors = child.finish()
    assert code == 0, errors
    return errors


def names(prefix, count):
    return {f"{prefix}-{number}" for number in range(count)}


def described(backend):
    """Each span with its request's path and headers, its resource and its scope, but no ids or times."""

    def steady(attributes):
        return {one.key: one.value for one in attributes if one.key not in VARYING}

    found = {}
    for request in backend.requests:
        headers = dict(request.headers)
        for name in ("host", "content-length", "accept", "accept-encoding", "connection"):
            headers.pop(name, None)
        for resource in request.message.resource_spans:
            for scope in resource.scope_spans:
                for span in scope.spans:
                    around = request.path, headers, steady(resource.resource.attributes), scope.scope
                    own = span.kind, span.status, bool(span.parent_span_id), steady(span.attributes)
                    found.setdefault(span.name, []).append((around, own, span.events, span.links))
    return found


def test_what_arrives_is_what_arrives_without_us(start, library):
    with Backend() as stock, Backend() as ours:
        finish(start(stock, "trace", "flush", install=False))
        child = start(ours, "trace", "flush")
        assert set(ours.names) == {"root", "child"}, "the library's own flush must mean delivered"
        child.tell("paths")
        child.expect(PATHS[library])
        errors = finish(child)
    assert described(ours) == described(stock)
    assert ("batchproc:" in errors) == (library == "logfire"), errors


def test_its_masking_holds_on_the_disk_and_at_the_backend(start, library, backend, isolated):
    if library == "sentry":
        pytest.skip("Sentry masks nothing that it sends as OTLP")
    backend.hold()
    child = start(backend, "trace")
    child.tell("flush")
    backend.wait_for_requests(1)
    stored = b"".join(file.read_bytes() for file in isolated.rglob("*.ring"))
    backend.release()
    finish(child)
    assert (b"child" in stored) == (library != "logfire") and "child" in backend.names
    assert SECRET.encode() not in stored + b"".join(request.body for request in backend.requests)


@pytest.mark.parametrize("death", [signal.SIGTERM, signal.SIGKILL])
def test_its_masking_holds_for_spans_that_are_open_at_a_death(start, library, backend, isolated, death):
    if library == "sentry":
        pytest.skip("Sentry masks nothing that it sends as OTLP")
    child = start(backend, "hang")
    child.send_signal(death)
    child.finish()
    assert SECRET.encode() not in stored_bytes(isolated) + b"".join(
        request.body for request in backend.requests
    )


def test_nothing_is_lost_or_repeated_in_an_outage(start, backend):
    backend.reply = lambda _: Reply.unavailable()
    child = start(backend, "burst during 600", "flush", "burst later 10")
    backend.reply = None
    eventually(lambda: len(set(backend.names)) == 610, 60)
    finish(child)
    assert len({span.span_id for span in backend.spans}) == len(backend.spans)


def test_nothing_is_lost_in_a_burst(start, backend):
    backend.reply = lambda _: time.sleep(0.3)
    finish(start(backend, "burst span 10000"))
    assert set(backend.names) == names("span", 10_000)


def test_nothing_is_lost_on_sigterm(start, backend):
    child = start(backend, "burst span 100")
    child.terminate()
    assert child.finish()[0] == -signal.SIGTERM
    assert set(backend.names) == names("span", 100)


def test_what_survives_a_kill(start, library, backend):
    """An exporter that is wrapped gets each span only with its batch, and Logfire's stays its own."""
    backend.stop()
    child = start(backend, "burst flushed 10", "flush", "burst ended 10")
    child.kill()
    child.wait()
    backend.start()
    finish(start(backend, "burst next 1", "flush"))
    kept = {"langfuse": ["flushed"], "logfire": []}.get(library, ["flushed", "ended"])
    assert set(backend.names) == names("next", 1).union(*(names(prefix, 10) for prefix in kept))
