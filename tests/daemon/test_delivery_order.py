"""The order in which the daemon delivers, and that one destination or tenant holds up no other."""

import signal
import time

import pytest

from batchproc.signals import Signal
from tests.daemon.test_durability import QUICK, post_until_taken
from tests.support.backend import Backend, Reply
from tests.support.daemon import request_of


@pytest.mark.parametrize(
    ("limit", "padding"), [("--max-batch-bytes=64KiB", 40_000), ("--max-export-batch-size=1", 0)]
)
def test_after_an_outage_a_new_error_span_overtakes_the_backlog(serve, backend, limit, padding):
    backend.stop()
    daemon = serve("--to", backend.url, "--workers", 1, limit, *QUICK)
    assert daemon.post(request_of([f"old {n}" for n in range(100)], padding=padding)).status == 200
    daemon.wait_for_stats(lambda stats: stats["retried"])
    backend.reply = lambda _: time.sleep(0 if "error" in backend.names else 0.2)
    backend.start()
    assert daemon.post(request_of(["error"], severity=17)).status == 200
    backend.wait_for(101)
    assert backend.names.index("error") < 80


def test_points_of_a_metric_leave_in_order_through_an_outage_and_a_crash(serve, backend):
    backend.stop()
    daemon = serve("--to", backend.url, "--max-export-batch-size", 3, *QUICK)
    for n in range(40):
        assert daemon.post(request_of([str(n)], Signal.METRICS), Signal.METRICS).status == 200
        if n == 19:
            daemon.stop(signal.SIGKILL)
            daemon.start()
    backend.start()
    daemon.wait_for_stats(lambda stats: stats["pending"] == 0, Signal.METRICS)
    assert list(dict.fromkeys(backend.names)) == [str(n) for n in range(40)]


def test_a_slow_destination_holds_up_no_other(serve, backend):
    with Backend() as slow:
        slow.hold()
        daemon = serve("--to", slow.url, "--to", backend.url, "--max-memory-bytes", "1MiB", *QUICK)
        for n in range(30):
            post_until_taken(daemon, request_of([str(n)], padding=100_000))
        backend.wait_for(30)
        assert slow.names == []
        slow.release()
        slow.wait_for(30)
        assert sorted(slow.names) == sorted(backend.names)


def test_a_throttled_tenant_holds_up_no_other(serve, backend):
    backend.reply = lambda request: Reply.throttled(600) if request.headers["x-org"] == "loud" else None
    daemon = serve("--to", backend.url, "--forward-header", "x-org", *QUICK)
    assert daemon.post(request_of(["loud"]), headers={"x-org": "loud"}).status == 200
    daemon.wait_for_stats(lambda stats: stats["retried"])
    assert daemon.post(request_of(["quiet"]), headers={"x-org": "quiet"}).status == 200
    backend.wait_for(1)
    assert [request.names for request in backend.requests] == [["loud"], ["quiet"]]


def test_a_request_far_over_the_batch_cap_arrives_in_order_in_full_batches(serve, backend):
    names = [str(number) for number in range(1003)]
    daemon = serve("--to", backend.url, "--max-export-batch-size", "10", "--workers", "1", *QUICK)
    assert daemon.post(request_of(names)).status == 200
    backend.wait_for(len(names))
    assert backend.names == names
    assert [len(request.names) for request in backend.requests] == [10] * 100 + [3]
