"""Random producers, flushes, shutdowns and faults, with the ledger checked against what really arrived."""

import collections
import random
import threading

import pytest

from tests.support.app import App, assert_balanced, eventually
from tests.support.backend import PROTOCOLS, Backend, Reply

pytestmark = pytest.mark.native


class Model:
    def __init__(self, seed, backend, spool):
        self.random = random.Random(seed)
        self.backend = backend
        self.options = {
            "spool": spool,
            "workers": self.random.choice([1, 4]),
            "max_export_batch_size": self.random.choice([None, 3, 50]),
            "schedule_delay_millis": self.random.choice([0, 5, 5000]),
            "max_memory_bytes": self.random.choice([30_000, 64 << 20]),
        }
        self.apps = [App(backend.destination(), **self.options)]
        self.ended = []
        self.bad = set()
        self.faults = collections.deque()
        self.since_flush = []
        backend.reply = self.reply

    def reply(self, request):
        try:
            return self.faults.popleft()
        except IndexError:
            return Reply.bad_request() if self.bad.intersection(request.names) else None

    def produce(self):
        names = [
            [f"{len(self.ended)}-{thread}-{n}" for n in range(self.random.randrange(40))]
            for thread in range(3)
        ]
        errors = self.random.random() < 0.3
        if self.random.random() < 0.2:
            self.bad.update(names[0][3:4])

        def end(some):
            for number, name in enumerate(some):
                self.apps[-1].end(name, size=number * 10, error=errors and number % 4 == 0)

        threads = [threading.Thread(target=end, args=(some,)) for some in names]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for some in names:
            self.ended += some
            self.since_flush += some

    def fault(self):
        self.faults.append(
            self.random.choice(
                [Reply.unavailable(), Reply.unauthorized(), Reply.bad_request(), Reply.too_large()]
            )
        )

    def flush(self):
        if self.apps[-1].flush(self.random.choice([0, 5, 30_000])):
            assert set(self.since_flush) <= set(self.backend.names)
        self.since_flush = []

    def restart(self):
        self.stop(self.random.choice([0, 30_000]))
        self.apps.append(App(self.backend.destination(), **self.options))
        self.since_flush = []

    def stop(self, timeout):
        self.apps[-1].shutdown(timeout)
        self.apps[-1].shutdown()
        eventually(lambda: self.apps[-1].stats().pending == 0)

    def total(self, name):
        return sum(getattr(app.stats(), name) for app in self.apps)


@pytest.mark.parametrize("seed", range(12))
def test_the_ledger_agrees_with_the_backend(seed, tmp_path):
    with Backend(PROTOCOLS[seed % 2]) as backend:
        model = Model(seed, backend, tmp_path if seed % 4 < 2 else "off")
        steps = [model.produce] * 5 + [model.flush] * 2 + [model.fault] * 2 + [model.restart]
        for _ in range(40):
            model.random.choice(steps)()
            assert_balanced(model.apps[-1].stats())
        model.faults.clear()
        model.restart()
        model.apps[-1].end("last")
        model.ended.append("last")
        eventually(lambda: model.apps[-1].flush() and not model.apps[-1].stats().pending)
        model.stop(30_000)

    arrived = collections.Counter(backend.names)
    unanswered = model.total("abandoned_in_flight")
    dropped = sum(sum(app.stats().dropped.values()) for app in model.apps)
    assert model.total("received") == len(model.ended)
    assert model.total("handed_over") == model.total("recovered")
    assert model.total("exported") + model.total("dead_lettered") + dropped == len(model.ended)
    assert arrived.keys() <= set(model.ended)
    assert 0 <= arrived.total() - model.total("exported") <= unanswered
    assert model.total("dead_lettered") <= len(model.bad)
    assert len(set(model.ended) - arrived.keys() - model.bad) <= dropped
    if model.options["spool"] != "off" and model.options["max_memory_bytes"] > 30_000:
        assert dropped == 0
