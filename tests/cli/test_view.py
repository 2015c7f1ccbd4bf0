"""Where `batchproc view` reads from, and what it picks out."""

import gzip
import re
import signal

import pytest

from batchproc import Destination
from batchproc.signals import Signal
from tests.cli.running import fill, finish, on_terminal, run, snapshot, start
from tests.support.daemon import request_of
from tests.view.samples import attributes, drawn, exception, log, logs, metrics, outline, span, spans

MIXED = b"".join(
    [
        spans(span("fine", trace=0xA1), span("slow", end=900, trace=0xA2), span("failed", trace=0xB)),
        spans(span("cut", trace=0xC, attributes=attributes({"batchproc.interrupted": True}))),
        spans(
            span("raised", trace=0xD, events=[exception("E", "m")]), span("logged", trace="0" * 16 + "e" * 16)
        ),
        logs(log("x", 1, trace="0" * 16 + "e" * 16, severity=17), log("chat"), log("alarm", severity=21)),
        metrics({"name": "counter", "sum": {"dataPoints": [{"asInt": 1}]}}),
        spans(span("x", 2, 1, 400, 500, trace=0xB, error="")),
    ]
)
WORDS = "fine slow failed cut raised logged chat alarm counter"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", WORDS),
        ("--errors", "failed cut raised logged alarm"),
        ("--slow 500", "slow failed"),
        ("--slow 501", "slow"),
        ("--slow 500 --errors", "failed"),
        ("--trace A2", "slow"),
        ("--trace 0xB" + "F" * 31, "failed"),
        ("--trace " + "e" * 16, "logged"),
        ("--trace a1 --errors", ""),
    ],
)
def test_filters_judge_whole_traces(tmp_path, flags, expected):
    found = re.findall("|".join(WORDS.split()), " ".join(drawn(tmp_path, MIXED, *flags.split())))
    assert sorted(found) == sorted(expected.split())


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["--trace", "a"], 2, "starts several trace ids, such as a1f"),
        (["--trace", "99"], 1, "no trace id starts with 99"),
        (["--trace", "xyz"], 2, "hexadecimal"),
        (["--slow", "soon"], 2, "--slow"),
        (["--slow", "5000"], 0, "nothing matches"),
        (["absent"], 2, "cannot read absent"),
    ],
)
def test_when_nothing_is_drawn_it_says_why(tmp_path, arguments, code, cause):
    (tmp_path / "a").write_bytes(MIXED)
    result = run("view", tmp_path / "a", *arguments)
    assert (result.code, result.out) == (code, "")
    assert cause in result.words


def test_files_of_any_form_are_joined_and_a_bad_line_costs_only_itself(tmp_path):
    (tmp_path / "a").write_bytes(
        gzip.compress(spans(span("second", start=5, trace=2)) + b"junk\n" + spans(span("first")))
    )
    (tmp_path / "b").write_bytes(logs(log("hello", 1)))
    result = run("view", tmp_path / "a", tmp_path / "b", env={"COLUMNS": "100"})
    assert outline(result.out.splitlines()) == ["first", "   INFO hello", "second"]
    assert result.code == 1 and "a, line 2" in result.err


def test_a_spool_is_drawn_and_left_as_it_was(default_spool):
    fill(default_spool, Destination("http://127.0.0.1:1"), ["a"], ["b"])
    fill(default_spool, Destination("http://127.0.0.1:1"), ["hello"], signal=Signal.LOGS)
    before = snapshot(default_spool), sorted(default_spool.rglob("*"))
    for arguments in ([default_spool], ["--spool"], ["--store", default_spool]):
        result = run("view", *arguments)
        assert result.code == 0
        assert sorted(re.findall(r"(?m)^[ab] |hello", result.out)) == ["a ", "b ", "hello"]
    assert (snapshot(default_spool), sorted(default_spool.rglob("*"))) == before


def test_with_no_input_on_a_terminal_it_asks_for_some():
    result = on_terminal("view")
    assert result.code == 2 and "name the files" in result.err


def test_a_pipe_is_drawn_as_it_goes_and_an_interrupt_loses_nothing():
    process = start("view")
    process.stdin.write(spans(span("orphan", 2, 1, trace=2)) + spans(span("first")))
    process.stdin.flush()
    assert any(line.startswith(b"first") for line in process.stdout)
    process.send_signal(signal.SIGINT)
    result = finish(process, spans(span("parting", trace=3)))
    assert result.code == 130
    assert "orphan" in result.out and "parting" in result.out


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    (tmp_path / "a").write_bytes(request_of(map(str, range(5000))))
    process = start("view", tmp_path / "a")
    assert process.stdout.readline().startswith(b"trace")
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_a_trace_whose_ends_are_far_apart_in_a_long_pipe_is_whole():
    filler = b"".join(
        spans(*(span("x" * 200, trace=f"{n:016x}{m:016x}") for m in range(500))) for n in range(1, 61)
    )
    data = spans(span("root")) + filler + spans(span("bad", 2, 1, error=""))
    result = finish(start("view", "--errors", env={"COLUMNS": "100"}), data)
    assert outline(result.out.splitlines()) == ["root", "└─ ✗ bad"]
