"""Interleaved rounds under pytest-benchmark, and the closing table."""

import contextlib
import dataclasses
import statistics
from pathlib import Path

import pytest

from benchmarks import cases, machine, table
from benchmarks.apps import Contender

ROWS = {}
"""By the subject of a test file, such as "logs"."""


class _Clock:
    """pytest-benchmark's timer. The work is in other processes, so it moves by what they report."""

    now = 0.0

    @classmethod
    def cpu_per_record(cls):
        return cls.now


def pytest_addoption(parser):
    parser.addoption("--tables", type=Path, help="write the results to this file, as Markdown")
    parser.addoption(
        "--without-native", action="store_true", help="give our processors a subclassed exporter"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "short: part of make bench-short")
    config.addinivalue_line("markers", "vary(short=(), **values): the values of the `case` argument")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("vary"):
        values = dict(mark.kwargs)
        short = values.pop("short", ())
        found = cases.every(**values)
        marks = {case: [pytest.mark.short] for case in short}
        metafunc.parametrize("case", [pytest.param(c, id=c.id, marks=marks.get(c, ())) for c in found])


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=_Clock.cpu_per_record, group="our CPU time per record"))


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["packages"] = machine.versions()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    yield
    if rows := [row for rows in ROWS.values() for row in rows]:
        setting = machine.describe(config.hook.pytest_benchmark_generate_machine_info(config=config))
        terminalreporter.section("results")
        for line in [*table.text(rows), *setting]:
            terminalreporter.line(line)
        if path := config.option.tables:
            path.write_text("\n".join([*setting, "", table.tally(rows), *table.grids(ROWS), ""]), "utf-8")
            terminalreporter.line(f"Wrote {path}.")


class Samples(list):
    """One contender's rounds."""

    def median(self, name):
        return statistics.median(s.figures[name] if name in s.figures else getattr(s, name) for s in self)


class Bench:
    def __init__(self, benchmark, rows, case):
        self._case = case
        self._benchmark = benchmark
        self._rows = rows

    def interleave(self, trials, rounds):
        """Keep the trials running and take their rounds in turn, so that noise falls on all alike."""
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(trial) for trial in trials]
            return self._measure(lambda: [trial.round() for trial in running], rounds)

    def medians(self, trials, rounds):
        """`interleave` trials that are given by name, and return each one's median cost."""
        taken = self.interleave(trials.values(), rounds)
        return {name: samples.median("cost") for name, samples in zip(trials, taken, strict=True)}

    def afresh(self, make_trials, rounds=1):
        """Like `interleave`, with new processes for each round."""

        def run_once(trial):
            with trial:
                return trial.round()

        return self._measure(lambda: [run_once(trial) for trial in make_trials()], rounds)

    def report(self, *args, **kwargs):
        """Add a `Row` to the table and to pytest-benchmark's JSON."""
        row, case = table.Row(*args, **kwargs), self._case
        if case:
            row = dataclasses.replace(
                row, place=(row.label.removesuffix(f", {case}"), case.setting, case.shape)
            )
        self._rows.append(row)
        self._benchmark.extra_info[row.label] = dataclasses.asdict(row)
        if row.regressed:
            pytest.fail(
                f"{row.label}: {row.ratio:.1f}x better than {row.peer}, under the floor of {row.floor}x"
            )

    def report_beside_best(self, label, unit, ours, peers, **target):
        best, *rest = sorted(peers, key=peers.get)
        self.report(label, unit, ours, peers[best], best, others={one: peers[one] for one in rest}, **target)

    def _measure(self, take_round, rounds):
        """Return `Samples` for each trial. The first one's cost is what pytest-benchmark records."""
        taken = []

        def timed():
            taken.append(take_round())
            _Clock.now += taken[-1][0].cost / 1e6

        self._benchmark.pedantic(timed, rounds=rounds)
        return [Samples(samples) for samples in zip(*taken, strict=True)]


@pytest.fixture
def case():
    """The `vary` marker overrides it."""


@pytest.fixture
def bench(benchmark, request, case):
    return Bench(benchmark, ROWS.setdefault(request.path.stem.removeprefix("test_"), []), case)


@pytest.fixture
def ours(tmp_path, pytestconfig):
    """Our defaults, but for the place of the spool."""
    return Contender(spool=str(tmp_path / "spool"), subclassed=pytestconfig.option.without_native)


@pytest.fixture
def installed(ours):
    return dataclasses.replace(ours, installs=True)


@pytest.fixture
def unspooled():
    return Contender(spool="off")


@pytest.fixture
def stock():
    return Contender()


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param
