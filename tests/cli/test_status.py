import json
import signal

from tests.cli.running import HOSTILE, assert_plain, finish, run, start, to
from tests.support.backend import Reply
from tests.support.daemon import Daemon, request_of


def status(daemon, *arguments):
    return "status", "--admin", daemon.address("admin"), "--interval-millis", 50, *arguments


def test_counts_drops_and_the_last_error_are_shown_as_text(backend, tmp_path):
    backend.reply = lambda _: Reply.partial(1, HOSTILE)
    with Daemon(tmp_path, *to(backend)) as daemon:
        daemon.post(request_of("abc"))
        daemon.post(b"not protobuf")
        daemon.wait_for_stats(lambda stats: stats["exported"] == 2)
        result = run(*status(daemon))
    assert result.code == 0
    assert "traces 0 0 2 0 0 B - 0 1" in result.words
    assert "traces dropped 1: rejected" in result.out
    assert "refused 1 request" in result.out
    assert_plain(result)


def test_a_backlog_that_is_not_moving_is_a_failure(backend, tmp_path):
    backend.reply = lambda _: Reply.unavailable(retry_after=600)
    with Daemon(tmp_path, *to(backend)) as daemon:
        daemon.post(request_of("abc"))
        daemon.wait_for_stats(lambda stats: stats["retried"] and stats["backlog_age_millis"] > 1000)
        result = run(*status(daemon, "--json"))
    assert result.code == 1
    assert [one["signal"] for one in result.json["pipelines"] if one["failing"]] == ["traces"]


def test_a_quiet_daemon_is_failing_from_a_refusal_until_the_next_delivery(backend, tmp_path):
    backend.reply = lambda _: Reply.bad_request()
    with Daemon(tmp_path, *to(backend), "--max-attempts=1") as daemon:
        daemon.post(request_of("a"))
        daemon.wait_for_stats(lambda stats: stats["dead_lettered"])
        assert run(*status(daemon)).code == 1
        backend.reply = lambda _: None
        daemon.post(request_of("b"))
        daemon.wait_for_stats(lambda stats: stats["exported"])
        assert run(*status(daemon)).code == 0


def test_watching_gives_rates_and_carries_on_through_a_restart(backend, tmp_path):
    with Daemon(tmp_path, *to(backend)) as daemon:
        process = start(*status(daemon, "--watch", "--json"))
        try:
            reports = map(json.loads, process.stdout)
            first = next(reports)
            daemon.post(request_of("abc"))
            before, after = first, next(reports)
            while not after["pipelines"][0]["stats"]["received"]:
                before, after = after, next(reports)
            rate = round(3 / (after["uptime_seconds"] - before["uptime_seconds"]), 1)
            assert after["pipelines"][0]["per_second"]["received"] == rate
            daemon.stop()
            assert any("error" in report for report in reports)
            daemon.start()
            assert next(report for report in reports if report["healthy"])["pid"] != first["pid"]
        finally:
            process.send_signal(signal.SIGINT)
            result = finish(process)
    assert result.code == 0


def test_a_port_with_no_daemon_is_explained(backend):
    address = backend.url.removeprefix("http://")
    other = run("status", "--admin", address)
    backend.stop()
    closed = run("status", "--admin", address)
    assert (other.code, closed.code) == (3, 3)
    assert "is not a batchproc daemon's admin port" in other.err
    assert "no daemon answers" in closed.err
