"""What the tests of endings share."""

import signal

import pytest

KILLED = -signal.SIGTERM
BRIEF = {"BATCHPROC_DRAIN_MILLIS": "2000"}

each_setup = pytest.mark.parametrize(("protocol", "spool"), [("http/protobuf", "off"), ("grpc", "on")])
on_linux = pytest.mark.proc


def assert_arrived(backend, count, prefixes=("span",)):
    """Each span once, and no other."""
    assert sorted(backend.names) == sorted(f"{prefix}-{n}" for prefix in prefixes for n in range(count))
