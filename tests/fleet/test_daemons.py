import collections
import contextlib
import http.client
import itertools
import json
import signal
import subprocess
import threading
import time
from functools import partial

import pytest

from batchproc.cli.selection import open_backlog
from batchproc.signals import Signal
from batchproc.stores.backlog import ItemState
from batchproc.stores.contract import Pick
from tests.fleet.servers import PASSWORD, Redis
from tests.support.app import eventually
from tests.support.backend import Reply
from tests.support.daemon import COMMAND, request_of
from tests.support.store_contract import batch_of

pytestmark = pytest.mark.fleet

SHORT_LEASES = ("--export-timeout-millis=3000", "--lease-margin-millis=2000")


def stored(url):
    with contextlib.closing(open_backlog(url)) as backlog:
        return list(backlog.items())


def command(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert PASSWORD not in done.stdout + done.stderr
    return done.stdout


def test_a_stop_hands_its_leases_to_another_daemon_at_once(url, backend, daemons):
    flags = (
        "--to",
        backend.url,
        "--forward-header=x-tenant",
        "--export-timeout-millis=600000",
        "--max-attempts=1",
    )
    leaving = daemons(*flags, "--drain-millis=2000", store=url)
    backend.hold()
    assert leaving.post(request_of(["a"]), headers={"x-tenant": "blue"}).status == 200
    backend.wait_for_requests(1)
    staying = daemons(*flags, store=url)
    assert leaving.stop() == 0
    backend.wait_for_requests(2)
    backend.release()
    assert backend.requests[1].headers["x-tenant"] == "blue"
    stats = staying.wait_for_stats(lambda stats: stats["exported"] == 1)
    assert (stats["received"], stats["recovered"], stats["pending"]) == (0, 1, 0)
    assert PASSWORD not in "".join(staying.log) + json.dumps(staying.status()) + str(
        staying.get("/metrics").body
    )


def test_a_backlog_of_tiny_requests_is_delivered_in_few(url, backend, daemons):
    backend.reply = lambda _: Reply.unavailable()
    daemon = daemons("--to", backend.url, store=url)
    names = [str(number) for number in range(200)]
    assert {daemon.post(request_of([name])).status for name in names} == {200}
    backend.reply = None
    backend.wait_for(200)
    assert sorted(backend.names) == sorted(names)
    assert sum(request.accepted for request in backend.requests) < 50


def test_metrics_stay_in_order_across_daemons_and_failures(url, backend, daemons):
    attempts = itertools.count()
    backend.reply = lambda _: Reply.unavailable() if next(attempts) % 5 == 1 else None
    fleet = [daemons("--to", backend.url, "--max-export-batch-size=3", store=url) for _ in range(2)]
    names = [str(number) for number in range(60)]
    for number in range(0, 60, 2):
        request = request_of(names[number : number + 2], Signal.METRICS)
        assert fleet[number // 2 % 2].post(request, Signal.METRICS).status == 200
    backend.wait_for(60)
    assert backend.names == names


def test_a_batch_that_keeps_killing_its_holders_is_dead_lettered_and_can_be_replayed(
    url, backend, daemons, join
):
    backend.reply = lambda _: Reply.unavailable()
    daemon = daemons("--to", backend.url, "--backlog-name=main", store=url)
    assert daemon.post(request_of(["poison"])).status == 200
    assert daemon.stop() == 0
    victim = join(url, identity=b"named:main", lease_seconds=0.01)
    for _ in range(5):
        eventually(lambda: victim.lease(Pick()))
    backend.reply = None
    daemon.start()
    daemon.wait_for_stats(lambda stats: stats["dead_lettered"] == 1)
    assert ([item.state for item in stored(url)], backend.names) == ([ItemState.DEAD], [])
    assert "5 daemons in a row died" in command("spool", "show", url, "--json")
    assert "traces-" in command("spool", "list", url, "--json")
    command("spool", "replay", url, "--state=dead", "--to", backend.url, "--backlog-name=main")
    assert (stored(url), backend.names) == ([], ["poison"])


def test_an_idle_daemon_reports_the_shared_backlog_until_it_is_purged(url, backend, daemons, join):
    backend.reply = lambda _: Reply.unavailable(retry_after=600)
    daemon = daemons("--to", backend.url, "--backlog-name=main", store=url)
    batch = batch_of("a")
    join(url, identity=b"named:main").put(batch)
    daemon.wait_for_stats(lambda stats: stats["handed_over"] and stats["backlog_bytes"] == batch.size)
    command("spool", "purge", url, "--state=waiting", "--yes")
    daemon.wait_for_stats(lambda stats: stats["backlog_bytes"] == 0)


def test_a_full_store_refuses_and_keeps_all_that_it_acknowledged(url, backend, daemons):
    backend.reply = lambda _: Reply.unavailable()
    daemon = daemons("--to", backend.url, "--max-spool-bytes=200k", store=url)
    statuses = {str(n): daemon.post(request_of([str(n)], padding=10_000)).status for n in range(30)}
    accepted = [name for name, status in statuses.items() if status == 200]
    assert set(statuses.values()) == {200, 503}
    backend.reply = None
    backend.wait_for(len(accepted))
    assert sorted(backend.names) == sorted(accepted)


def test_a_hung_store_gets_clients_a_retryable_answer_and_does_not_hold_up_a_stop(
    own_server, backend, daemons
):
    daemon = daemons("--to", backend.url, store=own_server.url)
    with own_server.frozen():
        response = daemon.post(request_of(["a"]))
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert daemon.stop() == 0


def test_check_tries_the_store_and_shows_no_password(server, url):
    assert json.loads(command("check", "--json", "--store", url))["store"]["ok"]
    wrong = server.url.replace(PASSWORD, "zebra")
    for store, code in [(wrong, 3), (f"{url}&password=a@zebra", 3), ("host=db password=zebra", 2)]:
        done = subprocess.run([*COMMAND, "check", "--store", store], capture_output=True, text=True)
        assert (done.returncode, "zebra" in done.stdout + done.stderr) == (code, False)


def test_a_daemon_refuses_to_start_on_a_redis_that_evicts(daemons):
    with (
        Redis("--maxmemory-policy", "allkeys-lru") as server,
        pytest.raises(AssertionError, match="set it to noeviction"),
    ):
        daemons(store=server.url)


class Clients:
    """One for each daemon. A request is sent once, so that every duplicate is the fleet's own."""

    SPANS, MOST = 10, 5000

    def __init__(self, fleet):
        self.acknowledged = []
        self._numbers = itertools.count()
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._send, args=(daemon,)) for daemon in fleet]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _send(self, daemon):
        while not self._done.wait(0.03) and (number := next(self._numbers)) < self.MOST:
            names = [f"{number}.{index}" for index in range(self.SPANS)]
            with contextlib.suppress(OSError, http.client.HTTPException):
                if daemon.post(request_of(names)).status == 200:
                    self.acknowledged += names

    def progress(self, requests=15):
        goal = len(self.acknowledged) + requests * self.SPANS
        eventually(lambda: len(self.acknowledged) >= goal, 60)


@pytest.mark.timeout(300)
def test_three_daemons_deliver_every_acknowledged_span_through_every_fault(own_server, backend, daemons):
    workers, batch = 2, 50
    flags = ("--to", backend.url, *SHORT_LEASES, f"--workers={workers}", f"--max-export-batch-size={batch}")
    fleet = [daemons(*flags, store=own_server.url) for _ in range(3)]
    gate = threading.Event()
    gate.set()
    arrived = collections.Counter()
    mutex = threading.Lock()

    def answer(request):
        gate.wait(60)
        if time.monotonic() > request.time + 1:  # its sender may have given up, which is no fault of ours
            return Reply.unavailable()
        with mutex:
            arrived.update(request.names)

    backend.reply = answer

    def while_it_holds_a_lease(daemon, how):
        gate.clear()
        daemon.wait_for_stats(lambda stats: stats["in_flight"])
        daemon.process.send_signal(how)
        gate.set()

    def wait_for_all_so_far():
        for name in clients.acknowledged[:]:
            eventually(partial(arrived.get, name), 60)

    with Clients(fleet) as clients:
        clients.progress()
        while_it_holds_a_lease(fleet[0], signal.SIGKILL)
        fleet[0].wait()
        fleet[0].start()

        while_it_holds_a_lease(fleet[1], signal.SIGSTOP)
        try:
            held = {item.id for item in stored(own_server.url)}
            eventually(lambda: held.isdisjoint(item.id for item in stored(own_server.url)), 60)
        finally:
            fleet[1].process.send_signal(signal.SIGCONT)

        for daemon in fleet:
            assert daemon.stop() == 0
            daemon.start()
            clients.progress()

        own_server.crash()
        for daemon in fleet:
            daemon.wait_for_log("cannot use")
        own_server.start()
        clients.progress()

        backend.stop()
        clients.progress(60)
        backend.start()
        wait_for_all_so_far()

    wait_for_all_so_far()
    eventually(lambda: not stored(own_server.url), 60)
    duplicates = sum(count - 1 for count in arrived.values())
    print(f"{len(clients.acknowledged)} spans acknowledged, {duplicates} duplicates")
    # A fault can repeat only what was in flight. The two held backends and the two outages reach all three.
    assert duplicates <= 4 * len(fleet) * workers * batch
    assert duplicates < len(clients.acknowledged) / 2
