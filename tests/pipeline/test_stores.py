import pytest

from batchproc.otlp.signals import Signal
from batchproc.stores.contract import Pick
from batchproc.stores.disk import DiskStore
from batchproc.stores.memory import MemoryStore
from batchproc.stores.spool import Spool
from tests.support.store_contract import StoreContract, batch_of


class TestMemory(StoreContract):
    @pytest.fixture
    def make_store(self):
        return lambda: MemoryStore(1 << 20)

    def test_dead_letters_give_way_only_to_live_data_that_needs_the_room(self, store):
        for _ in range(50):
            store.put(batch_of("x" * 10_000))
            store.bury(store.lease(Pick()), "refused")
        assert len(store.dead_letters()) == 50
        store.put(batch_of("x" * (1 << 20)))
        assert store.dead_letters() == []
        assert store.observer.counts["discarded"] == 50


class TestDisk(StoreContract):
    @pytest.fixture
    def make_store(self, tmp_path):
        return lambda: DiskStore(Spool(str(tmp_path), 1 << 26, 3600), Signal.TRACES, b"key", {}, 1 << 20)
