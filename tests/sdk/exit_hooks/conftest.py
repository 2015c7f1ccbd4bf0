import os
from pathlib import Path

import pytest

from tests.support.backend import Backend
from tests.support.processes import Children

pytest.register_assert_rewrite("tests.sdk.exit_hooks.cases")

PRELUDE = "import atexit, os, signal, sys, threading, time\nfrom traced import *"


@pytest.fixture
def protocol():
    return "http/protobuf"


@pytest.fixture
def spool():
    return "off"


@pytest.fixture
def backend(protocol):
    with Backend(protocol) as server:
        yield server


@pytest.fixture
def children(backend, spool, tmp_path):
    """Their drain outlasts the test's own timeout, so a process that sits it out fails the test."""
    with Children(
        tmp_path,
        PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
        PYTHONWARNINGS="ignore:This process:DeprecationWarning",
        OTEL_EXPORTER_OTLP_ENDPOINT=backend.url,
        OTEL_EXPORTER_OTLP_PROTOCOL=backend.protocol,
        BATCHPROC_SPOOL=spool,
        BATCHPROC_DRAIN_MILLIS="200000",
        BATCHPROC_GRACE_MILLIS="400000",
    ) as started:
        yield started


@pytest.fixture
def run(children):
    return lambda *parts, **options: children.script(PRELUDE, *parts, **options)
