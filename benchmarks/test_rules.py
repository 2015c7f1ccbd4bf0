"""What rules cost: in the daemon beside the Collector's processors, and in the library beside no rules."""

import dataclasses

import pytest

from batchproc.settings.rules import for_daemon
from benchmarks import relays, whole
from benchmarks.relays import Load
from benchmarks.sink import serve
from benchmarks.trial import Trial
from tests.support.rules import add_equivalents, write_example

NEARLY_ALL = 99.99999999  # so that each span is sampled, rewritten and counted at the sink


def test_daemon_with_rules(bench, tmp_path):
    with serve("http") as sink:
        ours = relays.batchproc(tmp_path, sink, gzip=True)
        ours.flags += "--rules", write_example(tmp_path, NEARLY_ALL)
        theirs = add_equivalents(relays.collector(tmp_path, sink, gzip=True), 99.9999)
        loads = {one: Load(one, sink, "http", *relays.volume("typical", 8)) for one in (ours, theirs)}
        costs = bench.medians(loads, 5)
    bench.report("Daemon, a rule of each kind", "µs/span", *costs.values(), "Collector", times=2)


@pytest.mark.parametrize(("pattern", "most"), [(False, 1.0), (True, 3.0)], ids=["plain", "pattern"])
def test_library_with_rules(bench, installed, tmp_path, pattern, most):
    rules = for_daemon(write_example(tmp_path, NEARLY_ALL))
    rules = rules._replace(rules=tuple(one for one in rules.rules if pattern or not one.pattern))
    ruled = dataclasses.replace(installed, spool=str(tmp_path / "ruled"), rules=rules)
    with serve("http") as sink:
        with_rules, without = bench.medians(
            {one: Trial(whole.spans, sink, one) for one in (ruled, installed)}, 11
        ).values()
    label = "Added by a rule of each kind" + ("" if pattern else " but a pattern")
    bench.report(label, "µs/span", with_rules - without, limit=most)


def test_open_spans_without_the_accelerator(bench, ours, tmp_path):
    untracked = dataclasses.replace(ours, spool=str(tmp_path / "untracked"), options={"open_spans": False})
    with serve("http") as sink:
        tracked, without = bench.medians(
            {one: Trial(whole.spans, sink, one) for one in (ours, untracked)}, 31
        ).values()
    bench.report(
        "Added by tracking open spans, without the accelerator", "µs/span", tracked - without, limit=0.5
    )
