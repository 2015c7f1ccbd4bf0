"""What is drawn for each kind of record, and for traces that are not well formed."""

import random
import re

import pytest
from rich.cells import cell_len

from tests.view.samples import attributes, drawn, exception, log, logs, metrics, outline, span, spans

STACK = (
    'Traceback:\n  File "app.py", line 3, in main\n    pay()\n  File "pay.py", line 9, in pay\nKeyError: 1'
)


def test_a_trace_is_a_tree_with_services_durations_and_bars_whatever_the_order(tmp_path):
    data = spans(span("charge", 4, 3, 50, 75, error="declined"), service="bank")
    data += logs(log("paying", 3, severity=13))
    data += spans(span("pay", 3, 1, 50, 100), span("load", 2, 1, 0, 25), span("checkout"))
    heading, *rows = drawn(tmp_path, data, columns=90)
    assert re.fullmatch(r"trace 1f{31}  2023-11-1\d \d\d:\d\d:20.000  100 ms  4 spans  1 error", heading)
    assert rows == [
        "checkout                        shop   100 ms ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━",
        "├─ load                         shop    25 ms ━━━━━━━━━━━",
        "└─ pay                          shop    50 ms                       ━━━━━━━━━━━━━━━━━━━━━━",
        "   │  WARN paying",
        "   └─ ✗ charge                  bank    25 ms                       ━━━━━━━━━━━",
        "         ✗ declined",
    ]


@pytest.mark.parametrize(
    ("stack", "origin"),
    [(STACK, "at pay (pay.py:9)"), ("E\n\tat Pay.run(Pay.java:9)\n\tat Main", "at Pay.run(Pay.java:9)")],
)
def test_an_exception_is_shown_once_where_it_was_raised(tmp_path, stack, origin):
    failed = {"error": "KeyError: 1", "events": [exception("KeyError", "1", stack)]}
    data = spans(span("outer", **failed), span("inner", 2, 1, **failed))
    assert outline(drawn(tmp_path, data)) == [
        "✗ outer",
        "└─ ✗ inner",
        "      ✗ KeyError: 1",
        f"        {origin}",
    ]


def test_an_interrupted_span_is_told_from_a_failed_one(tmp_path):
    marked = attributes({"batchproc.interrupted": True})
    heading, row, why = drawn(tmp_path, spans(span("job", error="killed", attributes=marked)))
    assert "1 interrupted" in heading and "error" not in heading
    assert row.startswith("job") and row.endswith("╍╍╍")
    assert why == "   interrupted: killed"


def test_spans_and_logs_whose_span_is_missing_are_drawn_under_its_place(tmp_path):
    data = spans(span("root"), span("a", 2, 9), span("b", 3, 9)) + logs(log("lost", 8), log("bare", trace=1))
    assert outline(drawn(tmp_path, data)) == [
        "root",
        "(missing span 0000000000000009)",
        "├─ a",
        "└─ b",
        "(missing span 0000000000000008)",
        "   INFO lost",
        "(no span)",
        "   INFO bare",
    ]


def test_cycles_are_broken_and_named(tmp_path):
    data = spans(span("tail", 4, 2), span("a", 1, 2, 0), span("b", 2, 1), span("self", 3, 3))
    assert outline(drawn(tmp_path, data)) == [
        "b",
        "│  cycle it is its own ancestor",
        "├─ tail",
        "└─ a",
        "self",
        "   cycle it is its own ancestor",
    ]


def test_every_span_of_a_random_graph_is_drawn_once(tmp_path):
    choose = random.Random(1).randrange
    records = [
        span(f"s{n}x", choose(12), choose(14), choose(99), choose(99), trace=choose(1, 16))
        for n in range(300)
    ]
    names = re.findall(r"s\d+x", "\n".join(drawn(tmp_path, spans(*records))))
    assert sorted(names) == sorted(record["name"] for record in records)


def test_a_repeated_span_is_drawn_once_but_another_with_its_id_is_not_hidden(tmp_path):
    lines = drawn(tmp_path, spans(span("a")) + spans(span("a"), span("b")), columns=120)
    assert "2 spans  1 duplicate not shown" in lines[0]
    assert outline(lines) == ["a", "b"]


def test_odd_times_are_named_and_every_timed_span_has_a_bar(tmp_path):
    untimed = span("untimed", 5, 1, startTimeUnixNano="0", endTimeUnixNano="0")
    data = spans(
        span("root"),
        span("zero", 2, 1, 100, 100),
        span("back", 3, 1, 50, 20),
        span("early", 4, 1, -30, 9),
        untimed,
    )
    lines = drawn(tmp_path, data + spans(span("last", trace=2, endTimeUnixNano=str(2**64 - 1))))
    assert "  130 ms  " in lines[0]
    assert outline(lines)[:7] == [
        "root",
        "├─ untimed",
        "├─ early",
        "│     clock skew it starts 30 ms before its parent",
        "├─ back",
        "│     clock skew it ends 30 ms before it starts",
        "└─ zero",
    ]
    assert sum(line.endswith(tuple("━╸╺")) for line in lines) == 5
    assert "531 y" in lines[-1]


@pytest.mark.parametrize(
    "parent_of", [lambda n: n - 1, lambda n: n > 1, lambda n: n % 10_000 + 1], ids=["deep", "wide", "cycle"]
)
def test_ten_thousand_spans_take_a_line_each(tmp_path, parent_of):
    lines = drawn(tmp_path, spans(*(span(f"s{n}x", n, parent_of(n)) for n in range(1, 10_001))))
    assert len(set(re.findall(r"s\d+x", "".join(lines)))) == 10_000
    assert len(lines) <= 10_002 and max(map(len, lines)) <= 100


def test_a_trace_too_large_to_hold_is_drawn_in_parts(tmp_path):
    records = [span(f"s{n}x", n, 1, error="e" * 2000) for n in range(2, 2502)]
    text = "\n".join(drawn(tmp_path, spans(*records), columns=40))
    assert re.findall(r"part (\d) of a large trace", text) == ["1", "2"]
    assert len(re.findall(r"s\d+x", text)) == 2500


@pytest.mark.parametrize("columns", [20, 27, 39, 40, 60, 72, 133])
def test_no_line_is_wider_than_the_screen_and_durations_line_up(tmp_path, columns):
    names = ["注文を確定する" * 9, "🚀 launch 👩‍💻", "cafe\u0301", "x" * 500, "ａ" * 3]  # noqa: RUF001
    records = [
        span(names[n % 5], n, n - 1, events=[exception(names[0], names[3], STACK)]) for n in range(1, 31)
    ]
    data = spans(*records[:9], service="倉庫" * 20) + spans(*records[9:])
    data += logs(*(log(name, n) for n in (0, 1, 30, 99) for name in names), service="倉庫" * 20)
    lines = drawn(
        tmp_path, data + metrics({"name": names[0], "gauge": {"dataPoints": [{"asInt": 1}]}}), columns=columns
    )
    assert max(map(cell_len, lines)) <= columns
    ends = [
        cell_len(found[0]) for line in lines if (found := re.match(r"(?!trace|2023).*\S.*   100 ms", line))
    ]
    assert (len(ends), len(set(ends))) == (30, 1)


def test_without_room_for_a_column_a_change_of_service_is_named(tmp_path):
    data = spans(span("a"), span("b", 2, 1)) + spans(span("c", 3, 2), service="bank")
    assert outline(drawn(tmp_path, data, columns=50))[-3:] == ["a [shop]", "└─ b", "   └─ c [bank]"]


def test_users_text_stays_text_in_every_field(tmp_path):
    text = "[red]\x1b[2J\x9b\u202e\r\x07\u2028"
    event = exception(text, text, f"\tat {text}")
    data = spans(span(text + "\nforged", error=text + "!", events=[event, {"name": text}]), service=text)
    data += logs(
        log(text, 1), log(text + "\ntrace forged", severity=0, severityText=text), service=text + "2"
    )
    data += metrics({"name": text, "unit": text, "sum": {"dataPoints": [{"asInt": 1}]}}, service=text)
    lines = drawn(tmp_path, data, columns=200)
    assert all(line.isprintable() for line in lines)
    assert "".join(lines).count(r"[red]\x1b[2J\x9b\u202e\r\x07\u2028") == 10  # the other fields are cut short
    assert not any(line.startswith(("forged", "trace forged")) for line in lines)


def test_joiners_are_kept_in_emoji_but_shown_in_ascii(tmp_path):
    assert outline(drawn(tmp_path, spans(span("👩‍💻 a\u200db")))) == ["👩‍💻 a\\u200db"]


def test_logs_outside_traces_have_their_time_service_and_level(tmp_path):
    structured = {"kvlistValue": {"values": attributes({"user": 7, "new": True})}}
    failed = attributes({"exception.type": "KeyError", "exception.stacktrace": STACK})
    records = log("one\ntwo"), log("") | {"body": structured}, log("oops", severity=18, attributes=failed)
    lines = drawn(tmp_path, logs(*records, log("", attributes=attributes({"k": "v"})), log("many\n" * 50)))
    assert [line[24:].strip() for line in lines] == [
        *("shop INFO one", "two", "shop INFO {user=7, new=true}", "shop ERROR oops", "KeyError"),
        *("at pay (pay.py:9)", "shop INFO k=v", "shop INFO many", *["many"] * 6, "many…"),
    ]


def test_each_metric_takes_a_line(tmp_path):
    def points(*given):
        return {"dataPoints": [one | {"attributes": attributes({"n": n})} for n, one in enumerate(given)]}

    twice = [{"asInt": 9, "timeUnixNano": 2}, {"asInt": 5, "timeUnixNano": 1}]
    data = metrics(
        {"name": "sum", "unit": "By", "sum": points({"asInt": 1000}, {"asInt": 500})},
        {"name": "cumulative", "sum": {"dataPoints": twice, "aggregationTemporality": 2}},
        {"name": "delta", "sum": {"dataPoints": twice, "aggregationTemporality": 1}},
        {"name": "gauge", "unit": "1", "gauge": points({"asDouble": 0.25}, {"asInt": 3}, {"flags": 1})},
        {"name": "histogram", "unit": "s", "histogram": points({"count": 4, "sum": 2, "max": 1.5})},
        {"name": "exponential", "exponentialHistogram": points({"count": 0})},
        {"name": "summary", "summary": points({"count": 2, "sum": "NaN"})},
        {"name": "empty"},
    )
    assert [" ".join(line.split()) for line in drawn(tmp_path, data)[1:]] == [
        "sum 1,500 By (2 series)",
        "cumulative 9",
        "delta 14",
        "gauge 0.25 to 3 (2 series)",
        "histogram count 4, mean 0.5 s, max 1.5 s",
        "exponential count 0",
        "summary count 2, mean nan",
        "empty no value",
    ]


def test_spaces_of_any_script_are_text(tmp_path):
    text = "3:00\u202fPM\u00a0注\u3000文"
    lines = drawn(tmp_path, spans(span(text), span("b", 2, 1)) + logs(log(text + "\x07", 1)))
    assert outline(lines) == [text, f"│  INFO {text}\\x07", "└─ b"]
    assert cell_len(lines[1]) == cell_len(lines[3])
