"""What the options of `batchproc view` accept, and what they add."""

import os

import pytest
from rich.cells import cell_len

from tests.cli.running import finish, run, start
from tests.view.samples import attributes, drawn, log, logs, outline, span, spans

ID = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.mark.parametrize("typed", [" 4BF92F\n", "4bf9 2f35", "4bf92f35-77b3-4da6-a3ce-929d0e0e4736"])
def test_a_trace_id_may_be_typed_in_groups(tmp_path, typed):
    data = spans(span("wanted", trace=ID), span("other"))
    assert outline(drawn(tmp_path, data, "--trace", typed)) == ["wanted"]


def test_with_standard_input_closed_it_asks_for_a_source():
    result = finish(start("view", preexec_fn=lambda: os.close(0)), None)
    assert result.code == 2 and "name the files" in result.err


def test_attributes_are_drawn_on_request_and_a_long_one_hides_no_other(tmp_path):
    tags = {"key": "tags", "value": {"arrayValue": {"values": [{"intValue": 1}, {"boolValue": True}]}}}
    root = span("root", attributes=[*attributes({"prompt": "a\n" * 5000, "status": 500}), tags])
    data = spans(root, span("child", 2, 1, attributes=attributes({"db": "orders"}))) + logs(log("hello", 2))
    assert outline(drawn(tmp_path, data)) == ["root", "└─ child", "      INFO hello"]
    assert outline(drawn(tmp_path, data, "--attributes")) == [
        *("root", "│  prompt = a", *["│           a"] * 6, "│           a…"),
        *("│  status = 500", "│  tags = [1, true]", "└─ child", "      db = orders", "      INFO hello"),
    ]


@pytest.mark.parametrize("columns", [20, 100])
def test_attributes_stay_text_and_fit_the_screen(tmp_path, columns):
    text = "\x1b[2J\u202e注文\nforged" * 30
    data = spans(span("root", attributes=attributes({text: text, "empty": ""})))
    lines = drawn(tmp_path, data, "--attributes", columns=columns)
    assert all(line.isprintable() and cell_len(line) <= columns for line in lines)
    assert not any(line.startswith("forged") for line in lines)
    assert lines[-1] == "   empty ="


def test_attributes_are_not_a_filter(tmp_path):
    (tmp_path / "a").write_bytes(spans())
    assert "no records to draw" in run("view", tmp_path / "a", "--attributes").err
