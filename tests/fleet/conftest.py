import contextlib
import itertools
import os

import pytest

from batchproc.signals import Signal
from batchproc.stores.shared import SharedStore
from batchproc.stores.shared_server import connect
from tests.fleet.servers import Postgres, Redis
from tests.support.daemon import Daemon
from tests.support.store_contract import Witness

KINDS = {"redis": Redis, "postgres": Postgres}


@pytest.fixture(scope="session", params=KINDS)
def server(request):
    """Shared between tests, so leave it running."""
    with KINDS[request.param]() as running:
        yield running


@pytest.fixture(params=KINDS)
def own_server(request):
    with Redis(*Redis.UNBUFFERED) if request.param == "redis" else Postgres() as running:
        yield running


@pytest.fixture
def url(server):
    return f"{server.url}?prefix=test_{os.urandom(4).hex()}"


def new_store(url, signal=Signal.TRACES, identity=b"destination", **limits):
    limits = {"max_bytes": 1 << 30, "max_age": 3600, "lease_seconds": 600} | limits
    return SharedStore(connect(url), signal, identity, {"endpoint": "backend", "service": "test"}, **limits)


@pytest.fixture
def join():
    """Opens a store on connections of its own, as one more daemon would."""
    stores = []

    def join(*args, ready=lambda: None, **limits):
        store = new_store(*args, **limits)
        store.open(Witness(), ready)
        stores.append(store)
        return store

    yield join
    for store in stores:
        store.close()


@pytest.fixture
def daemons(tmp_path):
    """Starts a daemon, which is killed after the test."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(
            Daemon(tmp_path / str(next(numbers)), *flags, **more)
        )
