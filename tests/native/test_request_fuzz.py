"""Seeded random requests, whole and damaged, with protobuf's own parser and JSON mapping as oracles.

For a longer run, set FUZZ_ROUNDS.
"""

import base64
import ctypes
import itertools
import json
import math
import os
import random
import struct

import pytest
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from batchproc._native import split, survey
from batchproc.otlp.from_json import from_json
from batchproc.otlp.requests import describe, is_repeated, repair, request_type, validate
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
ID_SIZES = {"trace_id": 16, "span_id": 8, "parent_span_id": 8}
RECORD_LISTS = {"spans", "log_records", "data_points"}
each_signal = pytest.mark.parametrize("signal", Signal, ids=lambda signal: signal.label)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def wire_field(number, wire_type, body):
    return varint(number << 3 | wire_type) + (varint(len(body)) if wire_type == 2 else b"") + body


def random_value(rng, field, depth):
    """The wire type and body of one value."""
    if field.message_type:
        return 2, random_message(rng, field.message_type, depth + 1)
    if field.type == field.TYPE_STRING:
        return 2, "".join(rng.choices('abcdefg"\n\0é€🦊', k=rng.choice([0, 1, 7, 9, 70]))).encode()
    if field.type == field.TYPE_BYTES:
        return 2, rng.randbytes(ID_SIZES.get(field.name, rng.randrange(9)))
    if field.type == field.TYPE_DOUBLE:
        return 1, struct.pack("<d", rng.choice([0, math.inf, -math.inf, math.nan, 1e300, rng.random()]))
    if field.type in (field.TYPE_FIXED64, field.TYPE_SFIXED64):
        return 1, rng.randbytes(8)
    if field.type == field.TYPE_FIXED32:
        return 5, rng.randbytes(4)
    if field.enum_type:
        return 0, varint(rng.randrange(-1, len(field.enum_type.values) + 1))
    return 0, varint(rng.getrandbits(rng.choice([1, 8, 64])))


def random_message(rng, message, depth=0):
    """A valid message as no encoder would write it: shuffled, with repeats and unknown fields."""
    data = message.oneofs_by_name.get("data")
    skipped = rng.sample(list(data.fields), len(data.fields) - 1) if data else []
    parts = []
    for field in message.fields:
        if field in skipped or depth > 8:
            times = 0
        elif field.name in RECORD_LISTS or field.name.startswith(("resource_", "scope_", "metrics")):
            times = rng.choice([0, 1, 2, 2, 3])
        elif data and field.containing_oneof == data:
            times = rng.random() < 0.9
        else:
            times = rng.choice([0, 0, 0, 0, 0, 1, 1, 2])
        for _ in range(times):
            wire_type, body = random_value(rng, field, depth)
            if is_repeated(field) and wire_type != 2 and rng.random() < 0.5:
                wire_type, body = 2, body * rng.randrange(3)
            parts.append(wire_field(field.number, wire_type, body))
    while rng.random() < 0.15:
        unknown = rng.choice([(0, b"\x81\x01"), (1, bytes(8)), (2, rng.randbytes(5)), (5, bytes(4))])
        parts.append(wire_field(rng.choice([30, 33, 999, 2**29 - 1]), *unknown))
    rng.shuffle(parts)
    return b"".join(parts)


def random_requests(signal):
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        yield rng, random_message(rng, request_type(signal).DESCRIPTOR)


def priority(record):
    if hasattr(record, "status"):
        return 0 if record.status.code == 2 else 1
    severity = getattr(record, "severity_number", 0)
    return 0 if severity >= 17 else 2 if 1 <= severity <= 8 else 1


def flatten(message, envelopes=()):
    """Each record, as its priority, its bytes, and the bytes of all the envelopes around it."""
    fields = message.DESCRIPTOR.fields_by_name
    names = [name for name in fields if name.startswith(("resource_", "scope_", "metrics"))]
    names += RECORD_LISTS & set(fields)
    name = names[0] if names else message.WhichOneof("data")
    if name is None:
        return []
    envelope = type(message)()
    envelope.CopyFrom(message)
    envelope.ClearField(name)
    envelopes += (name, envelope.SerializeToString())
    children = getattr(message, name) if names else [getattr(message, name)]
    if name in RECORD_LISTS:
        return [(priority(record), record.SerializeToString(), envelopes) for record in children]
    return [record for child in children for record in flatten(child, envelopes)]


def records(signal, payload):
    return flatten(request_type(signal).FromString(payload))


def priority_counts(found):
    return tuple(sum(record[0] == priority for record in found) for priority in range(3))


@each_signal
def test_pieces_hold_the_wanted_records_in_order_in_their_envelopes(signal):
    for rng, payload in random_requests(signal):
        original = records(signal, payload)
        assert validate(signal, payload) == priority_counts(original)
        for _ in range(4):
            max_bytes, max_items = rng.randrange(len(payload) + 2), rng.choice([1, 2, 5, 1000])
            priorities = rng.choice([7, rng.randrange(8)])
            pieces = split(signal, payload, max_bytes, max_items, priorities)
            regrouped = []
            for piece, count in pieces:
                held = records(signal, piece)
                assert 1 <= count == len(held) == sum(validate(signal, piece)) <= max_items
                if len(piece) > max_bytes and count > 1:
                    smallest = split(signal, piece, 0, 1)
                    envelope = max(
                        len(p) - len(record[1]) for (p, _), record in zip(smallest, held, strict=True)
                    )
                    assert envelope > max_bytes / 2
                regrouped += held
            assert regrouped == [record for record in original if priorities >> record[0] & 1]


def damage(rng, payload):
    data = bytearray(payload)
    for _ in range(rng.choice([1, 1, 1, 3])):
        at = rng.randrange(len(data) + 1)
        if rng.random() < 0.8 and at < len(data):
            data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
        else:
            data[at : at + rng.choice([0, 1, len(data)])] = rng.choice([b"", b"\x80" * 9, rng.randbytes(2)])
    return bytes(data)


def unpadded(data):
    """A copy without the spare byte that ends a `bytes`, so that a sanitizer sees any over-read."""
    return (ctypes.c_char * len(data)).from_buffer_copy(data)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, DecodeError) as error:
        return error


def collector_would_refuse(message):
    """Protobuf lets these pass: an id of the wrong size, a known field with the wrong wire type."""
    if any(field.field_number in message.DESCRIPTOR.fields_by_number for field in UnknownFieldSet(message)):
        return True
    for field, value in message.ListFields():
        if field.name in ID_SIZES and len(value) != ID_SIZES[field.name]:
            return True
        if field.message_type and any(map(collector_would_refuse, value if is_repeated(field) else [value])):
            return True
    return False


@each_signal
def test_damaged_requests_are_accepted_only_if_backends_would_accept_them(signal):
    stricter = ("wire type", "id must be", "second data field", "overlong", "invalid field tag")
    outcomes = set()
    for rng, whole in random_requests(signal):
        for _ in range(10):
            payload = damage(rng, whole)
            counts = outcome(validate, signal, unpadded(payload))
            parsed = outcome(request_type(signal).FromString, payload)
            refused = isinstance(counts, ValueError)
            outcomes.add(refused)
            if not refused:
                assert not isinstance(parsed, Exception)
                assert not collector_would_refuse(parsed)
                assert counts == priority_counts(flatten(parsed))
            elif not isinstance(parsed, Exception):
                assert any(cause in str(counts) for cause in stricter)

            surveyed = outcome(survey, signal, unpadded(payload))
            pieces = outcome(split, signal, unpadded(payload), rng.randrange(2000), rng.randrange(1, 9))
            if isinstance(surveyed, ValueError):
                assert str(pieces) == str(surveyed)
            else:
                assert sum(sum(survey(signal, piece)) for piece, _ in pieces) == sum(surveyed)
            assert describe(signal, payload).isprintable()
    assert outcomes == {True, False}


@each_signal
def test_a_damaged_request_is_repaired_to_a_valid_one_unless_its_framing_is_broken(signal):
    outcomes = set()
    for rng, whole in random_requests(signal):
        for _ in range(10):
            result = outcome(repair, signal, unpadded(damage(rng, whole)))
            if isinstance(result, ValueError):
                assert "[" not in str(result)  # no place within a resource
                continue
            payload = bytes(result.payload)
            assert validate(signal, payload) == result.counts == priority_counts(records(signal, payload))
            outcomes.add(result.rejection is None)
    assert outcomes == {True, False}


@each_signal
def test_rejecting_one_resource_changes_no_record_of_the_others(signal):
    bad = wire_field(1, 2, wire_field(1, 0, b"\1"))
    for _, payload in random_requests(signal):
        result = repair(signal, payload + bad + payload)
        assert records(signal, result.payload) == records(signal, payload * 2)
        assert result.rejection.records == 0


def test_text_is_valid_exactly_when_python_can_decode_it():
    edges = [0x00, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    leads = [0x80, 0xBF, 0xC1, 0xC2, 0xDF, 0xE0, 0xE1, 0xED, 0xEF, 0xF0, 0xF1, 0xF4, 0xF5, 0xFF]
    rng = random.Random(0)
    for size in range(4):
        for sequence in itertools.product(leads, *[edges] * size):
            text = b"a" * rng.randrange(20) + bytes(sequence) + b"a" * rng.choice([0, 1, 9])
            refusal = outcome(validate, Signal.LOGS, unpadded(wire_field(1, 2, wire_field(3, 2, text))))
            assert isinstance(refusal, ValueError) == isinstance(outcome(text.decode), ValueError), text
            repaired = repair(Signal.LOGS, wire_field(1, 2, wire_field(3, 2, text))).payload
            assert repaired == wire_field(1, 2, wire_field(3, 2, text.decode(errors="replace").encode()))


def test_long_text_is_repaired_as_python_decodes_it():
    text = b"".join(random.Random(0).choices([b"a", b"\xff", b"\xf0\x9f", "€🦊".encode()], k=500_000))
    repaired = repair(Signal.LOGS, wire_field(1, 2, wire_field(3, 2, text))).payload
    assert repaired == wire_field(1, 2, wire_field(3, 2, text.decode(errors="replace").encode()))


def with_hex_ids(members):
    ids = {"traceId", "spanId", "parentSpanId", *ID_SIZES} & set(members)
    return members | {key: base64.b64decode(members[key]).hex() for key in ids}


@each_signal
def test_json_agrees_with_protobufs_mapping_apart_from_ids(signal):
    for rng, payload in random_requests(signal):
        message = request_type(signal).FromString(payload)
        message.DiscardUnknownFields()
        expected = json_format.MessageToJson(message, use_integers_for_enums=True)
        assert json.loads(to_json(signal, payload)) == json.loads(expected, object_hook=with_hex_ids)

        text = json_format.MessageToJson(
            message, preserving_proto_field_name=rng.random() < 0.5, use_integers_for_enums=rng.random() < 0.5
        )
        encoded = from_json(json.dumps(json.loads(text, object_hook=with_hex_ids)), signal).payload
        assert request_type(signal).FromString(encoded).SerializeToString() == message.SerializeToString()


@each_signal
def test_damaged_json_gives_a_valid_request_or_a_value_error(signal):
    odd = [
        None,
        True,
        -1,
        2**64,
        10**400,
        0.5,
        math.nan,
        math.inf,
        "",
        "é",
        "\ud800",
        "1e999",
        "²",
        [],
        [[]],
        {},
    ]
    outcomes = set()
    for rng, payload in random_requests(signal):
        text = to_json(signal, payload)
        objects = []
        document = json.loads(text, object_hook=lambda members, seen=objects: seen.append(members) or members)
        if members := rng.choice(objects):
            members[rng.choice(list(members))] = rng.choice(odd)
        for data in json.dumps(document), damage(rng, text.encode()):
            result = outcome(from_json, data, signal)
            outcomes.add(isinstance(result, ValueError))
            if not isinstance(result, ValueError):
                assert validate(*result[:2]) == result.counts == priority_counts(records(*result[:2]))
    assert outcomes == {True, False}
