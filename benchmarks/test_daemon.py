"""The daemon on each store, beside the Collector and rotel, with the same requests and compression."""

import os
from dataclasses import replace

import pytest

from benchmarks import relays
from benchmarks.cases import Case
from benchmarks.relays import CLIENTS, Load
from benchmarks.sink import serve
from tests.fleet.servers import Postgres, Redis
from tests.support.daemon import Daemon

ROUNDS = 3
USUAL = Case(threads=CLIENTS, gzip=True)


@pytest.fixture(scope="module")
def shared_stores():
    with Redis() as redis, Postgres() as postgres:
        yield {"Redis": redis.url, "PostgreSQL": postgres.url}


def in_memory(folder, sink, gzip):
    return {"ours": relays.batchproc(folder, sink, gzip=gzip)} | relays.peers_in_memory(folder, sink, gzip)


def on_disk(folder, sink, gzip):
    makers = {"disk": relays.batchproc, "Collector": relays.collector}
    return {name: make(folder, sink, gzip=gzip, durable=True) for name, make in makers.items()}


def costs_of(bench, sink, contenders, protocol, size, count, **options):
    loads = {name: Load(one, sink, protocol, size, count, **options) for name, one in contenders.items()}
    return bench.medians(loads, ROUNDS)


def costs_in(case, bench, sink, contenders, mib=16):
    size, count = relays.volume(case.shape, mib)
    return costs_of(
        bench, sink, contenders, case.protocol, size, count, shape=case.shape, clients=case.threads
    )


def target_for(case):
    return 2 if case.shape == "typical" else 1


@pytest.mark.vary
def test_daemon_in_memory(bench, tmp_path, case):
    with serve(case.protocol, tls=case.tls) as sink:
        costs = costs_in(case, bench, sink, in_memory(tmp_path, sink, case.gzip))
    bench.report_beside_best(f"Memory, {case}", "µs/span", costs.pop("ours"), costs, times=target_for(case))


@pytest.mark.parametrize(("intake", "output"), [("http", "grpc"), ("grpc", "http")])
def test_daemon_between_protocols(bench, tmp_path, intake, output):
    with serve(output) as sink:
        costs = costs_of(bench, sink, in_memory(tmp_path, sink, True), intake, *relays.volume("typical", 16))
    label = f"Memory, {intake} to {replace(USUAL, protocol=output)}"
    bench.report_beside_best(label, "µs/span", costs.pop("ours"), costs, times=2)


@pytest.mark.parametrize(
    ("intake", "size", "count"),
    [("http", 1, 1000), ("http", 16, 1000), ("grpc", 1, 1000), ("grpc", 16, 1000), ("json", 512, 12)],
)
def test_daemon_by_request(bench, tmp_path, intake, size, count):
    with serve("http") as sink:
        costs = costs_of(bench, sink, in_memory(tmp_path, sink, True), intake, size, count)
    label = f"Memory, {intake} requests of {size} to {USUAL}"
    bench.report_beside_best(label, "µs/span", costs.pop("ours"), costs, times=1)


@pytest.mark.vary
def test_daemon_on_durable_stores(bench, tmp_path, case, shared_stores):
    with serve(case.protocol, tls=case.tls) as sink:
        flags, prefix = relays.flags_for(sink, case.gzip), f"?prefix=bench_{os.urandom(4).hex()}"
        shared = {
            name: Daemon(tmp_path / name, *flags, store=url + prefix) for name, url in shared_stores.items()
        }
        costs = costs_in(case, bench, sink, on_disk(tmp_path, sink, case.gzip) | shared, 8)
    peer = costs.pop("Collector"), "Collector on disk"
    bench.report(f"Disk, {case}", "µs/span", costs.pop("disk"), *peer, times=target_for(case))
    for store, cost in costs.items():
        bench.report(f"{store}, {case}", "µs/span", cost, *peer, times=1)


@pytest.mark.short
def test_daemon_from_grpc_to_disk(bench, tmp_path):
    with serve("http") as sink:
        costs = costs_of(bench, sink, on_disk(tmp_path, sink, True), "grpc", *relays.volume("typical", 8))
    label = f"Disk, grpc to {USUAL}"
    bench.report(label, "µs/span", *costs.values(), "Collector on disk", times=2, floor=1)
