"""An application against backends that refuse as real ones do, with default settings."""

import itertools
import threading
import time

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

from batchproc import MetricExporter
from batchproc._native import Notifier, Ring
from batchproc.stores.contract import Priority
from tests.support.app import eventually
from tests.support.backend import Reply, refusing
from tests.support.logs import LogApp, needs_logs

pytestmark = pytest.mark.native

OUTAGES = {
    "expired key": Reply.unauthorized(),
    "no route": Reply(404, "UNIMPLEMENTED"),
    "gateway": Reply(522, "UNKNOWN"),
    "crash": Reply(500, "INTERNAL"),
    "redirect": Reply(302, "PERMISSION_DENIED"),
    "ingestion blocked": Reply(260, "UNKNOWN"),
    "bad key as bad request": Reply.bad_request("API key not valid"),
}


def accepted_requests(backend):
    return [request for request in backend.requests if request.accepted and request.records]


@pytest.mark.parametrize("reply", OUTAGES.values(), ids=OUTAGES)
def test_a_destination_that_refuses_everything_keeps_its_backlog_and_gets_small_probes(
    app, each_backend, reply
):
    one = app(each_backend.destination(), max_export_batch_size=100, workers=2)
    one.end("before")
    assert one.flush()
    each_backend.reply = lambda _: reply
    names = one.burst(2000)
    each_backend.wait_for_requests(8)
    assert (one.stats().exported, one.stats().pending) == (1, 2000)
    assert max(len(request.records) for request in each_backend.requests[6:8]) <= 1
    each_backend.reply = None
    each_backend.wait_for(2001)
    assert sorted(each_backend.names) == sorted(["before", *names])


def test_the_log_tells_when_an_outage_began_its_likely_cause_and_when_it_ended(app, backend, caplog):
    backend.reply = lambda _: Reply(404)
    one = app(backend.destination(), schedule_delay_millis=0)
    one.end()
    line = eventually(lambda: caplog.text)
    assert "HTTP 404" in line and "path" in line and f"began at {time.strftime('%Y', time.gmtime())}" in line
    backend.reply = None
    eventually(lambda: "recovered at" in caplog.text)


def test_a_wrong_key_is_named_at_exit_and_its_data_is_sent_by_the_next_run(app, backend, caplog):
    backend.reply = lambda _: Reply.unauthorized()
    first = app(backend.destination())
    names = first.burst(5)
    first.shutdown()
    assert first.stats().handed_over == 5
    eventually(lambda: "kept 5 undelivered spans" in caplog.text)
    assert "The key is probably wrong" in caplog.messages[-1]
    backend.reply = None
    app(backend.destination()).end("next")
    backend.wait_for(5)
    assert set(backend.names) >= set(names)


@needs_logs
def test_a_batch_that_we_grew_past_a_limit_given_as_400_arrives(closing, backend):
    backend.reply = lambda request: Reply.bad_request("nope") if len(request.body) > 1 << 20 else None
    one = closing(LogApp(backend.destination()))
    backend.hold()
    bodies = [f"{number:4}" + "x" * 1500 for number in range(6000)]
    for body in bodies:
        one.emit(body)
    backend.release()
    assert one.flush()
    assert sorted(backend.names) == bodies
    assert not all(request.accepted for request in backend.requests)


@pytest.mark.parametrize(
    "reply", [Reply(429, "OUT_OF_RANGE"), Reply(500, "RESOURCE_EXHAUSTED"), Reply.throttled(0.01)], ids=str
)
def test_a_size_limit_is_learnt_whatever_the_code(app, each_backend, reply):
    each_backend.reply = lambda request: reply if len(request.body) > 50_000 else None
    one = app(each_backend.destination())
    names = one.burst(300, size=500)
    assert one.flush()
    assert sorted(each_backend.names) == sorted(names)


def test_a_large_span_outlasts_a_rate_limit_that_gives_no_delay(app, each_backend):
    one = app(each_backend.destination(), schedule_delay_millis=0)
    limit = Reply(429, "RESOURCE_EXHAUSTED", "ingestion rate limit exceeded")
    each_backend.reply = refusing("large", reply=limit)
    one.end("large", size=70_000)
    eventually(lambda: one.end("small") or one.stats().retried >= 5)
    each_backend.reply = None
    assert one.flush()
    assert "large" in each_backend.names


def test_one_bad_span_costs_only_itself_and_is_dead_lettered_with_the_reason(app, each_backend, caplog):
    each_backend.reply = refusing("span-77", reply=Reply.bad_request("no such span"))
    one = app(each_backend.destination())
    names = one.burst(300)
    assert not one.flush()
    assert sorted(each_backend.names) == sorted(set(names) - {"span-77"})
    assert (one.stats().dead_lettered, one.stats().pending) == (1, 0)
    assert len(each_backend.requests) < 40
    eventually(lambda: "dead-lettered 1 span" in caplog.text and "no such span" in caplog.text)


def test_a_batch_that_always_gets_502_is_dead_lettered_once_others_pass_in_the_run_that_inherits_it(
    app, backend
):
    backend.reply = refusing("bad", reply=Reply(502))
    first = app(backend.destination())
    first.end("bad")
    first.shutdown(300)
    eventually(lambda: first.stats().handed_over)
    second = app(backend.destination())
    second.end("good")
    second.flush(0)
    eventually(lambda: second.stats().dead_lettered, timeout=90)
    second.flush()
    second.end("later")
    assert second.flush()
    assert backend.names == ["good", "later"]


@needs_logs
@pytest.mark.parametrize("spool", ["on", "off"])
def test_a_backlog_of_logs_drains_in_the_order_of_its_records_whatever_their_severity(
    closing, backend, spool
):
    backend.reply = lambda _: Reply.unavailable()
    one = closing(LogApp(backend.destination(), spool=spool, schedule_delay_millis=1))
    severities = itertools.cycle(["INFO", "DEBUG", "INFO", "ERROR", "INFO"])
    bodies = [str(number) for number in range(6000)]
    for body in bodies[:3000]:
        one.emit(body, next(severities))
    eventually(lambda: one.stats().retried)
    for body in bodies[3000:]:
        one.emit(body, next(severities))
    assert not one.flush(50)
    backend.reply = None
    assert one.flush()
    assert backend.names == bodies


@needs_logs
@pytest.mark.parametrize(
    ("spool", "limit"), [("on", {"max_spool_bytes": 2 << 20}), ("off", {"max_memory_bytes": 1 << 20})]
)
def test_priority_decides_which_logs_are_shed_and_leaves_the_rest_in_order(closing, backend, spool, limit):
    backend.stop()
    one = closing(LogApp(backend.destination(), spool=spool, schedule_delay_millis=10, **limit))
    for number in range(3000):
        one.emit(f"{number:4}" + "x" * 1000, ["ERROR", "INFO"][number % 20] if number % 20 < 2 else "DEBUG")
        if number % 100 == 0:
            one.flush(2)
    assert not one.flush() and one.stats().dropped  # a batch can be overtaken while it is being shed
    backend.start()
    one.flush()
    numbers = [int(body[:4]) for body in backend.names]
    assert numbers == sorted(numbers)
    assert set(numbers) >= {number for number in range(3000) if number % 20 < 2}
    assert len(numbers) + sum(one.stats().dropped.values()) == 3000


def test_collections_that_fall_behind_are_sent_in_order_with_each_series_once_a_request(closing, backend):
    exporter = closing(MetricExporter(backend.destination()))
    reader = PeriodicExportingMetricReader(exporter, export_interval_millis=3_600_000)
    counter = MeterProvider([reader], shutdown_on_exit=False).get_meter("tests").create_counter("orders")
    backend.hold()
    for _ in range(100):
        counter.add(1, {"shop": "a"}), counter.add(1, {"shop": "b"})
        reader.collect()
    backend.release()
    assert exporter.force_flush(60_000)
    reader.shutdown()
    values = [
        [point.as_int for metric in request.records for point in metric.sum.data_points]
        for request in accepted_requests(backend)
    ]
    assert values[:100] == [[total, total] for total in range(1, 101)]


@pytest.mark.parametrize("round_", range(10))
def test_an_error_is_never_shed_while_an_ordinary_span_is_queued(app, backend, round_):
    backend.stop()
    one = app(backend.destination(), spool="off", max_queue_size=1024)
    for number in range(50):
        one.end(f"error-{number}", error=True)
        one.burst(200)
        if round_ % 2:
            threading.Event().wait(round_ / 5000)  # the builder's timing varies with the round
    backend.start()
    one.flush()
    assert {f"error-{number}" for number in range(50)} <= set(backend.names)


def test_an_error_is_queued_although_failed_batches_have_overfilled_the_store():
    ring = Ring(Notifier(), max_bytes=1 << 20, max_items=10)
    shared = ring.resource_scope(b"", b"")
    ring.charge(0, 40, Priority.NORMAL)
    for priority in [Priority.NORMAL] + [Priority.HIGH] * 11:
        ring.append(shared, b"span", 1, priority, False)
    assert ring.counts() == (12, (2, 0, 0, 0))
    assert ring.take(100, 1000, True).groups()[0][2:4] == (Priority.HIGH, 10)
