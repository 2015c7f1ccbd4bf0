"""`send` and `spool replay`, beside the relays doing the nearest thing that they can.

A command runs in an interpreter that has already imported it. Beside `send`, the relays get the file's
requests over HTTP. Beside `spool replay`, the Collector empties a disk queue that filled during an outage.
"""

import contextlib
import io
import shutil
from time import process_time

import pytest

from benchmarks import relays
from benchmarks.cases import Case
from benchmarks.relays import Load, cpu_seconds
from benchmarks.sink import serve
from benchmarks.trial import Sample, Trial

ROUNDS = 3


def command(sink, arguments, spans, restore=None):
    """Each round runs a command that sends *spans*, without the interpreter's start.

    *restore* is a folder and the place to copy it to before each.
    """
    from batchproc.cli.main import app

    def run():
        if restore:
            shutil.copytree(*restore, dirs_exist_ok=True)
        cpu = process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            app(list(map(str, arguments)), standalone_mode=False)
        return Sample(spans, process_time() - cpu)

    run()
    yield
    while True:
        yield run()


def compare_send(bench, folder, case, intake, size, count):
    """The peers get the file's requests over HTTP."""
    as_json = intake == "json"
    requests = relays.requests_of(size, case.shape, as_json)
    with (file := folder / "traces").open("wb") as out:
        for n in range(count):
            request = requests[n % len(requests)]
            out.write(request + b"\n" if as_json else len(request).to_bytes(4, "big") + request)
    with serve(case.protocol, tls=case.tls) as sink:
        peers = relays.peers_in_memory(folder, sink, case.gzip)
        arguments = ("send", file, "--signal", "traces", *relays.flags_for(sink, case.gzip))
        trials = {"ours": Trial(command, sink, arguments, size * count)}
        trials |= {
            name: Load(one, sink, intake, size, count, shape=case.shape) for name, one in peers.items()
        }
        costs = bench.medians(trials, ROUNDS)
    label = f"send{' of JSON lines' * as_json}, {case}"
    bench.report_beside_best(label, "µs/span", costs.pop("ours"), costs, times=1)


@pytest.mark.vary(threads=(1,))
def test_send(bench, tmp_path, case):
    compare_send(bench, tmp_path, case, "http", *relays.volume(case.shape, 12))


def test_send_json(bench, tmp_path):
    compare_send(bench, tmp_path, Case(gzip=True), "json", 512, 48)


class Backlog(Load):
    """A trial: the Collector takes requests during an outage, and is timed as it empties its disk queue."""

    def round(self):
        with self._sink.outage():
            self.offer(self._count)
            before, cpu = self._sink.count, cpu_seconds(self._relay.process.pid)
        sent = self._count * self._size
        self._sink.wait_for(before + sent)
        return Sample(sent, cpu_seconds(self._relay.process.pid) - cpu, {}, self._sink.count - before)


@pytest.mark.vary(threads=(1,))
def test_spool_replay(bench, tmp_path, case):
    size, count = relays.volume(case.shape, 8)
    with serve(case.protocol, tls=case.tls) as sink:
        daemon = relays.batchproc(tmp_path, sink, gzip=case.gzip, durable=True)
        with contextlib.ExitStack() as outage, Load(daemon, sink, "http", size, 0, shape=case.shape) as load:
            outage.enter_context(sink.outage())  # until the daemon has been killed
            load.offer(count)
        collector = relays.collector(tmp_path, sink, gzip=case.gzip, durable=True)
        (sending,) = collector.config["exporters"].values()
        # One batch waits in memory, and the rest on disk.
        del sending["sending_queue"]["batch"]
        sending["sending_queue"]["num_consumers"] = 1
        sending["retry_on_failure"] = {"initial_interval": "50ms", "max_interval": "50ms"}
        arguments = ("spool", "replay", tmp_path / "copy", *relays.flags_for(sink, case.gzip))
        trials = {
            "ours": Trial(command, sink, arguments, size * count, (daemon.store, tmp_path / "copy")),
            "Collector": Backlog(collector, sink, "http", size, count, shape=case.shape),
        }
        costs = bench.medians(trials, ROUNDS)
    bench.report(f"spool replay, {case}", "µs/span", *costs.values(), "Collector", times=1)
