"""Patterns that misbehave, series that collide, and mistakes in the rules themselves."""

import re

import pytest

from batchproc.otlp.requests import request_type
from batchproc.settings.files import SettingsError
from batchproc.settings.rules import for_daemon
from batchproc.signals import Signal
from tests.support.rules import EXAMPLE, apply, needs_re2, records_of

pytestmark = pytest.mark.native


def masked(pattern, *texts):
    logs = [{"body": {"string_value": text}} for text in texts]
    request = request_type(Signal.LOGS)(resource_logs=[{"scope_logs": [{"log_records": logs}]}])
    after, _ = apply([{"action": "mask", "pattern": pattern}], Signal.LOGS, request)
    return [record.body.string_value for record in records_of(after)]


@needs_re2
@pytest.mark.parametrize(
    ("pattern", "texts", "expected"),
    [
        (r"^\d+$", ["12", "a\n12", "34"], ["***", "a\n12", "***"]),
        (r"\d\z", ["1a", "a1", "2"], ["1a", "a***", "***"]),
        (r"(?-m)^a", ["ba", "ab"], ["ba", "***b"]),
        (r"a\sb", ["a", "b", "a b"], ["a", "b", "***"]),
        (r"(?s)x.*", ["x1", "2", "3x"], ["***", "2", "3***"]),
        (r"a\C", ["aéb"], ["***b"]),
        (r"\b", ["a b"], ["a b"]),
    ],
)
def test_each_text_is_matched_by_itself_and_in_whole_characters(pattern, texts, expected):
    assert masked(pattern, *texts) == expected


@needs_re2
def test_no_text_stalls_a_pattern():
    """Each of these would outlast the test's timeout, with backtracking or with one search after another."""
    assert masked("(a+)+$", "a" * 100_000 + "!") == ["a" * 100_000 + "!"]
    (text,) = masked("a(.*z)?", "a" * 600_000)
    assert set(text) == {"*"} and len(text) < 600_000


@needs_re2
@pytest.mark.full_speed
def test_a_long_text_with_many_matches_keeps_the_rest():
    assert masked(r"\d{4}", "the card 1234 was used " * 20_000) == ["the card *** was used " * 20_000]


def merged(kind, *points, **fields):
    points = [
        {"attributes": [{"key": "user", "value": {"int_value": number}}], "time_unix_nano": 9} | point
        for number, point in enumerate(points)
    ]
    metrics = [{"name": "m", kind: {"data_points": [point], **fields}} for point in points]
    request = request_type(Signal.METRICS)(resource_metrics=[{"scope_metrics": [{"metrics": metrics}]}])
    after, dropped = apply([{"action": "remove", "keys": "user"}], Signal.METRICS, request)
    found = [point for metric in records_of(after) for point in getattr(metric, kind).data_points]
    assert len(found) == len(records_of(after)) == len(points) - dropped.get("merged series", 0)
    return found


def test_sums_add_up_and_a_gauge_keeps_the_last():
    (total,) = merged(
        "sum", {"as_int": 2, "start_time_unix_nano": 5}, {"as_int": 3, "start_time_unix_nano": 4}
    )
    assert (total.as_int, total.start_time_unix_nano) == (5, 4)
    assert merged("sum", {"as_int": 2}, {"as_double": 0.5}, {"flags": 1})[0].as_double == 2.5
    assert merged("sum", {"as_int": 1 << 62}, {"as_int": 1 << 62})[0].as_double == 2.0**63
    assert [point.as_int for point in merged("gauge", {"as_int": 2}, {"as_int": 3})] == [3]
    (total,) = merged("sum", {"as_int": 2}, {"as_int": 3, "time_unix_nano": 10})
    assert (total.as_int, total.time_unix_nano) == (5, 10)


def test_a_retry_within_a_request_is_not_added_up_and_successive_points_stay_apart():
    def point(user, value, time):
        return {
            "attributes": [{"key": "user", "value": {"int_value": user}}],
            "as_int": value,
            "time_unix_nano": time,
        }

    points = point(1, 10, 8), point(2, 5, 8), point(1, 10, 8), point(1, 11, 9), point(2, 6, 9)
    assert [(one.as_int, one.time_unix_nano) for one in merged("sum", *points)] == [(15, 8), (17, 9)]


def test_histograms_add_up_over_the_bounds_that_they_share():
    one = {"count": 6, "sum": 30, "min": 1, "max": 20, "explicit_bounds": [1, 5], "bucket_counts": [1, 2, 3]}
    other = {"count": 3, "sum": 9, "min": 0, "explicit_bounds": [5, 7], "bucket_counts": [1, 1, 1]}
    (point,) = merged("histogram", one, other)
    assert (point.count, point.sum, point.min, point.HasField("max")) == (9, 39, 0, False)
    assert (point.explicit_bounds, point.bucket_counts) == ([5], [4, 5])
    (point,) = merged(
        "summary", {"count": 1, "sum": 2, "quantile_values": [{"value": 1}]}, {"count": 2, "sum": 3}
    )
    assert (point.count, point.sum, len(point.quantile_values)) == (3, 5, 0)


def test_exponential_histograms_add_up_at_the_coarser_scale():
    fine = {
        "count": 11,
        "scale": 1,
        "zero_count": 1,
        "positive": {"offset": -1, "bucket_counts": [1, 2, 3, 4]},
    }
    coarse = {"count": 12, "scale": 0, "positive": {"offset": 1, "bucket_counts": [5, 7]}}
    (point,) = merged("exponential_histogram", fine, coarse)
    assert (point.count, point.scale, point.zero_count) == (23, 0, 1)
    assert (point.positive.offset, point.positive.bucket_counts) == (-1, [1, 5, 9, 7])
    far = [
        {"count": 1, "scale": 20, "positive": {"offset": at, "bucket_counts": [1]}}
        for at in (-(10**9), 10**9)
    ]
    (point,) = merged("exponential_histogram", *far)
    edge = {"count": 1, "positive": {"offset": (1 << 31) - 1, "bucket_counts": [0, 1]}}
    assert sum(merged("exponential_histogram", edge, edge)[0].positive.bucket_counts) == 2
    assert sum(point.positive.bucket_counts) == 2 and len(point.positive.bucket_counts) <= 320


MISTAKES = [
    ({"action": "redact"}, "action must be drop or remove"),
    ({"action": "drop"}, "a drop rule needs where or signals, such as"),
    ({"action": "drop", "where": {}}, "a drop rule needs where"),
    ({"action": "drop", "were": {}}, "did you mean where?"),
    ({"action": "drop", "where": {"url.path": "/"}}, 'did you mean "attributes.url.path"?'),
    ({"action": "drop", "where": {"name": ["a", "b"]}}, "write several rules"),
    ({"action": "drop", "where": {"severity": 9}, "signals": ["traces"]}, "only logs have a severity"),
    ({"action": "drop", "signals": ["events"]}, "signals must be traces or logs or metrics"),
    ({"action": "remove", "keys": []}, "a remove rule needs keys"),
    ({"action": "remove", "keys": ["*.id"]}, 'give the rule signals = ["traces", "logs"]'),
    ({"action": "remove", "keys": ["a"], "pattern": "b"}, "a remove rule takes no pattern"),
    ({"action": "truncate", "max_bytes": 0}, "max_bytes must be a positive integer"),
    ({"action": "set", "resource": {"a": 1}, "where": {"name": "b"}}, "only where resource.KEY matches"),
    ({"action": "set", "attributes": {"a": 1 << 63}}, "does not fit 64 bits"),
    ({"action": "set", "attributes": {"a": "\ud800"}}, "not valid Unicode"),
    ({"action": "sample", "percent": 101}, "percent must be from 0 to 100"),
    ({"action": "sample", "percent": 1, "signals": "metrics"}, "metrics have no trace id"),
    pytest.param({"action": "mask", "pattern": "(?<=a)b"}, "no lookaround", marks=needs_re2),
    pytest.param({"action": "mask", "pattern": "a*"}, "use + in place of *", marks=needs_re2),
    pytest.param({"action": "mask", "pattern": "[0-9a-f-]{36}"}, "would be the same series", marks=needs_re2),
    ({"action": "remove", "keys": "a, attributes.b"}, 'leave out "attributes."'),
    ({"action": "drop", "where": {"severity": "<info"}}, "write a rule for each"),
    ({"action": "mask", "pattern": "\bword"}, "single quotes"),
]


@pytest.mark.parametrize(("rule", "advice"), MISTAKES)
def test_a_mistake_names_the_rule_and_the_fix(rule, advice):
    with pytest.raises(SettingsError, match=f"^rule 2.*{re.escape(advice)}"):
        for_daemon([{"action": "truncate", "max_bytes": 9}, rule])


@pytest.mark.parametrize("text", ["", "[rules]\naction = 'drop'", "[[rule]]\naction = 'drop'", "rules = ["])
def test_a_file_with_no_list_of_rules_is_a_mistake(tmp_path, text):
    (path := tmp_path / "rules.toml").write_text(text)
    with pytest.raises(SettingsError, match=r"rules\.toml"):
        for_daemon(path)


@needs_re2
def test_a_file_as_people_save_it_gives_the_same_rules(tmp_path):
    (clean := tmp_path / "clean.toml").write_text(EXAMPLE)
    text = EXAMPLE.replace('"attributes.url.path"', "attributes.url.path").replace(
        "max_bytes = 4096", "Max-Bytes = '4KiB'"
    )
    text = text.replace('action = "mask"', 'Action = " MASK "').replace("percent = 10", 'percent = "10%"')
    (messy := tmp_path / "messy.toml").write_bytes(text.replace("\n", " \r\n\r\n").encode("utf-8-sig"))
    assert for_daemon(f" {messy} ") == for_daemon(clean)
