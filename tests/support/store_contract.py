"""What every store must do. Subclass `StoreContract`, and give it a `make_store` fixture.

The fixture is a function that returns a new, empty, unopened store for spans.
"""

import collections
import itertools
import threading
import time
from dataclasses import replace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from batchproc.stores.contract import Batch, Lane, Pick
from tests.support.app import eventually
from tests.support.sending import payload

FOREVER = 2**62
_serial = itertools.count()


def batch_of(*names, lane=Lane.NORMAL, **fields):
    request = payload(*names)
    fields.setdefault("created", time.time_ns() + next(_serial))
    return Batch(request, len(names), len(request), lane, **fields)


def names_in(batch):
    message = ExportTraceServiceRequest.FromString(bytes(batch.payload))
    return [span.name for r in message.resource_spans for s in r.scope_spans for span in s.spans]


class Witness:
    def __init__(self):
        self.counts = collections.Counter()

    def recovered(self, count):
        self.counts["recovered"] += count

    def handed_over(self, batch):
        self.counts["handed_over"] += batch.count

    def dropped(self, batch, reason, detail="", count=None):
        self.counts[reason] += batch.count if count is None else count

    def cleared(self, count, reason):
        self.counts[reason] += count

    def discarded(self, count):
        self.counts["discarded"] += count


def drain(store, pick=None):
    names = []
    while batch := store.lease(pick or Pick()):
        names += names_in(batch)
        store.acknowledge(batch)
    return names


class StoreContract:
    @pytest.fixture
    def store(self, make_store):
        store = make_store()
        store.open(Witness(), lambda: None)
        yield store
        store.close()

    @pytest.fixture(params=["fresh", "persisted"])
    def put(self, request, store):
        def put(*batches):
            for batch in batches:
                store.put(batch)
            if request.param == "persisted":
                assert store.persist(FOREVER)

        return put

    def test_an_empty_store_has_nothing_to_lease(self, store):
        assert store.lease(Pick()) is None
        assert store.due_in() > 0
        assert (store.usage().batches, store.usage().size) == (0, 0)

    def test_a_batch_comes_back_as_it_was_put(self, store, put):
        tenant = (("x-tenant", "a'b\"é"), ("x-other", ""))
        put(batch_of("a", "b", lane=Lane.LOW, tenant=tenant))
        batch = store.lease(Pick())
        assert (names_in(batch), batch.count, batch.lane, batch.tenant) == (["a", "b"], 2, Lane.LOW, tenant)
        assert batch.size == len(batch.payload)

    def test_a_leased_batch_is_not_leased_again(self, store, put):
        put(batch_of("a"))
        assert store.lease(Pick()) is not None
        assert store.lease(Pick()) is None

    def test_acknowledging_frees_the_room(self, store, put):
        put(batch_of("a"), batch_of("b"))
        assert store.usage().batches == 2
        assert store.usage().size > 0
        assert drain(store) == ["a", "b"]
        assert store.usage()[:4] == (0, 0, 0, 0)

    def test_higher_lanes_go_first_and_each_lane_in_order(self, store, put):
        lanes = [Lane.LOW, Lane.NORMAL, Lane.HIGH] * 2
        put(*(batch_of(f"{lane.name}{number}", lane=lane) for number, lane in enumerate(lanes)))
        assert drain(store) == ["HIGH2", "HIGH5", "NORMAL1", "NORMAL4", "LOW0", "LOW3"]

    def test_any_lane_means_the_oldest_of_all(self, store, put):
        put(batch_of("a", lane=Lane.LOW), batch_of("b", lane=Lane.HIGH), batch_of("c"))
        assert drain(store, Pick(any_lane=True)) == ["a", "b", "c"]

    def test_fresh_batches_can_be_preferred(self, store, put):
        put(batch_of("old"))
        time.sleep(0.005)  # a store may keep time in milliseconds
        since = time.time_ns()
        time.sleep(0.005)
        put(batch_of("new"), batch_of("newer"))
        assert drain(store, Pick(since=since)) == ["new", "newer", "old"]

    def test_a_released_batch_keeps_its_place_and_its_attempts(self, store, put):
        put(batch_of("a"), batch_of("b"))
        batch = store.lease(Pick())
        batch.attempts = 3
        store.release(batch, 0)
        again = store.lease(Pick())
        assert (names_in(again), again.attempts) == (["a"], 3)

    def test_a_delayed_batch_lets_others_pass(self, store, put):
        put(batch_of("a"), batch_of("b"))
        store.release(store.lease(Pick()), 600)
        assert drain(store) == ["b"]
        assert 0 < store.due_in() <= 600

    def test_a_released_batch_comes_back_with_its_history(self, store, put):
        put(batch_of("a"))
        batch = store.lease(Pick())
        batch.history = history = object()
        store.release(batch, 0)
        assert store.lease(Pick()).history is history

    def test_a_delayed_batch_falls_due(self, store, put):
        put(batch_of("a"))
        store.release(store.lease(Pick()), 0.05)
        assert names_in(eventually(lambda: store.lease(Pick()))) == ["a"]

    def test_parts_take_the_place_of_a_split_batch(self, store, put):
        put(batch_of("a", "b"), batch_of("c"))
        whole = store.lease(Pick())
        parts = [
            replace(whole, payload=part, size=len(part), count=1, offset=offset, hold=None, receipt=None)
            for offset, part in enumerate([payload("a"), payload("b")])
        ]
        store.release(whole, 0, parts)
        put()
        first = store.lease(Pick(most_bytes=1 << 20, most_items=9))
        assert names_in(first) == ["a"]  # parts are not joined again
        store.acknowledge(first)
        assert drain(store) == ["b", "c"]
        assert store.usage().size == 0

    def test_a_buried_batch_keeps_its_reason_and_is_never_leased(self, store, put):
        put(batch_of("a"))
        store.bury(store.lease(Pick()), 'HTTP 400: it\'s "bad"')
        assert store.lease(Pick()) is None
        assert [(names_in(batch), reason) for batch, reason in store.dead_letters()] == [
            (["a"], 'HTTP 400: it\'s "bad"')
        ]

    def test_shedding_takes_the_oldest_of_the_lowest_lane_and_never_a_leased_batch(self, store, put):
        if store.shared:
            pytest.skip("a shared store refuses data when it is full")
        put(batch_of("leased", lane=Lane.LOW))
        store.lease(Pick())
        put(batch_of("1", lane=Lane.HIGH), batch_of("1", "2"), batch_of("1", "2", "3"))
        put(batch_of("1", "2", "3", "4", lane=Lane.LOW))
        in_memory = store.usage().memory_items > 0
        victims = iter(lambda: store.lease_to_shed(in_memory=in_memory), None)
        assert [batch.count for batch in victims] == [4, 2, 3, 1]

    def test_expiry_takes_only_old_batches_that_are_waiting(self, store, put):
        if store.shared:
            pytest.skip("a shared store expires batches by the server's clock")
        put(batch_of("leased", created=1))
        store.lease(Pick())
        put(batch_of("old", "old", created=2), batch_of("new", created=9))
        assert [batch.count for batch in store.expire(5)] == [2]
        assert drain(store) == ["new"]

    def test_racing_workers_get_each_batch_once(self, store, put):
        names = [str(number) for number in range(100)]
        put(*map(batch_of, names))
        taken = []
        threads = [threading.Thread(target=lambda: taken.extend(drain(store))) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(taken) == sorted(names)

    def test_closing_accounts_for_what_is_left(self, store, put):
        if store.shared:
            pytest.skip("a shared store's batches are handed over when they are put")
        put(batch_of("a"), batch_of("b", "c"))
        store.lease(Pick())
        store.close()
        assert store.observer.counts.total() == 3
