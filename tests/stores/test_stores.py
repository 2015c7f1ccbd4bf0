import pytest

from batchproc.signals import Signal
from batchproc.stores.contract import Pick
from batchproc.stores.disk import DiskStore
from batchproc.stores.memory import MemoryStore
from batchproc.stores.spool.backlog import FolderBacklog
from batchproc.stores.spool.quota import Quota
from batchproc.stores.spool.workspace import Workspace
from tests.support.store_contract import StoreContract, batch_of, dead_letters_in


class TestMemory(StoreContract):
    @pytest.fixture
    def make_store(self):
        return lambda: MemoryStore(1 << 20, 3600)

    def test_dead_letters_give_way_only_to_live_data_that_needs_the_room(self, store):
        for _ in range(50):
            store.put(batch_of("x" * 10_000))
            store.dead_letter(store.lease(Pick()), "refused")
        assert len(store.dead_letters) == 50
        store.put(batch_of("x" * (1 << 20)))
        assert not store.dead_letters
        assert store.observer.counts["discarded"] == 50


class TestDisk(StoreContract):
    @pytest.fixture
    def make_store(self, tmp_path):
        (workspace := Workspace(Quota(str(tmp_path), 1 << 26, 3600), Signal.TRACES, b"key", {})).open()
        return lambda: DiskStore(workspace, 1 << 20)

    def dead_letters(self, store):
        return dead_letters_in(FolderBacklog(store.location))
