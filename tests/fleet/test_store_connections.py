"""Starting on a shared store that is down, read-only or restricted, and losing idle connections to it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchproc.signals import Signal
from batchproc.stores.contract import StoreError
from batchproc.stores.shared_server import StoreUnavailable, connect
from tests.fleet.servers import PASSWORD, Postgres, Redis
from tests.support.app import eventually
from tests.support.daemon import COMMAND, request_of
from tests.support.service import reserve_port
from tests.support.store_contract import batch_of, drain

pytestmark = pytest.mark.fleet


def failed_start(store):
    """The daemon's exit code and log."""
    command = [*COMMAND, "serve", "--grpc=off", "--admin=off", "--http=127.0.0.1:0", "--store", store]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stderr


def with_user(server, rules):
    """The URL of a new Redis user."""
    with server.client() as client:
        client.execute_command("ACL", "SETUSER", "limited", "on", f">{PASSWORD}", *rules.split())
    return server.url.replace("//:", "//limited:")


def test_a_store_that_is_unreachable_at_the_start_gives_the_exit_code_that_systemd_restarts(own_server):
    with own_server.frozen():
        assert failed_start(own_server.url)[0] == 3
    own_server.crash()
    code, log = failed_start(own_server.url)
    assert (code, "refused" in log) == (3, True)


def test_a_mistake_in_the_stores_url_gives_the_exit_code_that_systemd_does_not_restart(server):
    for url in [
        server.url.replace(PASSWORD, "wrong"),
        server.url.replace(f":{PASSWORD}", ""),
        server.url.rpartition("/")[0] + "/99",
        server.url + "?no_such_parameter=1",
        server.url + "?sslmode=sometimes",
    ]:
        code, log = failed_start(url)
        assert code == 2, log


def test_a_read_only_redis_replica_is_refused_even_if_it_holds_the_store():
    with Redis() as server, server.client() as client, reserve_port() as absent_primary:
        urls = server.url, with_user(server, "~* &* +@all -info")
        connect(server.url).disconnect()
        client.replicaof(*absent_primary.getsockname())
        for url in urls:
            code, log = failed_start(url)
            assert (code, "read-only replica" in log) == (3, True)
            with pytest.raises(StoreUnavailable, match="read-only replica"):
                connect(url, "check")


def test_a_postgres_standby_is_refused_even_if_it_holds_the_store():
    with Postgres() as server:
        connect(server.url).disconnect()
        server.crash()
        (server.folder / "data" / "standby.signal").touch()
        server.ready_line = "ready to accept read-only connections"
        server.start()
        code, log = failed_start(server.url)
        assert (code, "it is a standby" in log) == (3, True)


@pytest.mark.parametrize(("denied", "promise"), [("-info", "everysec"), ("-@dangerous", "is unknown")])
def test_a_daemon_starts_on_a_redis_whose_acl_denies_info(backend, daemons, denied, promise):
    with Redis() as server:
        daemon = daemons("--to", backend.url, store=with_user(server, f"~* &* +@all {denied}"))
        assert daemon.post(request_of(["a"])).status == 200
        backend.wait_for(1)
        daemon.wait_for_log(promise)


def test_without_info_a_redis_that_evicts_is_still_refused():
    with Redis("--maxmemory-policy", "allkeys-lru") as server, pytest.raises(StoreError, match="noeviction"):
        connect(with_user(server, "~* &* +@all -info"))


@pytest.mark.parametrize("rules", ["~* &* +@all -@scripting", "~* &* +@all -@write", "~other* &* +@all"])
def test_a_redis_acl_that_denies_what_the_store_needs_is_a_mistake(rules):
    with Redis() as server:
        connect(server.url).disconnect()
        code, log = failed_start(with_user(server, rules))
        assert code == 2, log


def test_idle_session_timeout_costs_no_client_a_503(backend, daemons):
    with Postgres("--idle_session_timeout=500ms") as server:
        daemon = daemons("--to", backend.url, store=server.url)

        def timeouts():
            return (server.folder / "log").read_text().count("idle-session timeout")

        for _ in range(4):
            wanted = timeouts() + 2
            eventually(lambda wanted=wanted: timeouts() >= wanted)
            assert daemon.post(request_of(["a"])).status == 200
        backend.wait_for(4)
        assert "cannot use" not in "".join(daemon.log)


def test_redis_timeout_costs_no_client_a_503(backend, daemons):
    """The daemon's own polls keep one connection in use, so a pause of Redis has it open more first."""
    with Redis("--timeout", "1") as server, server.client() as client:
        daemon = daemons("--to", backend.url, store=server.url)

        def post_each_signal():
            with ThreadPoolExecutor(len(Signal)) as threads:
                client.client_pause(200)
                return set(
                    threads.map(lambda kind: daemon.post(request_of(["a"], kind), kind).status, Signal)
                )

        assert post_each_signal() == {200}
        opened = {one["id"] for one in client.client_list()}
        eventually(lambda: opened - {one["id"] for one in client.client_list()})
        assert post_each_signal() == {200}
        assert "cannot use" not in "".join(daemon.log)


def close_idle_connections(server):
    """From the server's side, once the store listens for notifications."""
    with server.client() as client:
        if isinstance(server, Redis):
            eventually(lambda: client.client_list("pubsub"))
            client.client_kill_filter(_type="normal", skipme=True)
            client.client_kill_filter(_type="pubsub")
        else:
            listening = "LISTEN|SHOW fsync"  # the last statement of the connection that listens
            idle = "FROM pg_stat_activity WHERE state = 'idle' AND query ~ %s"
            eventually(lambda: client.execute(f"SELECT 1 {idle}", [listening]).fetchall())
            client.execute(f"SELECT pg_terminate_backend(pid, 30000) {idle}", [f"{listening}|perform"])


def test_connections_that_the_server_closes_are_replaced_without_a_failure(own_server, join, caplog):
    store = join(own_server.url)
    for name in "abcde":
        close_idle_connections(own_server)
        store.put(batch_of(name))
    assert drain(store) == list("abcde")
    assert "cannot use" not in caplog.text
