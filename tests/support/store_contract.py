"""What every store must do. Subclass `StoreContract`, and give it a `make_store` fixture.

The fixture is a function that returns a new, empty, unopened store for spans, which keeps them for an hour.
"""

import collections
import contextlib
import itertools
import threading
import time
from dataclasses import replace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from batchproc.otlp.payloads import Encoded
from batchproc.signals import Signal
from batchproc.stores.backlog import ItemState
from batchproc.stores.contract import Batch, Pick, Priority, Victim
from batchproc.stores.disk import DiskStore
from tests.support.app import eventually
from tests.support.sending import payload

FOREVER = 2**62
_serial = itertools.count()


def batch_of(*names, priority=Priority.NORMAL, **fields):
    request = payload(*names)
    fields.setdefault("created", time.time_ns() + next(_serial))
    return Batch(Encoded.of(Signal.TRACES, request), priority, **fields)


def names_in(batch):
    message = ExportTraceServiceRequest.FromString(bytes(batch.payload.data))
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

    def borrowed(self, count):
        self.counts["borrowed"] += count

    def cleared(self, count, reason, detail=""):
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
    shared = False

    def dead_letters(self, store):
        return list(store.dead_letters)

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
            if request.param == "persisted" and isinstance(store, DiskStore):
                assert store.write_out_before(FOREVER)

        return put

    def test_an_empty_store_has_nothing_to_lease(self, store):
        assert store.lease(Pick()) is None
        assert store.due_in() > 0
        assert (store.usage().batches, store.usage().size) == (0, 0)

    def test_a_batch_comes_back_as_it_was_put(self, store, put):
        tenant = (("x-tenant", "a'b\"é"), ("x-other", ""))
        put(batch_of("a", "b", priority=Priority.LOW, tenant=tenant))
        batch = store.lease(Pick())
        assert (names_in(batch), batch.count, batch.priority, batch.tenant) == (
            ["a", "b"],
            2,
            Priority.LOW,
            tenant,
        )
        assert batch.size == len(batch.payload.data)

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

    def test_higher_priorities_go_first_and_each_in_order(self, store, put):
        priorities = [Priority.LOW, Priority.NORMAL, Priority.HIGH] * 2
        put(
            *(
                batch_of(f"{priority.name}{number}", priority=priority)
                for number, priority in enumerate(priorities)
            )
        )
        assert drain(store) == ["HIGH2", "HIGH5", "NORMAL1", "NORMAL4", "LOW0", "LOW3"]

    def test_any_priority_means_the_oldest_of_all(self, store, put):
        put(batch_of("a", priority=Priority.LOW), batch_of("b", priority=Priority.HIGH), batch_of("c"))
        assert drain(store, Pick(any_priority=True)) == ["a", "b", "c"]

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
            replace(whole, payload=Encoded.of(Signal.TRACES, part), offset=offset, wal_ref=None, handle=None)
            for offset, part in enumerate([payload("a"), payload("b")])
        ]
        store.release(whole, 0, parts)
        put()
        first = store.lease(Pick(most_bytes=1 << 20, most_items=9))
        assert names_in(first) == ["a"]  # parts are not joined again
        store.acknowledge(first)
        assert drain(store) == ["b", "c"]
        assert store.usage().size == 0

    def test_a_dead_letter_keeps_its_reason_and_is_never_leased(self, store, put):
        put(batch_of("a"))
        store.dead_letter(store.lease(Pick()), 'HTTP 400: it\'s "bad"')
        assert store.lease(Pick()) is None
        assert [(names_in(batch), reason) for batch, reason in self.dead_letters(store)] == [
            (["a"], 'HTTP 400: it\'s "bad"')
        ]

    def test_shedding_takes_the_oldest_of_the_lowest_priority_and_never_a_leased_batch(self, store, put):
        if self.shared:
            pytest.skip("a shared store refuses data when it is full")
        put(batch_of("leased", priority=Priority.LOW))
        store.lease(Pick())
        put(batch_of("1", priority=Priority.HIGH), batch_of("1", "2"), batch_of("1", "2", "3"))
        put(batch_of("1", "2", "3", "4", priority=Priority.LOW))
        in_memory = store.usage().memory_items > 0
        victims = iter(lambda: store.lease(Victim(in_memory, Priority.NORMAL)), None)
        assert [batch.count for batch in victims] == [4, 2, 3]
        assert store.lease(Victim(in_memory)).count == 1

    def test_expiry_takes_only_old_batches_that_are_waiting(self, store, put):
        if self.shared:
            pytest.skip("a shared store expires batches by the server's clock")
        put(batch_of("leased"))
        store.lease(Pick()).created = 1
        put(batch_of("old", "old", created=2), batch_of("new"))
        store.maintain()
        assert store.observer.counts["expired"] == 2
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
        if self.shared:
            pytest.skip("a shared store's batches are handed over when they are put")
        put(batch_of("a"), batch_of("b", "c"))
        store.lease(Pick())
        store.close()
        assert store.observer.counts.total() == 3


def dead_letters_in(backlog):
    """Each one's batch and reason, oldest first."""
    with contextlib.closing(backlog):
        items = sorted(
            (one for one in backlog.items() if one.state is ItemState.DEAD), key=lambda one: one[3:5]
        )
        return [(batch, item.reason) for item in items for batch in backlog.read(item)]
