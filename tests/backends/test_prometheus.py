"""Prometheus refuses a sample that is older than its series' newest, and rolls back the whole request."""

import json
import time

import pytest

from batchproc.otlp.requests import request_type
from batchproc.signals import Signal
from tests.backends.checks import assert_stored_once, wait_for_refusals
from tests.backends.senders import DEADLINE, Relay
from tests.backends.servers import METRIC
from tests.cli.running import run
from tests.support.app import eventually

pytestmark = [pytest.mark.backends, pytest.mark.timeout(300)]

METRICS = Signal.METRICS


@pytest.fixture
def protocol():
    return "http/protobuf"


@pytest.fixture
def signals():
    return [METRICS]


@pytest.fixture
def prometheus(nginx):
    return nginx.backends[METRICS]


def collection(service, values, *, seconds=0, first_slot=0):
    """A serialized request with one series for each value, timed *seconds* from now."""
    when = time.time_ns() + seconds * 10**9
    points = [
        {
            "as_int": value,
            "time_unix_nano": when,
            "attributes": [{"key": "slot", "value": {"int_value": slot}}],
        }
        for slot, value in enumerate(values, first_slot)
    ]
    resource = {"attributes": [{"key": "service.name", "value": {"string_value": service}}]}
    scope = {"metrics": [{"name": METRIC, "gauge": {"data_points": points}}]}
    fields = {"resource_metrics": [{"resource": resource, "scope_metrics": [scope]}]}
    return request_type(METRICS)(**fields).SerializeToString()


def keep_sending(send, until):
    """Call *send* four times a second. Data is judged bad only once the backend has accepted other data."""
    deadline = time.monotonic() + DEADLINE
    while not until():
        assert time.monotonic() < deadline, "nothing became a dead letter"
        send()
        time.sleep(0.25)


def dead_values(store):
    result = run("spool", "show", store, "--state", "dead", "--otlp")
    return [
        int(point["asInt"])
        for line in result.out.splitlines()
        for resource in json.loads(line)["resourceMetrics"]
        for scope in resource["scopeMetrics"]
        for metric in scope["metrics"]
        for point in metric["gauge"]["dataPoints"]
    ]


@pytest.mark.parametrize("place", [4, 9], ids=["in the middle", "last"])
def test_one_clients_late_point_costs_nine_other_clients_nothing(tmp_path, running, nginx, prometheus, place):
    # The long delay keeps the ten requests in one batch on a busy machine.
    daemon = running(Relay(tmp_path / "daemon", nginx, "http/protobuf", "--schedule-delay-millis", 3000))
    prometheus.write(collection("late", [-1]))
    requests = [collection(f"good-{n}", range(n * 10, n * 10 + 10)) for n in range(9)]
    requests.insert(place, collection("late", [-2], seconds=-60))

    def post(request):
        assert daemon.post(request, METRICS).status == 200

    for request in requests:
        post(request)
    assert eventually(lambda: nginx.statuses(METRICS))[0] == 400, "the requests were not merged"
    keep_sending(lambda: post(collection("other", [-3])), lambda: daemon.stats(METRICS)["dead_lettered"])
    stats = daemon.wait_for_stats(lambda stats: not stats["pending"], METRICS, timeout=DEADLINE)

    assert sorted(value for value in prometheus.stored() if value >= 0) == list(range(90))
    assert prometheus.stored(job="late") == [-1]
    assert (stats["dead_lettered"], stats["dropped"]) == (1, {})
    assert dead_values(daemon.store) == [-2]


def test_one_late_point_in_an_application_costs_at_most_its_collection(library, prometheus, default_spool):
    library.send(9)
    library.flush()
    # Only the next collection has a tenth point, and Prometheus already holds a newer one for that series.
    prometheus.write(collection("test", [-1], seconds=500, first_slot=9))
    library.send(10)
    keep_sending(lambda: library.send(9), lambda: library.stats(METRICS)["dead_lettered"])
    library.send(9)
    stats = library.settle(METRICS)

    dead = eventually(lambda: dead_values(default_spool))
    assert 18 in dead
    assert set(dead) <= set(range(9, 19))
    assert sorted(prometheus.stored() + dead) == list(range(library.sent))
    assert (stats["dead_lettered"], stats["dropped"]) == (len(dead), {})


def test_a_backlog_of_many_collections_arrives_complete_and_in_order(sender, nginx, prometheus):
    prometheus.stop()
    for _ in range(300):
        sender.send(10)
    wait_for_refusals(sender, nginx, 502)
    prometheus.start()
    for _ in range(20):
        sender.send(10)

    assert_stored_once(sender, nginx)
    assert sorted(prometheus.series()) == [list(range(slot, sender.sent, 10)) for slot in range(10)]
