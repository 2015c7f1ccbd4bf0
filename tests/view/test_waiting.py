"""When a trace is drawn, on a clock that the test sets."""

import contextlib
import re

import pytest

from batchproc.otlp.from_json import from_json
from batchproc.view.choice import Choice
from batchproc.view.screen import Screen
from batchproc.view.viewer import Viewer
from tests.view.samples import log, logs, outline, span, spans


class Watched:
    def __init__(self, choice, max_bytes):
        self._written = []
        self.viewer = Viewer(Screen(), self._written.append, choice, max_bytes, spills=False)

    def at(self, now, *requests):
        """The lines that are drawn at that time, once the requests have come."""
        for request in requests:
            self.viewer.add(*from_json(request)[:2], now)
        self.viewer.tick(now)
        lines, self._written[:] = "".join(self._written).splitlines(), []
        return lines


@pytest.fixture
def watch(env):
    env("", COLUMNS=200, TERM="xterm", NO_COLOR=1)
    with contextlib.ExitStack() as stack:

        def make(max_bytes=1 << 20, **choice):
            stack.callback((watched := Watched(Choice(**choice), max_bytes)).viewer.close)
            return watched

        yield make


def test_a_trace_waits_for_its_root_and_then_for_quiet(watch):
    at = (watched := watch()).at
    assert (
        at(0, logs(log("hello", 2))) == at(5, spans(span("child", 2, 1))) == at(14, spans(span("root"))) == []
    )
    assert at(14.5, spans(span("other", 3, 1))) == at(15.25) == []
    assert outline(at(15.5)) == ["root", "├─ child", "│     INFO hello", "└─ other"]
    assert not watched.viewer.is_waiting


def test_neither_a_missing_root_nor_steady_traffic_holds_a_trace_for_ever(watch):
    at = watch().at
    assert at(0, spans(span("orphan", 2, 1))) == at(9) == []
    assert outline(at(10)) == ["(missing span 0000000000000001)", "└─ orphan"]
    drawn = [at(20 + n, spans(span("busy", 2 + n, 1, trace=2))) for n in range(31)]
    assert not any(drawn[:30]) and "31 spans" in drawn[30][1]


def test_logs_outside_traces_do_not_wait(watch):
    assert watch().at(0, logs(log("now")))[0].endswith("INFO now")


def test_late_records_are_marked_in_their_trace_and_a_repeated_batch_draws_nothing(watch):
    at, first = watch().at, spans(span("root"), span("call", 2, 1))
    at(0, first)
    assert outline(at(1)) == ["root", "└─ call"]
    assert at(2, first) == at(3) == at(4, spans(span("served", 3, 2)), logs(log("done", 1))) == []
    assert "late: 1 span and 1 log came after the trace was drawn" in (lines := at(5))[1]
    assert outline(lines) == ["root", "│  INFO done", "└─ call", "   └─ + served"]


def test_a_late_root_takes_in_its_children(watch):
    at = watch().at
    at(0, spans(span("child", 2, 1)))
    assert at(10) and not at(60, spans(span("root")))
    assert outline(at(61)) == ["+ root", "└─ child"]


def test_in_a_large_trace_a_late_span_is_drawn_with_its_parent_alone(watch):
    at = watch().at
    at(0, spans(*(span(f"s{n}", n, n - 1) for n in range(1, 100))))
    assert at(1) and not at(2, spans(span("late", 100, 50)))
    assert outline(at(3)) == ["s50", "└─ + late"]


def test_a_trace_that_matches_only_later_is_drawn_whole(watch):
    at = watch(errors=True).at
    assert at(0, spans(span("root"))) == at(5) == at(100, spans(span("bad", 2, 1, error=""))) == []
    assert outline(lines := at(101)) == ["root", "└─ ✗ bad"]
    assert "late" not in lines[0]


def test_past_the_size_limit_the_oldest_are_drawn_early_and_then_forgotten(watch):
    at = watch(max_bytes=20_000).at
    lines = [line for n in range(500) for line in at(0, spans(span(f"s{n}x", 2, 1, trace=f"{n + 1:032x}")))]
    early = re.findall(r"s(\d+)x", "".join(lines))
    assert len(early) > 400
    assert early + re.findall(r"s(\d+)x", "".join(at(10))) == [str(n) for n in range(500)]
    at(11, *(spans(span("root", trace=f"{n:032x}")) for n in (1, 500)))
    assert ["late" in line for line in at(12) if line.startswith("trace")] == [False, True]
