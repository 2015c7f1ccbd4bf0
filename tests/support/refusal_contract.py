"""What a daemon does about a backend's refusals, on any store.

Subclass `RefusalContract`, and give it a `start` fixture: a function that starts a daemon with the flags that
it is given, on one store for the whole test.
"""

import collections
import re
import signal

import pytest

from batchproc.signals import Signal
from tests.cli.running import numbered, stored
from tests.support.app import eventually
from tests.support.backend import Reply, refusing
from tests.support.daemon import request_of


def post_while_held(daemon, backend, kind, requests):
    """Have the daemon take the requests while its workers are busy, so that it merges them."""
    backend.hold()
    assert daemon.post(request_of(["first"], kind), kind).status == 200
    backend.wait_for_requests(1)
    for request in requests:
        assert daemon.post(request, kind).status == 200
    backend.release()


class RefusalContract:
    @pytest.mark.parametrize("reply", [Reply.unauthorized(), Reply(404), Reply.bad_request()], ids=str)
    def test_all_arrives_once_a_backend_that_refused_everything_recovers(self, start, backend, reply):
        backend.reply = lambda _: reply
        daemon = start("--to", backend.url, "--schedule-delay-millis=0")
        for number in range(30):
            assert daemon.post(request_of(numbered(number, 50), service=f"s{number % 3}")).status == 200
        backend.wait_for_requests(8)
        assert daemon.stats()["dead_lettered"] == 0
        backend.reply = None
        backend.wait_for(1500)
        assert collections.Counter(backend.names).most_common(1)[0][1] == 1

    def test_three_clients_within_a_limit_on_points_all_arrive_though_merged(self, start, backend):
        backend.reply = lambda request: Reply.bad_request() if len(request.records) > 200 else None
        daemon = start("--to", backend.url)
        requests = [request_of(numbered(name, 150), Signal.METRICS, service=name) for name in "abc"]
        post_while_held(daemon, backend, Signal.METRICS, requests)
        backend.wait_for(451)
        assert any(len(request.records) > 200 for request in backend.requests)

    def test_one_client_s_bad_point_costs_the_others_in_its_batch_nothing(self, start, backend):
        backend.reply = refusing("c4-0")
        daemon = start("--to", backend.url)
        requests = [request_of(numbered(f"c{n}", 10), Signal.METRICS, service=f"c{n}") for n in range(10)]
        post_while_held(daemon, backend, Signal.METRICS, requests)
        backend.wait_for(100)
        assert (
            daemon.wait_for_stats(lambda stats: stats["dead_lettered"], Signal.METRICS)["dead_lettered"] == 1
        )
        sent = collections.Counter(name for request in backend.requests for name in request.names)
        assert max(times for name, times in sent.items() if not name.startswith("c4")) == 2

    def test_no_series_repeats_in_a_request_and_different_clients_still_merge(self, start, backend):
        daemon = start("--to", backend.url)
        requests = [request_of([name], Signal.METRICS, service=name) for _ in range(5) for name in "abc"]
        post_while_held(daemon, backend, Signal.METRICS, requests)
        backend.wait_for(16)
        assert all(len(set(request.names)) == len(request.names) for request in backend.requests)
        assert len(backend.requests) < 16

    def test_logs_drain_oldest_first_whatever_their_severity(self, start, backend):
        backend.stop()
        daemon = start("--to", backend.url, "--schedule-delay-millis=0", "--max-export-batch-size=2")
        names = numbered("log", 60)
        for number, name in enumerate(names):
            request = request_of([name], Signal.LOGS, severity=(9, 5, 17)[number % 3])
            assert daemon.post(request, Signal.LOGS).status == 200
        backend.start()
        backend.wait_for(60)
        assert backend.names == names

    @pytest.mark.parametrize("source", ["tenant", "service"])
    def test_one_throttled_source_holds_up_no_other_and_loses_nothing(self, start, backend, source):
        def throttle(request):
            return Reply.throttled(3) if any(name.startswith("slow") for name in request.names) else None

        backend.reply = throttle
        daemon = start("--to", backend.url, "--forward-header=x-org", "--schedule-delay-millis=5")
        for number in range(20):
            for name in ("slow", "quick"):
                request = request_of(
                    [f"{name}-{number:02}"], Signal.LOGS, service=source == "service" and name
                )
                assert (
                    daemon.post(request, Signal.LOGS, {"x-org": name} if source == "tenant" else {}).status
                    == 200
                )
            backend.wait_for(number + 1)
        # Had each of the other's requests waited for a pause, there would be a refusal for each.
        assert sum(not request.accepted for request in backend.requests) < 10
        backend.reply = None
        backend.wait_for(40)
        assert [name for name in backend.names if "slow" in name] == [f"slow-{n:02}" for n in range(20)]

    def test_a_throttled_tenant_leaves_room_in_the_store_for_the_others(self, start, backend):
        backend.reply = lambda request: Reply.throttled() if request.headers["x-org"] == "slow" else None
        limits = ("--max-spool-bytes=8MiB", "--max-memory-bytes=8MiB", "--schedule-delay-millis=0")
        daemon = start("--to", backend.url, "--forward-header=x-org", *limits)

        def post(tenant):
            return daemon.post(request_of([tenant], padding=100_000), headers={"x-org": tenant}).status

        for count in range(1, 100):
            assert post("quick") == 200
            backend.wait_for(count)
            if post("slow") == 503:
                break
        assert 20 < count < 70
        assert [post("quick") for _ in range(5)] == [200] * 5


class LastingRefusalContract(RefusalContract):
    """For a store that outlives the daemon."""

    def test_a_new_key_under_the_same_backlog_name_gets_all_that_the_old_one_could_not_send(
        self, start, backend
    ):
        backend.reply = lambda request: None if request.headers["key"] == "new" else Reply.unauthorized()
        flags = ("--to", backend.url, "--backlog-name=main")
        old = start(*flags, "--header=key=old")
        for number in range(10):
            assert old.post(request_of(numbered(number, 20))).status == 200
        eventually(lambda: "The key is probably wrong" in "".join(old.log))
        assert old.stop() == 0
        start(*flags, "--header=key=new")
        backend.wait_for(200)
        assert len(set(backend.names)) == 200

    def test_a_dead_letter_over_an_eighth_of_the_store_is_kept(self, start, backend):
        backend.reply = refusing("large")
        daemon = start("--to", backend.url, "--max-spool-bytes=16MiB")
        assert daemon.post(request_of(["fine"])).status == 200
        assert daemon.post(request_of(["large"], padding=2_500_000)).status == 200
        daemon.wait_for_stats(lambda stats: stats["dead_lettered"])
        assert daemon.stop() == 0
        assert stored(daemon.store) == {"dead": 1}

    def test_a_dead_letter_that_gives_way_is_logged_counted_and_in_the_exit_code(self, start, backend):
        backend.reply = refusing("large")
        daemon = start("--to", backend.url, "--max-spool-bytes=4MiB", "--drain-millis=300")
        assert daemon.post(request_of(["fine"])).status == 200
        assert daemon.post(request_of(["large"], padding=1_000_000)).status == 200
        daemon.wait_for_stats(lambda stats: stats["dead_lettered"])
        backend.stop()
        while daemon.post(request_of(["live"], padding=100_000)).status == 200:
            pass
        daemon.wait_for_stats(lambda stats: stats["dead_letters_discarded"] == 1)
        eventually(lambda: "lost 1 dead-lettered record" in "".join(daemon.log))
        assert daemon.stop() == 1

    def test_the_gauge_counts_the_stored_dead_letters(self, start, backend):
        backend.reply = lambda _: Reply.bad_request()
        daemon = start("--to", backend.url, "--max-attempts=1", "--signals=traces")
        daemon.post(request_of("abc"))
        eventually(lambda: re.search(rb"store_dead_letters\{.*\} 3.0", daemon.get("/metrics").body))

    def test_a_destination_that_a_reload_removes_is_given_its_backlog(self, start, backend, tmp_path):
        (config := tmp_path / "config.toml").write_text(f'to = "{backend.url}"')
        daemon = start("--config", config, "--drain-millis=1m", "--max-export-batch-size=1", "--workers=1")
        backend.hold()
        for name in "abcde":
            assert daemon.post(request_of([name])).status == 200
        config.write_text('to = "-"')
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_for_log("no longer sending logs")
        backend.release()
        assert "INFO" in daemon.wait_for_log("no longer sending traces")
        assert sorted(backend.names) == list("abcde")
