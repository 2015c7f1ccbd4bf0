from functools import partial

import pytest

from tests.daemon.raw import hooked
from tests.support.daemon import request_of
from tests.support.refusal_contract import LastingRefusalContract, RefusalContract


class TestMemory(RefusalContract):
    @pytest.fixture
    def start(self, serve):
        return partial(serve, store="memory")


class TestDisk(LastingRefusalContract):
    @pytest.fixture
    def start(self, serve):
        return serve


def test_a_store_on_a_filesystem_without_hard_links_works(serve, backend):
    no_links = "import os; os.link = lambda *args, **options: os.close(-1)"  # it raises OSError
    daemon = serve("--to", backend.url, command=hooked(no_links))
    assert daemon.post(request_of(["a"])).status == 200
    assert backend.wait_for(1)
