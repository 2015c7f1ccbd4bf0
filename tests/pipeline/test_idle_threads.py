"""A builder thread that ends when idle, and is started again."""

from unittest.mock import patch

import pytest

from batchproc.pipeline import builder_thread, workers
from tests.support.app import Recorder, eventually

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def retire_soon(monkeypatch):
    monkeypatch.setattr(builder_thread, "KEPT_IDLE", 0)
    monkeypatch.setattr(builder_thread, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr("batchproc.pipeline.maintenance.IDLE_SECONDS", 0.01)


def test_an_interrupted_start_is_tried_again_by_the_next_record(app):
    exporter = Recorder()
    one = app(exporter, schedule_delay_millis=10)
    one.end("first")
    eventually(lambda: exporter.names and not one.processor._handle.pipeline._thread._role.locked)
    with patch.object(workers, "spawn", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        one.end("interrupted")
    one.end("last")
    eventually(lambda: "last" in exporter.names)


def test_a_retiring_builder_does_not_take_its_successor_s_wake_up(app):
    exporter = Recorder()
    one = app(exporter, schedule_delay_millis=10)
    one.end("first")
    ours = one.processor._handle.pipeline._thread
    eventually(lambda: exporter.names and not ours._role.locked)
    assert ours._role.try_acquire()
    with patch.object(ours, "_resign", ours._notifier.notify):  # a successor takes over, and is notified
        assert ours._retire(set())
    pending = ours._notifier.wait(0)
    ours._resign()
    assert pending
