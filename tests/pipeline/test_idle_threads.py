"""A builder thread that ends when idle, and is started again."""

from unittest.mock import patch

import pytest

from batchproc.pipeline import pipeline, starting
from tests.support.app import Recorder, eventually

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def retire_soon(monkeypatch):
    monkeypatch.setattr(pipeline, "KEPT_IDLE", 0)
    monkeypatch.setattr(pipeline, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr("batchproc.pipeline.keeper.IDLE_SECONDS", 0.01)


def test_an_interrupted_start_is_tried_again_by_the_next_record(app):
    exporter = Recorder()
    one = app(exporter, schedule_delay_millis=10)
    one.end("first")
    eventually(lambda: exporter.names and one.processor._delivery.pipeline._vacancy)
    with patch.object(starting, "spawn", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        one.end("interrupted")
    one.end("last")
    eventually(lambda: "last" in exporter.names)


def test_a_retiring_builder_does_not_take_its_successor_s_wake_up(app):
    exporter = Recorder()
    one = app(exporter, schedule_delay_millis=10)
    one.end("first")
    ours = one.processor._delivery.pipeline
    eventually(lambda: exporter.names and ours._vacancy)
    assert ours._become_builder()
    with patch.object(ours, "_resign", ours._bell.ring):  # a successor takes over, and is rung for
        assert ours._retire(set())
    rung = ours._bell.wait(0)
    ours._resign()
    assert rung
