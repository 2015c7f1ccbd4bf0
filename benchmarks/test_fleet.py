"""One daemon on each shared store, beside the disk store. Clients, server and backend share the machine."""

import os
import time
from pathlib import Path

import pytest

from batchproc.stores.contract import Pick
from benchmarks.relays import Load, cpu_seconds
from benchmarks.sink import serve
from benchmarks.trial import Sample
from tests.fleet.conftest import KINDS, new_store
from tests.support.daemon import Daemon
from tests.support.store_contract import Witness, batch_of

pytestmark = pytest.mark.parametrize("kind", KINDS)

TARGETS = {"redis": 200_000, "postgres": 100_000}


class Throughput(Load):
    """Its rate is from the first request to the last delivery, and it times the server's processes too."""

    def __init__(self, relay, sink, server=None):
        super().__init__(relay, sink, "http/protobuf", 512, 400)
        self._server = server

    def _server_seconds(self):
        if self._server is None:
            return 0.0
        pid = self._server.process.pid
        ended = sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[15:17])) / os.sysconf("SC_CLK_TCK")
        return ended + sum(map(cpu_seconds, self._server.pids()))

    def round(self):
        started, server = time.monotonic(), self._server_seconds()
        sample = super().round()
        sample.figures["rate"] = sample.delivered / (time.monotonic() - started)
        sample.figures["server"] = (self._server_seconds() - server) / sample.delivered * 1e6
        return sample


def test_throughput(bench, tmp_path, kind):
    with serve("http") as sink, KINDS[kind]() as server:
        flags = ("--to", sink.url, "--compression", "none")
        trials = [
            Throughput(Daemon(tmp_path / kind, *flags, store=server.url), sink, server),
            Throughput(Daemon(tmp_path / "disk", *flags), sink),
        ]
        shared, disk = bench.interleave(trials, 5)
    label, rates = f"Through {kind}", (shared.median("rate"), disk.median("rate"))
    bench.report(label, "spans/s", *rates, "our disk store", higher_is_better=True, limit=TARGETS[kind])
    bench.report(f"{label}, the daemon's CPU", "µs/span", shared.median("cost"), disk.median("cost"), "disk")
    bench.report(f"{label}, the server's CPU", "µs/span", shared.median("server"))


class Leasing:
    """A trial: lease and acknowledge the head of a backlog of *size* batches, which is then topped up."""

    LEASES = 100

    def __init__(self, url, size):
        self._store, self._size = new_store(f"{url}?prefix=backlog_{size}"), size

    def __enter__(self):
        self._store.open(Witness(), lambda: None)
        return self

    def __exit__(self, *_):
        self._store.close()

    def round(self):
        for _ in range(self._size - self._store.usage().batches):
            self._store.put(batch_of("span"))
        started = time.monotonic()
        for _ in range(self.LEASES):
            self._store.acknowledge(self._store.lease(Pick()))
        return Sample(self.LEASES, time.monotonic() - started, {}, self.LEASES)


def test_leasing_from_a_long_backlog(bench, kind):
    with KINDS[kind]() as server:
        long, short = bench.interleave([Leasing(server.url, size) for size in (10_000, 1000)], 9)
    label = f"Lease and acknowledge in {kind}, of 10,000 batches"
    bench.report(label, "µs", long.median("cost"), short.median("cost"), "of 1,000", times=0.8)
