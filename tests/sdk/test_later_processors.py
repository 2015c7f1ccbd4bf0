"""What a scrubbing processor removes never leaves the process, wherever it stands."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk import trace
from opentelemetry.sdk.resources import Resource

import batchproc
from batchproc import BatchSpanProcessor
from tests.support import logs
from tests.support.app import Recorder

pytestmark = pytest.mark.native

RESOURCE = Resource({"service.name": "test"})


class Hook(trace.SpanProcessor, logs.sdk.LogRecordProcessor):
    """A processor of either signal."""

    def __init__(self, function):
        self.function = function

    def on_end(self, record):
        self.function(record)

    on_emit = emit = on_end


class Spans:
    ours = BatchSpanProcessor
    method = "on_end"
    serial, concurrent = trace.SynchronousMultiSpanProcessor, trace.ConcurrentMultiSpanProcessor

    @staticmethod
    def add(chain, processor):
        chain.add_span_processor(processor)

    @staticmethod
    def attributes(span):
        return span._attributes._dict

    @staticmethod
    def source(chain):
        provider = trace.TracerProvider(
            resource=RESOURCE, shutdown_on_exit=False, active_span_processor=chain
        )
        tracer = provider.get_tracer("tests")
        return lambda: tracer.start_span("work", attributes={"card": "secret"}).end()


class Logs:
    ours = logs.SUPPORTED and batchproc.BatchLogRecordProcessor
    method = "on_emit"
    serial = logs.chains.SynchronousMultiLogRecordProcessor
    concurrent = logs.chains.ConcurrentMultiLogRecordProcessor

    @staticmethod
    def add(chain, processor):
        chain.add_log_record_processor(processor)

    @staticmethod
    def attributes(record):
        return record.log_record.attributes

    @staticmethod
    def source(chain):
        provider = logs.sdk.LoggerProvider(RESOURCE, shutdown_on_exit=False, multi_log_record_processor=chain)
        logger = provider.get_logger("tests")
        return lambda: logger.emit(body="work", attributes={"card": "secret"})


class Scene:
    """One signal, one kind of exporter, and what has left the process."""

    def __init__(self, signal, backend, native, closing):
        self.signal, self._backend, self._native, self._closing = signal, backend, native, closing
        self._seen = []
        self.scrubber = Hook(self.scrub)

    def ours(self, cls=None, **options):
        exporter = self._backend.destination() if self._native else Recorder(self._record)
        return self._closing((cls or self.signal.ours)(exporter, spool="off", **options))

    def _record(self, batch):
        self._seen += [self.signal.attributes(record)["card"] for record in batch]

    def chain(self, *processors, concurrent=False):
        chain = (self.signal.concurrent if concurrent else self.signal.serial)()
        for processor in processors:
            self.signal.add(chain, processor)
        return chain

    def source(self, *processors, concurrent=False):
        return self.signal.source(self.chain(*processors, concurrent=concurrent))

    def scrub(self, record):
        self.signal.attributes(record)["card"] = "***"

    def racing_scrubber(self, ours):
        """So slow that another thread finishes a whole flush first."""

        def scrub(record):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(ours.force_flush).result()
            self.scrub(record)

        return Hook(scrub)

    def call(self, processor, record):
        getattr(processor, self.signal.method)(record)

    @property
    def sent(self):
        records = self._backend.spans + self._backend.logs
        return self._seen + [record.attributes[0].value.string_value for record in records]

    def check(self, ours, count, path):
        assert ours.force_flush()
        assert self.sent == ["***"] * count
        assert ours.stats().path == (path if self._native else "exporter")


@pytest.fixture(params=["native", "exporter"])
def native(request):
    return request.param == "native"


@pytest.fixture(params=[Spans, pytest.param(Logs, marks=logs.needs_logs)])
def scene(request, backend, native, closing):
    return Scene(request.param, backend, native, closing)


def thrice(emit):
    for _ in range(3):
        emit()


def test_a_scrubber_before_ours_keeps_the_fastest_route(scene):
    ours = scene.ours()
    thrice(scene.source(scene.scrubber, ours))
    scene.check(ours, 3, "native")


def test_another_of_ours_after_ours_keeps_the_fastest_route(scene):
    ours, second = scene.ours(), scene.ours()
    scene.source(scene.scrubber, ours, second)()
    assert second.force_flush()
    scene.check(ours, 2, "native")


def test_a_record_is_queued_as_soon_as_its_chain_returns(scene):
    ours = scene.ours()
    emit = scene.source(ours, scene.scrubber)
    for count in (1, 2, 3):
        emit()
        assert ours.stats().received == count
    scene.check(ours, 3, "native-after-chain")


@pytest.mark.parametrize("options", [{}, {"max_export_batch_size": 1}, {"schedule_delay_millis": 0}])
def test_a_slow_later_scrubber_beats_every_seal_and_flush(scene, options):
    ours = scene.ours(**options)
    thrice(scene.source(ours, scene.racing_scrubber(ours)))
    scene.check(ours, 3, "native-after-chain")


def test_first_records_on_many_threads_all_wait_for_the_scrubber(scene):
    ours, together = scene.ours(max_export_batch_size=1), threading.Barrier(4, timeout=30)
    gate = Hook(lambda _: together.wait())
    emit = scene.source(gate, ours, gate, scene.racing_scrubber(ours))
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(emit) for _ in range(4)]:
            future.result()
    scene.check(ours, 4, "native-after-chain")


def test_a_scrubber_added_later_applies_from_the_next_record(scene):
    ours = scene.ours()
    chain = scene.chain(ours)
    emit = scene.signal.source(chain)
    emit()
    scene.signal.add(chain, scene.racing_scrubber(ours))
    thrice(emit)
    assert ours.force_flush()
    assert scene.sent == ["secret", "***", "***", "***"]


@pytest.mark.parametrize("ours_first", [True, False])
def test_processors_added_while_spans_are_open_still_scrub_them(backend, native, closing, ours_first):
    scene = Scene(Spans, backend, native, closing)
    ours, provider = scene.ours(), trace.TracerProvider(shutdown_on_exit=False)
    if ours_first:
        provider.add_span_processor(ours)
    spans = [provider.get_tracer("tests").start_span("work", attributes={"card": "secret"}) for _ in range(3)]
    if not ours_first:
        provider.add_span_processor(ours)
    provider.add_span_processor(scene.racing_scrubber(ours))
    for span in spans:
        span.end()
    scene.check(ours, 3, "native-after-chain")


def test_a_wrapper_may_pass_us_a_copy_and_scrub_it_afterwards(scene):
    ours = scene.ours()

    def wrap(record):
        scene.call(ours, twin := copy.copy(record))
        scene.racing_scrubber(ours).function(twin)

    thrice(scene.source(Hook(wrap)))
    scene.check(ours, 3, "native-after-chain")


def test_a_subclass_may_scrub_after_calling_super(scene):
    def override(self, record):
        getattr(super(subclass, self), scene.signal.method)(record)
        scene.racing_scrubber(self).function(record)

    subclass = type("Subclass", (scene.signal.ours,), {scene.signal.method: override})
    ours = scene.ours(subclass)
    thrice(scene.source(ours))
    scene.check(ours, 3, "native-after-chain")


@pytest.mark.parametrize("concurrent", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_nested_and_concurrent_chains_finish_first(scene, nested, concurrent):
    ours = scene.ours()
    inner = scene.chain(ours) if nested else ours
    # With one thread, the concurrent chain runs its processors in order, but not on the caller's stack.
    chain = scene.signal.concurrent(1) if concurrent else scene.signal.serial()
    for processor in (inner, scene.racing_scrubber(ours)):
        scene.signal.add(chain, processor)
    thrice(scene.signal.source(chain))
    scene.check(ours, 3, "native-after-chain")


def test_one_providers_chain_inside_anothers_waits_for_the_outer(scene):
    ours = scene.ours()
    inner = scene.chain(ours, Hook(lambda _: None))
    scene.signal.source(inner)()
    thrice(scene.source(inner, scene.racing_scrubber(ours)))
    assert ours.force_flush()
    assert scene.sent == ["secret", "***", "***", "***"]


def test_two_providers_that_share_a_processor_each_keep_their_own_rule(scene):
    ours = scene.ours()
    plain, scrubbed = scene.source(ours), scene.source(ours, scene.racing_scrubber(ours))
    for _ in range(2):
        plain()
        scrubbed()
    assert ours.force_flush()
    assert scene.sent == ["secret", "***"] * 2


@logs.needs_logs
def test_hand_built_log_records_with_one_scope_follow_each_providers_rule(backend, native, closing):
    scene = Scene(Logs, backend, native, closing)
    ours = scene.ours()
    for chain in (scene.chain(ours), scene.chain(ours, scene.racing_scrubber(ours))):
        provider = logs.sdk.LoggerProvider(shutdown_on_exit=False, multi_log_record_processor=chain)
        record = logs.sdk.ReadWriteLogRecord(logs.api.LogRecord(attributes={"card": "secret"}), RESOURCE)
        provider.get_logger("tests").emit(record)
    assert ours.force_flush()
    assert scene.sent == ["secret", "***"]


def test_a_processor_listed_twice_waits_for_the_scrubber_between(scene):
    ours = scene.ours()
    scene.source(ours, scene.racing_scrubber(ours), ours)()
    scene.check(ours, 2, "native-after-chain")


def test_a_direct_call_is_read_when_its_batch_seals(scene):
    ours, records = scene.ours(schedule_delay_millis=60_000), []
    thrice(scene.source(Hook(records.append)))
    for record in records:
        scene.call(ours, record)
        scene.scrub(record)
    scene.check(ours, 3, "native-deferred")


def test_a_last_processor_that_flushes_includes_its_record(scene):
    ours, counts = scene.ours(), []
    flusher = Hook(lambda _: counts.append((ours.force_flush(), len(scene.sent))))
    thrice(scene.source(ours, scene.scrubber, flusher))
    assert counts == [(True, 1), (True, 2), (True, 3)]
    scene.check(ours, 3, "native-after-chain")


def test_a_flush_ahead_of_the_scrubber_is_completed_after_it(scene):
    ours = scene.ours()
    emit = scene.source(ours, Hook(lambda _: ours.force_flush()), scene.racing_scrubber(ours))
    for count in (1, 2, 3):
        emit()
        assert scene.sent == ["***"] * count


def test_a_scrubber_that_flushes_some_other_processor_releases_nothing(scene):
    ours, other = scene.ours(), scene.ours()

    def scrub(record):
        other.force_flush()
        scene.racing_scrubber(ours).function(record)

    thrice(scene.source(ours, Hook(scrub)))
    scene.check(ours, 3, "native-after-chain")


@logs.needs_logs
def test_a_first_log_record_survives_a_later_processor_whose_traceback_is_kept(backend, native, closing):
    def fail(record):
        scene.scrub(record)
        raise LookupError

    scene = Scene(Logs, backend, native, closing)
    ours = scene.ours()
    with pytest.raises(LookupError) as kept:
        scene.source(ours, Hook(fail))()
    scene.check(ours, 1, "native-after-chain")
    assert kept.traceback


@logs.needs_logs
def test_a_later_scrubber_may_replace_a_logs_body_or_whole_record(backend, closing):
    def scrub(record):
        record.log_record = logs.api.LogRecord(body="***")

    scene = Scene(Logs, backend, True, closing)
    ours = scene.ours()
    thrice(scene.source(ours, Hook(scrub)))
    assert ours.force_flush()
    assert backend.names == ["***"] * 3
