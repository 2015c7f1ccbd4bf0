"""The native log encoder: the stock one is its oracle, and any body at all is delivered."""

import functools
import threading
from collections import OrderedDict, UserString, deque
from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import count
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.sdk.resources import Resource

from batchproc.internals import layout
from batchproc.signals import Signal
from tests.support import strategies
from tests.support.strategies import SDK, examples, logs_api, logs_sdk

if SDK < (1, 39):
    pytest.skip("logs need SDK 1.39", allow_module_level=True)

pytestmark = pytest.mark.native

codec = layout.codec(Signal.LOGS)
encode_logs = import_module(
    "opentelemetry.exporter.otlp.proto.common." + ("log_encoder" if SDK >= (1, 46) else "_log_encoder")
).encode_logs


def make_record(body=None, **fields):
    return logs_sdk.ReadWriteLogRecord(logs_api.LogRecord(body=body, **fields))


def decoded(record):
    return logs_pb2.LogRecord.FromString(codec.encode(record))


def plain(value):
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [plain(item) for item in value.array_value.values]
        case "kvlist_value":
            return {item.key: plain(item.value) for item in value.kvlist_value.values}
        case field:
            return getattr(value, field)


def delivered(body):
    return plain(decoded(make_record(body)).body)


class Printable:
    def __init__(self, action):
        self.action = action

    def __str__(self):
        self.action()
        return "printed"

    def __repr__(self):
        return "represented"


class Numbers(Sequence):
    """Endless, unless given an exception to raise after two items."""

    def __init__(self, error=None):
        self.error = error

    def __len__(self):
        return 1

    def __getitem__(self, index):
        if self.error and index == 2:
            raise self.error
        return index


class Table(Mapping):
    def __init__(self, error=None):
        self.numbers = Numbers(error)

    def __len__(self):
        return 1

    def __iter__(self):
        return count()

    def __getitem__(self, key):
        return self.numbers[key]


def raiser(error):
    def action(*_):
        raise error

    return action


def test_this_sdk_is_recognised():
    assert layout.recognised(Signal.LOGS)


@examples(250)
@given(strategies.log_records())
def test_a_log_record_decodes_as_the_stock_one_does(record):
    assert decoded(record) == encode_logs([record]).resource_logs[0].scope_logs[0].log_records[0]


def test_a_record_without_a_resource_gets_the_default_one():
    resource = logs_pb2.ResourceLogs.FromString(codec.resource(None)).resource
    assert {item.key for item in resource.attributes} == set(Resource.create({}).attributes)


@pytest.mark.parametrize("severity", [None, *logs_api.SeverityNumber], ids=lambda s: getattr(s, "name", s))
def test_errors_go_first_and_debug_logs_last(severity):
    priorities = {"ERROR": 0, "FATAL": 0, "TRACE": 2, "DEBUG": 2}
    record = make_record(severity_number=severity)
    readable = logs_sdk.ReadableLogRecord(record.log_record, record.resource)
    assert (
        codec.priority(record)
        == codec.priority(readable)
        == priorities.get(severity and severity.name[:5], 1)
    )


@pytest.mark.parametrize(("severity", "sent"), [(17, 17), ("loud", 0), (-1, 0), (2**70, 0)])
def test_a_severity_that_is_not_the_enums_costs_no_record(severity, sent):
    assert decoded(make_record(severity_number=severity)).severity_number == sent


def test_a_lone_surrogate_is_replaced_in_every_string():
    def encoded(text):
        fields = {"severity_text": text, "event_name": text, "attributes": {text: text}}
        return decoded(
            make_record({text: [text, Printable(int), UserString(text)]}, observed_timestamp=1, **fields)
        )

    assert encoded("\ud83e") == encoded("\ufffd")


def test_none_and_bytes_stay_as_they_are_and_other_objects_become_text():
    body = [None, b"\xff", PurePosixPath("/a"), {1}, UserString("ab"), ValueError("why")]
    assert delivered(body) == [None, b"\xff", "/a", "{1}", "ab", "why"]


def test_an_integer_is_decimal_past_pythons_digit_limit_and_hexadecimal_when_vast():
    assert delivered(-(10**20_000)) == "-1" + "0" * 20_000
    assert delivered({10**5000: 1}) == {"1" + "0" * 5000: 1}
    assert delivered(1 << 4_000_000) == "0x1" + "0" * 1_000_000


def test_a_cycle_becomes_a_placeholder_and_a_repeat_does_not():
    shared = [1]
    body = {"first": shared, "second": shared}
    body["self"] = [body]
    assert delivered(body) == {"first": [1], "second": [1], "self": ["<cycle>"]}


def test_an_object_whose_str_raises_is_still_readable():
    class Unprintable:
        __str__ = __repr__ = raiser(OverflowError())
        __class__ = property(raiser(ValueError()))

    assert delivered([Printable(raiser(ValueError())), Unprintable()]) == [
        "represented",
        "<unprintable Unprintable>",
    ]


def test_a_container_that_raises_keeps_what_was_read():
    body = [Numbers(OSError()), Table(OSError()), "after"]
    assert delivered(body) == [
        [0, 1, "<unreadable Numbers>"],
        {"0": 0, "1": 1, "<unreadable Table>": None},
        "after",
    ]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("make", [Numbers, Table, lambda error: Printable(raiser(error))])
def test_an_interrupt_or_exit_propagates(make, error):
    with pytest.raises(error):
        delivered({"body": [make(error)]})


def test_a_str_that_logs_does_not_disturb_the_outer_record():
    inner = []
    assert delivered(["a" * 5000, Printable(lambda: inner.append(delivered("b" * 5000)))]) == [
        "a" * 5000,
        "printed",
    ]
    assert inner == ["b" * 5000]


def test_a_str_that_logs_itself_without_end_is_delivered():
    body = functools.reduce(lambda inner, _: {"k": inner}, range(25), Printable(lambda: codec.encode(record)))
    record = make_record(body)
    assert b"printed" in codec.encode(record)


@pytest.mark.parametrize("cls", [dict, OrderedDict, strategies.subclass(dict)])
def test_a_str_that_changes_its_mapping_does_not_change_the_record(cls):
    body = cls(
        first=Printable(lambda: (body.clear(), body.update(dict.fromkeys(range(99))))), last=[str(1.5)]
    )
    assert delivered(body) == {"first": "printed", "last": ["1.5"]}


@pytest.mark.parametrize("cls", [list, strategies.subclass(list)])
@pytest.mark.parametrize("change", [list.clear, lambda body: body.extend(body)])
def test_a_str_that_changes_its_list_does_not_change_the_record(cls, change):
    body = cls([Printable(lambda: change(body)), [str(1.5)]])
    assert delivered(body) == ["printed", ["1.5"]]


def test_a_str_that_changes_its_deque_cuts_it_short():
    body = deque([Printable(lambda: body.clear()), 1])
    assert delivered(body)[0] == "printed"


@pytest.mark.parametrize(
    "make",
    [Numbers, Table, lambda: functools.reduce(lambda inner, _: [inner] * 10, range(40), 0)],
    ids=["sequence", "mapping", "exponential"],
)
def test_a_body_without_end_stops_at_the_size_limit(make):
    with pytest.raises(OverflowError):
        codec.encode(make_record(make()), 100_000)


def test_other_threads_may_change_a_body_while_it_is_encoded():
    mapping, items, done = {}, [], threading.Event()

    def churn():
        while not done.is_set():
            mapping.update({f"key{n}": [f"text{n}", Printable(int)] for n in range(40)})
            items.extend(mapping.values())
            mapping.clear()
            items.clear()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(2000):
            seen_mapping, seen_items = delivered([mapping, items])
            assert all(
                value == [key.replace("key", "text"), "printed"] for key, value in seen_mapping.items()
            )
            assert all(item[1] == "printed" for item in seen_items)
    finally:
        done.set()
        thread.join()
