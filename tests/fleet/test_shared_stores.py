import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import trustme

from batchproc.signals import Signal
from batchproc.stores import shared, shared_server
from batchproc.stores.backlog import Busy, ItemState
from batchproc.stores.contract import Pick, Priority, StoreError, Victim
from batchproc.stores.shared import LeaseLost
from batchproc.stores.shared_backlog import SharedBacklog
from batchproc.stores.shared_server import REACH, connect
from tests.fleet.conftest import KINDS, new_store
from tests.fleet.servers import PASSWORD, Postgres, Redis, dead_letters_of
from tests.support.app import eventually
from tests.support.store_contract import StoreContract, Witness, batch_of, drain, names_in

pytestmark = pytest.mark.fleet

JOINING = Pick(most_bytes=1 << 20, most_items=1000)
DAY = 86400 * 10**9


class TestContract(StoreContract):
    shared = True
    dead_letters = staticmethod(dead_letters_of)

    @pytest.fixture
    def make_store(self, url):
        return lambda: new_store(url)


def test_one_daemon_is_notified_of_what_another_puts(url, join, monkeypatch):
    for module in (shared, shared_server):
        monkeypatch.setattr(module, "POLL_SECONDS", 600)
    woken = threading.Event()
    polled = threading.Event()
    poll = shared.SharedStore.poll
    monkeypatch.setattr(shared.SharedStore, "poll", lambda self: (poll(self), polled.set())[0])
    idle = join(url, ready=woken.set)
    assert polled.wait(30)
    join(url).put(batch_of("a"))
    assert woken.wait(30)
    assert drain(idle) == ["a"]


def test_other_destinations_signals_and_prefixes_see_nothing(url, join):
    join(url).put(batch_of("a"))
    for other in (join(url, identity=b"other"), join(url, Signal.LOGS), join(url + "_other")):
        assert other.lease(Pick()) is None
    assert drain(join(url)) == ["a"]


def test_an_idle_daemon_is_woken_for_an_expired_lease(url, join):
    dead = join(url, lease_seconds=0.2)
    dead.put(batch_of("a"))
    dead.lease(Pick())
    dead.close()
    woken = threading.Event()
    successor = join(url, ready=woken.set)
    assert woken.wait(30)
    batch = eventually(lambda: successor.lease(Pick()))
    assert (names_in(batch), batch.attempts, batch.expiries) == (["a"], 0, 1)
    successor.release(batch, 0)
    assert successor.lease(Pick()).expiries == 0


@pytest.mark.parametrize(
    "settle",
    [
        lambda store, batch: store.acknowledge(batch),
        lambda store, batch: store.release(batch, 0),
        lambda store, batch: store.release(batch, 0, [batch_of("part")]),
        lambda store, batch: store.dead_letter(batch, "late"),
    ],
    ids=["acknowledge", "release", "split", "bury"],
)
def test_a_former_holder_is_fenced_off(url, join, settle):
    slow, successor = join(url, lease_seconds=0.05), join(url)
    slow.put(batch_of("a"))
    stale = slow.lease(Pick())
    fresh = eventually(lambda: successor.lease(Pick()))
    with pytest.raises(LeaseLost):
        settle(slow, stale)
    assert successor.lease(Pick()) is None
    successor.release(fresh, 0)
    assert (drain(successor), dead_letters_of(successor)) == (["a"], [])


def test_small_batches_are_leased_together_within_the_limits_and_by_tenant(url, join):
    store = join(url)
    for name in "aXbYcd":
        store.put(batch_of(name, tenant=(("x-tenant", str(name.isupper())),)))
    first = store.lease(JOINING._replace(most_items=3))
    assert (names_in(first), first.count) == (["a", "b", "c"], 3)
    assert names_in(store.lease(JOINING._replace(most_bytes=first.size // 2))) == ["X"]
    store.release(first, 0)
    assert names_in(store.lease(JOINING)) == ["a", "b", "c", "d"]


def test_batches_whose_holder_died_are_leased_one_by_one(url, join):
    dead = join(url, lease_seconds=0.05)
    for name in "ab":
        dead.put(batch_of(name))
    assert dead.lease(JOINING).count == 2
    successor = join(url)
    assert names_in(eventually(lambda: successor.lease(JOINING))) == ["a"]


def test_metrics_are_leased_one_at_a_time_in_the_order_accepted(url, join):
    one, other = join(url, Signal.METRICS), join(url, Signal.METRICS)
    one.put(batch_of("a", created=time.time_ns() + 10**8))
    other.put(batch_of("b", created=time.time_ns() - 10**8))
    batch = one.lease(Pick(any_priority=True))
    assert other.lease(Pick(any_priority=True)) is None
    assert other.due_in() > 60
    one.release(batch, 0)
    assert drain(other, Pick(any_priority=True)) == ["a", "b"]


@pytest.mark.parametrize("error", [-400 * DAY, 400 * DAY])
def test_a_daemon_with_a_wrong_clock_neither_expires_nor_reorders_data(url, join, monkeypatch, error):
    store = join(url)
    store.put(batch_of("a"))
    time.sleep(0.6)  # a correction is only as exact as a round trip, and one over 0.5 s is not used
    right = time.time_ns
    with monkeypatch.context() as patch:
        for module in ("time", "batchproc.host.clock"):
            patch.setattr(f"{module}.time_ns", lambda: right() + error)
        store.put(batch_of("b"))
        store.maintain()
        store.poll()
        assert abs(time.time_ns() - store.usage().oldest) < DAY
    time.sleep(0.6)
    store.put(batch_of("c"))
    assert drain(store) == ["a", "b", "c"]


def test_old_batches_are_expired_and_counted_once_across_the_fleet(url, join):
    stores = [join(url) for _ in range(3)]
    for _ in range(REACH + 10):
        stores[0].put(batch_of("old", created=time.time_ns() - DAY))
    stores[0].put(batch_of("new"))
    eventually(lambda: sum(store.observer.counts["expired"] for store in stores) >= REACH + 10)
    assert drain(stores[1]) == ["new"]
    assert sum(store.observer.counts["expired"] for store in stores) == REACH + 10


def test_a_queue_that_no_daemon_serves_is_expired_by_its_own_limit(url, join, caplog):
    for identity, max_age in ((b"short", 0.5), (b"long", 3600)):
        gone = new_store(url, identity=identity, max_age=max_age)
        gone.observer = Witness()
        gone.put(batch_of("a"))
        gone.server.disconnect()
    witness, store = Witness(), join(url, max_age=0.001)
    eventually(lambda: store.server.sweep(witness, idle=0) or witness.counts["expired"])
    eventually(lambda: f"no daemon serves the queue {gone.queue}" in caplog.text)
    assert store.queue not in caplog.text
    assert drain(join(url, identity=b"long")) == ["a"]


def test_the_oldest_dead_letters_give_way_only_when_live_data_needs_the_room(url, join):
    store = join(url, max_bytes=batch_of("a").size * 3)
    for name in "abc":
        store.put(batch_of(name))
        store.dead_letter(store.lease(Pick()), "refused")
    store.put(batch_of("d"))
    eventually(lambda: store.observer.counts["discarded"])
    assert [names_in(batch) for batch, _ in dead_letters_of(store)] == [["b"], ["c"]]


def test_a_full_store_has_no_room_for_any_daemon_and_sheds_nothing(url, join):
    size = batch_of("a").size
    one, other = join(url, max_bytes=2 * size), join(url, max_bytes=2 * size)
    one.put(batch_of("a", priority=Priority.LOW))
    one.put(batch_of("b", priority=Priority.LOW))
    eventually(lambda: not other.has_room(size))
    assert one.lease(Victim(in_memory=False)) is None
    assert drain(one) == ["a", "b"]
    eventually(lambda: other.has_room(size))


def test_daemons_that_start_together_agree_on_one_store(url, join):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: join(url).put(batch_of(name)), "abcdef"))
    assert sorted(drain(join(url))) == list("abcdef")


def test_a_restart_of_the_server_loses_nothing_and_repeats_nothing(own_server, join):
    store = join(own_server.url)
    store.put(batch_of("delivered"))
    leased = store.lease(Pick())
    store.put(batch_of("waiting"))
    own_server.crash()
    with pytest.raises(StoreError) as caught:
        store.acknowledge(leased)
    assert PASSWORD not in str(caught.value)
    assert not store.has_room(1)
    own_server.start()
    eventually(lambda: store.has_room(1) and store.usage().size == batch_of("waiting").size)
    assert drain(store) == ["waiting"]


def test_a_hung_server_costs_one_timeout_and_a_repeated_put_is_stored_once(own_server, join):
    store = join(own_server.url)
    store.put(batch_of("first"))
    batch = batch_of("a")
    with own_server.frozen():
        for _ in range(100):  # at a timeout each, this would outlast the test's own
            with pytest.raises(StoreError):
                store.put(batch)
    eventually(lambda: store.has_room(1))
    store.put(batch)
    assert drain(store) == ["first", "a"]


def test_redis_is_refused_if_it_could_evict_the_backlog_and_says_what_it_keeps():
    with Redis() as server, server.client() as client:
        for name, value, promise in [
            ("maxmemory-policy", "volatile-lru", "last second"),
            ("appendfsync", "always", "is on the disk"),
            ("appendonly", "no", "last snapshot"),
        ]:
            client.config_set(name, value)
            assert promise in connect(server.url).promise
        client.config_set("maxmemory-policy", "allkeys-lfu")
        for purpose in ("serve", "check"):
            with pytest.raises(StoreError, match=r"allkeys-lfu.*noeviction"):
                connect(server.url, purpose)
        assert list(SharedBacklog(server.url).items()) == []


def test_an_applications_redis_url_does_not_turn_payloads_into_text(join):
    with Redis() as server:
        store = join(f"{server.url}?decode_responses=True")
        store.put(batch_of("a" * 200))
        assert drain(store) == ["a" * 200]


def test_a_redis_that_is_out_of_memory_refuses_data_and_can_be_drained(join):
    with Redis() as server, server.client() as client:
        store = join(server.url)
        for name in "abc":
            store.put(batch_of(name))
        client.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            store.put(batch_of("d"))
        store.release(store.lease(Pick()), 0)
        store.dead_letter(store.lease(Pick()), "refused")
        assert drain(store) == ["b", "c"]


@pytest.mark.parametrize(("prefix", "start"), [("mine", b"{mine}:"), ("app:{tag}", b"app:{tag}:")])
def test_redis_keys_share_a_hash_tag_and_hold_no_secret(join, prefix, start):
    with Redis(*Redis.UNBUFFERED) as server, server.client() as client:
        join(f"{server.url}?prefix={prefix}", identity=b"api-key-123").put(batch_of("a"))
        assert {key[: len(start)] for key in client.scan_iter()} == {start}
        stored = b"".join(file.read_bytes() for file in server.folder.rglob("*.aof"))
        assert start in stored
        assert b"api-key-123" not in stored


def test_postgres_needs_only_a_schema_of_its_own(join):
    with Postgres() as server, server.client() as client:
        client.execute(
            "CREATE ROLE humble LOGIN PASSWORD 'x@y'; CREATE SCHEMA batchproc AUTHORIZATION humble"
        )
        store = join(f"POSTGRES://humble:x%40y@127.0.0.1:{server.port}/postgres")
        store.put(batch_of("a"))
        assert drain(store) == ["a"]


def test_a_postgres_database_without_an_encoding_works_like_any_other(join):
    with Postgres() as server, server.client() as client:
        client.execute("CREATE DATABASE plain ENCODING SQL_ASCII TEMPLATE template0")
        store = join(server.url.removesuffix("postgres") + "plain")
        store.put(batch_of("a"))
        store.dead_letter(store.lease(Pick()), "trop âgé")
        assert [reason for _, reason in dead_letters_of(store)] == ["trop âgé"]
        assert "committed to the disk" in store.server.promise


def test_postgres_reuses_the_room_of_delivered_batches_without_autovacuum(join, monkeypatch):
    monkeypatch.setattr("batchproc.stores.postgres.VACUUM_BYTES", 1 << 20)
    with Postgres("--autovacuum=off", "--fsync=off") as server, server.client() as client:
        store, passed = join(server.url), 0
        while client.execute("SELECT pg_total_relation_size('batchproc.batches')").fetchone()[0] > passed / 2:
            assert passed < 200 << 20
            store.put(batch := batch_of("a" * 100_000))
            store.acknowledge(store.lease(Pick()))
            passed += batch.size


@pytest.mark.parametrize("kind", KINDS)
def test_tls_carries_batches_and_refuses_a_stranger(kind, join):
    server = KINDS[kind]()
    server.require_tls(trustme.CA())
    with server:
        store = join(server.url)
        store.put(batch_of("a"))
        assert drain(store) == ["a"]
        with pytest.raises(StoreError, match=r"mismatch|does not match"):
            connect(server.url.replace("127.0.0.1", "localhost"))
        trustme.CA().cert_pem.write_to_path(server.folder / "ca.pem")
        with pytest.raises(StoreError, match="certificate verify failed"):
            connect(server.url)


def test_text_that_looks_like_code_is_stored_as_it_is(url, join):
    text = "'); DROP TABLE batches; -- \"]] %s $$ {} \\u0000"
    store = join(url)
    store.put(batch_of("a", tenant=(("x-tenant", text),)))
    store.dead_letter(store.lease(Pick()), text + "\0é")
    ((batch, reason),) = dead_letters_of(store)
    assert (batch.tenant, reason) == ((("x-tenant", text),), text + "\\x00é")


@pytest.mark.parametrize(
    "password", ["zebra", "zebra/zebra", "zebra@zebra", "zebra?zebra#", "zebra%zz", "zebra["]
)
def test_no_error_shows_a_password(server, password):
    without = server.url.replace(f":{PASSWORD}", "")
    for url in (server.url.replace(PASSWORD, password), f"{without}?password={password}"):
        with pytest.raises(StoreError) as caught:
            connect(url)
        assert "zebra" not in str(caught.value)


def test_an_operator_is_told_when_there_is_no_store_and_a_check_creates_none(url):
    connect(url, "check").disconnect()
    with pytest.raises(StoreError, match="no daemon has stored anything"):
        SharedBacklog(url)


def test_an_operator_sees_every_batch_and_takes_only_what_is_free(url, join):
    store = join(url)
    for name in ("dead", "live", *["waiting"] * REACH):
        store.put(batch_of(name))
    store.dead_letter(store.lease(Pick()), "HTTP 400")
    store.lease(Pick())
    backlog = SharedBacklog(url)
    dead, live, *waiting = sorted(backlog.items(), key=lambda item: item.created)
    assert (dead.state, dead.reason, live.state) == (ItemState.DEAD, "HTTP 400", ItemState.LIVE)
    assert [item.state for item in waiting] == [ItemState.WAITING] * REACH
    assert backlog.meant_for(dead.queue, b"destination")
    assert not backlog.meant_for(dead.queue, b"other")
    assert names_in(backlog.read(dead)[0]) == ["dead"]
    with pytest.raises(Busy):
        backlog.take(live)
    assert all(map(backlog.take, [dead, *waiting]))
    assert store.lease(Pick()) is None
    with pytest.raises(Busy):
        SharedBacklog(url).take(dead)
    backlog.remove(waiting[0])
    assert (backlog.take(waiting[0]), backlog.read(waiting[0])) == (False, None)
    backlog.put_back(dead, [replace(batch_of("rest"), offset=1)])
    backlog.close()
    assert [(names_in(batch), reason) for batch, reason in dead_letters_of(store)] == [(["rest"], "HTTP 400")]
    assert len(drain(store, JOINING)) == REACH - 1
