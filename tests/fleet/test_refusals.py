import contextlib
from functools import partial

import pytest

from batchproc.stores.shared_backlog import SharedBacklog
from tests.support.app import eventually
from tests.support.backend import Reply
from tests.support.daemon import request_of
from tests.support.refusal_contract import LastingRefusalContract

pytestmark = pytest.mark.fleet


class TestShared(LastingRefusalContract):
    @pytest.fixture
    def start(self, daemons, url):
        return partial(daemons, store=url)

    def test_a_throttled_tenant_s_backlog_is_joined_into_few_batches(self, start, backend, url):
        backend.reply = lambda request: Reply.throttled() if request.headers["x-org"] == "slow" else None
        daemon = start("--to", backend.url, "--forward-header=x-org")
        for number in range(100):
            for tenant in ("slow", "quick"):
                assert (
                    daemon.post(request_of([f"{tenant}-{number}"]), headers={"x-org": tenant}).status == 200
                )
        backend.wait_for(100)
        with contextlib.closing(SharedBacklog(url)) as backlog:
            eventually(lambda: len(list(backlog.items())) < 10)
        backend.reply = None
        backend.wait_for(200)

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
