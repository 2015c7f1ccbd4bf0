"""What each of the backend's answers does to the data."""

import itertools
import threading

import pytest
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.support.app import Recorder, eventually
from tests.support.backend import Reply

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def in_memory(monkeypatch):
    monkeypatch.setenv("BATCHPROC_SPOOL", "off")


def script(*replies):
    """Those replies in turn, and then success."""
    remaining = iter(replies)
    return lambda request: next(remaining, None)


def gaps(requests):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(requests)]


def test_a_retryable_answer_is_retried_with_growing_pauses(app, each_backend):
    each_backend.reply = script(*[Reply.unavailable()] * 3)
    one = app(each_backend.destination(), schedule_delay_millis=0)
    one.end("a")
    each_backend.wait_for(1)
    assert one.flush()
    assert (each_backend.names, one.stats().retried) == (["a"], 3)
    assert all(
        gap >= least for gap, least in zip(gaps(each_backend.requests), (0.08, 0.16, 0.32), strict=True)
    )


def test_a_dead_backend_gets_one_probe_at_a_time_and_then_the_backlog_flows(app, backend):
    backend.reply = lambda request: Reply.unavailable()
    one = app(backend.destination(), max_export_batch_size=1)
    one.end("first")
    eventually(lambda: one.stats().retried)
    names = one.burst(40)
    backend.wait_for_requests(4)
    assert min(gaps(backend.requests[:4])) >= 0.08
    backend.reply = None
    backend.wait_for(41)
    assert sorted(backend.names) == sorted(["first", *names])


def test_a_restarted_backend_gets_the_backlog(app, each_backend):
    one = app(each_backend.exporter())
    one.end("before")
    assert one.flush()
    each_backend.stop()
    one.end("during")
    assert not one.flush(200)
    each_backend.start()
    assert one.flush()
    assert each_backend.names == ["before", "during"]


def test_the_delay_that_a_backend_asks_for_holds_every_worker_and_a_flush(app, each_backend):
    each_backend.reply = script(Reply.throttled(retry_after=1))
    one = app(each_backend.destination(), max_export_batch_size=1)
    one.end()
    eventually(lambda: one.stats().retried)
    one.burst(8)
    assert one.flush()
    assert gaps(each_backend.requests)[0] >= 1
    assert len(each_backend.spans) == 9


def test_the_timeout_bounds_an_attempt_and_not_the_batch(app, each_backend):
    each_backend.hold()
    one = app(each_backend.destination(), export_timeout_millis=300, schedule_delay_millis=0)
    one.end("a")
    each_backend.wait_for_requests(2)
    each_backend.release()
    eventually(one.flush)
    assert set(each_backend.names) == {"a"}
    assert one.stats().exported == 1


def test_a_slow_link_makes_progress_by_halving(app, backend):
    never = threading.Event()
    backend.reply = lambda request: (
        (never.wait(30), Reply.unavailable())[1] if len(request.records) > 4 else None
    )
    one = app(backend.destination(timeout_millis=300))
    names = one.burst(16)
    eventually(one.flush)
    never.set()
    assert set(backend.names) == set(names)


def test_a_batch_that_always_fails_does_not_block_the_others(app, backend):
    backend.reply = lambda request: Reply.unavailable() if "poison" in request.names else None
    one = app(backend.destination(), max_export_batch_size=1, workers=1)
    one.end("poison")
    names = one.burst(20)
    backend.wait_for(20)
    assert sorted(backend.names) == sorted(names)


def test_a_partial_success_is_counted_and_reported_and_not_sent_again(app, each_backend, caplog):
    each_backend.reply = script(Reply.partial(2, "too old"))
    one = app(each_backend.destination())
    one.burst(5)
    assert not one.flush()
    assert (one.stats().exported, one.stats().dropped, len(each_backend.requests)) == (3, {"rejected": 2}, 1)
    eventually(lambda: "dropped 2 spans" in caplog.text and "too old" in caplog.text)


@pytest.mark.parametrize(("rejected", "exported"), [(0, 2), (-5, 2), (99, 0)])
def test_an_odd_partial_success_cannot_unbalance_the_ledger(app, backend, rejected, exported):
    backend.reply = script(Reply.partial(rejected, "note"))
    one = app(backend.destination())
    one.burst(2)
    assert one.flush() == (exported == 2)
    assert (one.stats().exported, one.stats().pending) == (exported, 0)


def test_an_oversize_batch_is_split_and_the_size_remembered(app, each_backend):
    each_backend.max_bytes = 1 << 20
    one = app(each_backend.destination(), workers=1)
    names = one.burst(4, size=400 << 10)
    assert one.flush()
    assert each_backend.names == names
    refusals = sum(not request.accepted for request in each_backend.requests)
    one.burst(8, size=400 << 10)
    assert one.flush()
    assert sum(not request.accepted for request in each_backend.requests) == refusals > 0


def test_the_size_grows_back_after_successes(app, backend):
    backend.max_bytes = 70_000
    one = app(backend.destination())
    one.burst(100, size=1000)
    assert one.flush()
    backend.max_bytes = None
    for _ in range(40):
        one.burst(100, size=1000)
        assert one.flush()
    assert len(backend.requests[-1].records) == 100


@pytest.mark.parametrize(("count", "size"), [(5, 1 << 20), (512, 20_000)])
def test_large_spans_stay_under_the_usual_limit(app, each_backend, count, size):
    each_backend.max_bytes = 4 << 20
    one = app(each_backend.exporter())
    one.burst(count, size=size)
    assert one.flush()
    assert len(each_backend.spans) == count
    assert all(request.accepted for request in each_backend.requests)


@pytest.mark.parametrize(("limit", "size"), [(1 << 20, 2 << 20), (5000, 9000)])
def test_one_giant_span_is_dead_lettered_by_name_and_the_rest_delivered(
    app, each_backend, caplog, limit, size
):
    each_backend.max_bytes = limit
    one = app(each_backend.destination())
    names = one.burst(5, "before")
    span = one.tracer.start_span("giant", attributes={"document": "x" * size})
    span.end()
    names += one.burst(5, "after")
    assert not one.flush()
    assert (sorted(each_backend.names), one.stats().dead_lettered) == (sorted(names), 1)
    line = eventually(lambda: caplog.text)
    assert "giant" in line and f"{span.context.span_id:016x}" in line and f"at {size // 1000}" in line


def test_refusing_even_small_spans_is_throttling_and_costs_nothing(app, each_backend):
    each_backend.reply = lambda request: Reply.too_large()
    one = app(each_backend.destination(), schedule_delay_millis=0, max_export_batch_size=256)
    names = one.burst(500)
    eventually(lambda: one.stats().retried >= 2)
    each_backend.reply = None
    assert one.flush()
    assert sorted(each_backend.names) == sorted(names)
    assert len(each_backend.requests) < 150


def test_a_large_span_that_was_accepted_before_is_not_blamed_for_throttling(app, backend):
    backend.reply = script(None, Reply.too_large())
    one = app(backend.destination())
    for size in (200_000, 100_000):
        one.end(size=size)
        assert one.flush()
    assert len(backend.spans) == 2


def test_max_attempts_dead_letters_a_batch(app, backend):
    backend.reply = lambda request: Reply.unavailable()
    one = app(backend.destination(), max_attempts=3)
    one.end()
    assert not one.flush()
    assert (len(backend.requests), one.stats().dead_lettered) == (3, 1)


def test_the_age_limit_ends_retries(app, backend):
    backend.stop()
    one = app(backend.destination(), max_age_millis=200, schedule_delay_millis=0)
    one.end()
    eventually(lambda: one.stats().dropped == {"expired": 1})
    assert one.stats().pending == 0


def test_a_slow_backend_gets_four_requests_at_once(app, each_backend):
    each_backend.hold()
    one = app(each_backend.destination(timeout_millis=60_000), max_export_batch_size=10)
    one.burst(100)
    each_backend.wait_for_requests(4)
    assert not one.flush(100)
    assert (len(each_backend.requests), one.stats().in_flight) == (4, 40)


def test_tiny_batches_that_share_an_attempt_fail_one_by_one(app):
    def result(spans):
        if spans[0].name == "span-4":
            raise ValueError("bad")
        return SpanExportResult.FAILURE if spans[0].name == "span-8" else SpanExportResult.SUCCESS

    one = app(recorder := Recorder(result), max_export_batch_size=1)
    recorder.gate.clear()
    names = one.burst(100)
    recorder.gate.set()
    assert not one.flush()
    assert recorder.names == [name for name in names if name not in ("span-4", "span-8")]
    assert {len(batch) for batch in recorder.batches} == {1}
    assert (one.stats().exported, one.stats().dropped) == (98, {"export_failed": 2})
