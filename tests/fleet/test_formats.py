"""Version 1, written as docs/stored-formats.md gives it. Never change it to suit the code."""

import hashlib
import json
from importlib.resources import files

import pytest

from batchproc.stores.contract import Pick, StoreError
from batchproc.stores.shared_backlog import SharedBacklog
from batchproc.stores.shared_server import connect
from tests.fleet.servers import Redis, dead_letters_of

pytestmark = pytest.mark.fleet

QUEUE = "traces-eae8ea028d113133f6e56a20a0a56c0f"
"""Of the identity b"destination", under the prefix "version1"."""
ABOUT = json.dumps({"endpoint": "backend", "service": "test", "max_bytes": 1 << 30, "max_age_millis": 10**13})
CREATED, TENANT = 1700000000 * 10**9, '[["x-tenant", "blue"]]'
BATCHES = {
    state: {
        "id": f"{CREATED:020d}-{offset:010d}-0123456789abcdef",
        **{"lane": 1, "count": 2, "size": len(state), "attempts": 3, "expiries": 1, "tenant": TENANT},
        **more,
    }
    for offset, (state, more) in enumerate(
        [("waiting", {}), ("leased", {"token": "gone", "due": 1}), ("dead", {"reason": "HTTP 400"})]
    )
}
"""Each one's payload is its state's name."""


def write_redis(client):
    client.set("{version1}:format", 1)
    client.hset("{version1}:queues", QUEUE, ABOUT)
    start = f"{{version1}}:{QUEUE}"
    client.hset(f"{start}:state", mapping={"size": 13, "dead_size": 4})
    for state, meta in BATCHES.items():
        client.hset(f"{start}:payloads", meta["id"], state)
        client.hset(f"{start}:metas", meta["id"], json.dumps(meta))
        client.zadd(f"{start}:{state.replace('waiting', 'lane1')}", {meta["id"]: meta.get("due", 0)})


def write_postgres(client):
    client.execute("SET search_path = version1")
    added = client.execute("INSERT INTO queues (name, about) VALUES (%s, %s) RETURNING id", (QUEUE, ABOUT))
    (queue,) = added.fetchone()
    for state, meta in BATCHES.items():
        row = meta | {"queue": queue, "state": state, "payload": state.encode(), "due": "epoch"}
        values = ", ".join(f"%({name})s" for name in row)
        client.execute(f"INSERT INTO batches ({', '.join(row)}) VALUES ({values})", row)


def test_version_1_is_read(server, join):
    url = f"{server.url}?prefix=version1"
    with server.client() as client:
        if isinstance(server, Redis):
            write_redis(client)
        else:
            connect(url).disconnect()
            write_postgres(client)
    store = join(url, max_age=1e10)
    assert store.usage().size == 13
    ((dead, reason),) = dead_letters_of(store)
    assert reason == "HTTP 400"
    leased = sorted((store.lease(Pick()), store.lease(Pick())), key=lambda batch: batch.offset)
    assert [(one.payload.data, one.expiries) for one in leased] == [(b"waiting", 1), (b"leased", 2)]
    assert {(one.created, one.priority, one.count, one.attempts, one.tenant) for one in (dead, *leased)} == {
        (CREATED, 1, 2, 3, (("x-tenant", "blue"),))
    }


def test_the_postgres_schema_is_that_of_version_1():
    """A database keeps the tables and functions that it was created with, so a change needs a new version."""
    lines = files("batchproc.stores").joinpath("postgres.sql").read_text("utf-8").splitlines()
    words = [word for line in lines for word in line.partition("--")[0].split()]
    assert hashlib.sha256(" ".join(words).encode()).hexdigest()[:16] == "5b57246586a65806"


@pytest.mark.parametrize("opener", [connect, SharedBacklog, lambda url: connect(url, "check")])
def test_a_newer_format_is_refused(server, url, opener):
    connect(url).disconnect()
    prefix = url.rpartition("=")[2]
    with server.client() as client:
        if isinstance(server, Redis):
            assert client.getset(f"{{{prefix}}}:format", 2) == b"1"
        else:
            assert client.execute(f"UPDATE {prefix}.format SET version = 2 WHERE version = 1").rowcount
    with pytest.raises(StoreError, match="holds format 2, and this batchproc knows only 1"):
        opener(url)
