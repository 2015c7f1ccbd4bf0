"""Which destination gets what, and that none holds up another without need."""

import json
import signal

import pytest

from batchproc.signals import Signal
from tests.cli.running import run
from tests.support.app import eventually
from tests.support.backend import Backend
from tests.support.daemon import Daemon, request_of

LIMITS = {None: ("--max-spool-bytes", "16MiB"), "memory": ("--max-memory-bytes", "2MiB")}  # by store


@pytest.fixture
def other():
    with Backend() as server:
        yield server


def configured(folder, *tables, flags=(), **options):
    lines = [
        f"{key} = {json.dumps(value)}" if key else "[[to]]"
        for one in tables
        for key, value in [(0, 0), *one.items()]
    ]
    (folder / "config.toml").write_text("\n".join(lines))
    return Daemon(folder, "--config", folder / "config.toml", *flags, **options)


def fill(daemon, kind):
    """Returns how many bytes it took before it refused."""
    request = request_of(["filler"], kind, padding=100_000)
    for count in range(1000):
        if (status := daemon.post(request, kind).status) != 200:
            assert status == 503
            return count * len(request)
    raise AssertionError("it never filled")


def test_each_signal_goes_to_its_own_destinations_and_one_with_none_is_refused(tmp_path, backend, other):
    exact = {"endpoint": f"{other.url}/ingest/logs/?a=b", "signals": "Logs", "exact_url": True}
    with configured(tmp_path, {"endpoint": backend.url, "signals": ["traces"]}, exact) as daemon:
        for kind in (Signal.TRACES, Signal.LOGS):
            assert daemon.post(request_of([kind.label], kind), kind).status == 200
        metrics = request_of(["metrics"], Signal.METRICS)
        assert (refused := daemon.post(metrics, Signal.METRICS)).status == 404
        assert b"no destination takes metrics" in refused.body
        assert daemon.export(metrics, Signal.METRICS).code().name == "UNIMPLEMENTED"
        assert daemon.stop() == 0
    assert (backend.names, other.names, other.requests[0].path) == (["traces"], ["logs"], "/ingest/logs/?a=b")


def test_the_flags_do_the_same_and_check_tries_only_those_signals(tmp_path, backend):
    flags = "--to", f"{backend.url}/spans", "--signals", "traces", "--exact-url"
    assert run("check", *flags, "--store", tmp_path).code == 0
    assert [request.path for request in backend.requests] == ["/spans"]
    assert "an exact URL takes one signal" in run("check", *flags[:2], "--exact-url").words


def test_one_url_may_have_different_headers_for_each_signal_but_may_not_repeat(tmp_path, backend):
    tables = [
        {"endpoint": backend.url, "signals": [name], "header": [f"x-set={name}"]}
        for name in ("traces", "logs")
    ]
    with configured(tmp_path, *tables) as daemon:
        daemon.post(request_of(["log"], Signal.LOGS), Signal.LOGS)
        backend.wait_for(1)
    assert backend.requests[0].headers["x-set"] == "logs"
    configured(tmp_path, {"endpoint": backend.url}, {"endpoint": backend.url, "signals": "logs"})
    assert "repeats a destination" in run("check", "--config", tmp_path / "config.toml").words


@pytest.mark.parametrize("store", [None, "memory"])
def test_a_full_queue_of_logs_never_refuses_traces(tmp_path, backend, other, store):
    other.stop()
    tables = {"endpoint": backend.url, "signals": "traces"}, {"endpoint": other.url, "signals": "logs"}
    with configured(tmp_path, *tables, flags=LIMITS[store], store=store) as daemon:
        assert fill(daemon, Signal.LOGS) > (1 << 20 if store else 7 << 20)
        assert daemon.post(request_of(["largest"], padding=2_900_000)).status == 200
        daemon.wait_for_stats(lambda stats: stats["exported"] and not stats["backlog_bytes"])
        for _ in range(20):
            assert daemon.post(request_of(["span"], padding=50_000)).status == 200
        backend.wait_for(21)
        backend.stop()
        assert fill(daemon, Signal.TRACES) > (1 << 20 if store else 2 << 20)


@pytest.mark.parametrize("store", [None, "memory"])
def test_a_best_effort_destination_sheds_and_counts_and_holds_up_nobody(tmp_path, backend, other, store):
    other.stop()
    tables = {"endpoint": backend.url}, {"endpoint": other.url, "best_effort": True}
    with configured(tmp_path, *tables, flags=LIMITS[store], store=store) as daemon:
        for number in range(200):
            assert daemon.post(request_of(["span"], padding=100_000)).status == 200
            backend.wait_for(number - 5)
        backend.wait_for(200)
        stats = daemon.stats(destination=1)
        assert stats["received"] == 200 == stats["dropped"]["queue_full"] + stats["pending"]
        assert 0 < stats["backlog_bytes"] <= 2 << 20
        other.start()
        other.wait_for(stats["pending"])
        assert daemon.stop() == 0


def test_the_backlog_of_a_former_destination_blocks_nothing_and_status_shows_it(tmp_path, backend, other):
    other.stop(), backend.stop()
    with Daemon(tmp_path, "--to", other.url, "--signals", "traces", *LIMITS[None]) as daemon:
        left = fill(daemon, Signal.TRACES)
        daemon.stop(signal.SIGKILL)
        daemon.flags[1] = backend.url
        daemon.start()
        eventually(lambda: daemon.post(request_of(["first"], padding=4 << 20)).status == 200)
        taken = []  # it also refuses for a moment if writing out lags
        eventually(lambda: taken.append(fill(daemon, Signal.TRACES)) or sum(taken) > left - (6 << 20) > 0)
        (stranded,) = daemon.status()["stranded"]
        assert (stranded["endpoint"], stranded["records"]) == (f"{other.url}/v1/traces", left // 100_000)
        shown = run("status", "--admin", daemon.address("admin")).words
        assert f"{other.url}/v1/traces, no longer a destination: batchproc spool replay" in shown
