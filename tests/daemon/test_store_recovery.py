"""A daemon that refuses data takes it again once it can."""

import shutil

import pytest

from tests.support.app import eventually
from tests.support.daemon import request_of
from tests.support.spools import data_files

pytestmark = pytest.mark.native


def test_a_request_is_not_acknowledged_into_a_deleted_store(serve, backend):
    daemon = serve("--to", backend.url)
    assert daemon.post(request_of(["before"])).status == 200
    backend.wait_for(1)
    backend.stop()
    shutil.rmtree(daemon.store)
    eventually(lambda: daemon.post(request_of(["after"])).status == 200)
    assert any(b"after" in path.read_bytes() for path in data_files(daemon.store))
