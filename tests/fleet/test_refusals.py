from functools import partial

import pytest

from tests.support.backend import Reply
from tests.support.daemon import request_of
from tests.support.refusal_contract import LastingRefusalContract

pytestmark = pytest.mark.fleet


class TestShared(LastingRefusalContract):
    @pytest.fixture
    def start(self, daemons, url):
        return partial(daemons, store=url)

    def test_a_daemon_with_the_old_key_costs_the_fleet_nothing(self, start, backend):
        backend.reply = lambda request: None if request.headers["key"] == "new" else Reply.unauthorized()
        flags = ("--to", backend.url, "--backlog-name=main", "--max-export-batch-size=10")
        stale = start(*flags, "--header=key=old")
        assert stale.post(request_of(["first"])).status == 200
        backend.wait_for_requests(1)
        current = start(*flags, "--header=key=new")
        for number in range(100):
            assert current.post(request_of([f"{number}-{n}" for n in range(10)])).status == 200
        backend.wait_for(1001)
        assert (len(set(backend.names)), stale.stats()["dead_lettered"]) == (1001, 0)
