"""Random rules on random requests give what the model gives."""

import itertools
import os
from random import Random

import pytest

from batchproc import _native
from batchproc.otlp.requests import request_type, validate
from batchproc.otlp.rules.compiled import RuleSet
from batchproc.settings.files import SettingsError
from batchproc.settings.rules import for_daemon
from batchproc.signals import Signal
from tests.otlp.rules import model
from tests.support.rules import apply, needs_re2

pytestmark = [pytest.mark.native, needs_re2]

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
KEYS = ["a", "url.path", "Password", "user.password", "clé", "n"]
WORDS = ["", "a", "ab", "1234", "é", "日本語", "🔑", "\n", "secret", " ", "/health", "x" * 130, "y" * 5000]
GLOBS = ["*", "a*", "*b", "?", "*é*", "??*4", "/health*", "*a*b*", "", "日?語", "5*", "*secret*"]
PATTERNS = [
    r"\d{3}",
    "secret",
    "^a",
    "[a-c]+",
    r"\bab\b",
    "(?:é)+",
    "(?i)SECRET|x{100}",
    r"\Aab",
    "a\nb?",
    "y+",
]
STATES = [
    "",
    "",
    "a=1",
    "ot=th:f",
    "a=1, ot=rv:ffffffffffffff;th:4;x:y ,b=2",
    "ot=rv:00000000000001",
    "ot=th:zz",
]
UNKNOWN = b"\xfa\x7f\x06secret\xf8\x7e\x01"  # two fields that no version of OTLP has


class Maker:
    def __init__(self, seed):
        self.chance, self._times = Random(seed), itertools.count(1)
        self.pick = self.chance.choice

    def some(self, make, most=3):
        return [make() for _ in range(self.chance.randint(0, most))]

    def text(self):
        return "".join(self.chance.choices(WORDS, [9] * 11 + [2, 0.3], k=self.chance.randint(0, 3)))

    def scalar(self):
        return self.pick([self.text(), self.text(), True, False, 0, 1, 503, -7, 1.0, 2.5])

    def value(self, depth=0):
        if depth < 3 and (roll := self.chance.random()) < 0.25:
            nested = {"kvlist_value": {"values": self.pairs(depth + 1)}}
            array = {"array_value": {"values": self.some(lambda: self.value(depth + 1))}}
            return nested if roll < 0.1 else array if roll < 0.2 else {"bytes_value": self.text().encode()}
        value = self.scalar()
        return {
            {str: "string_value", bool: "bool_value", int: "int_value"}.get(
                type(value), "double_value"
            ): value
        }

    def pairs(self, depth=0):
        return [
            {"key": key, "value": self.value(depth)}
            for key in self.chance.sample(KEYS, self.chance.randint(0, 3))
        ]

    def trace_id(self):
        return self.pick([self.chance.randbytes(16)] * 5 + [b"", bytes(16)])

    def span(self):
        events = self.some(lambda: {"name": self.text(), "attributes": self.pairs()}, 2)
        links = self.some(lambda: {"trace_state": self.text(), "attributes": self.pairs()}, 1)
        own = {
            "trace_id": self.trace_id(),
            "trace_state": self.pick(STATES),
            "status": {"message": self.text()},
        }
        return own | {"name": self.text(), "attributes": self.pairs(), "events": events, "links": links}

    def log(self):
        severity = {
            "severity_number": self.chance.randint(0, 24),
            "severity_text": self.pick(["", "INFO", "x"]),
        }
        return severity | {"trace_id": self.trace_id(), "body": self.value(), "attributes": self.pairs()}

    def metric(self):
        kind = self.pick(["sum", "gauge", "histogram", "exponential_histogram", "summary"])

        def point():
            exemplars = {} if kind == "summary" else {"exemplars": [{"filtered_attributes": self.pairs()}]}
            return {"attributes": self.pairs(), "time_unix_nano": next(self._times), **exemplars}

        return {"name": self.text(), "description": self.text(), kind: {"data_points": self.some(point)}}

    def request(self, signal):
        plural, records, make = [
            ("spans", "spans", self.span),
            ("logs", "log_records", self.log),
            ("metrics", "metrics", self.metric),
        ][signal]

        def scope():
            return {"scope": {"name": self.text(), "attributes": self.pairs()}, records: self.some(make, 4)}

        def resource():
            given = self.pick([{}, *[{"resource": {"attributes": self.pairs()}}] * 4])
            return given | {"schema_url": self.text(), f"scope_{plural}": self.some(scope, 2)}

        return request_type(signal)(**{f"resource_{plural}": [resource(), *self.some(resource, 1)]})

    def rule(self, signal):
        settings = {
            "drop": {},
            "remove": {"keys": self.chance.sample(["*PASS*", "a", "url.*", "cl?", "?"], 2)},
            "mask": {"pattern": self.pick(PATTERNS), "replacement": self.pick(["***", "", "ü" * 70])},
            "truncate": {"max_bytes": self.pick([1, 2, 5, 127, 4096])},
            "set": {"attributes": {self.pick(KEYS): self.scalar()}, "overwrite": self.pick([True, False])},
            "sample": {"percent": self.pick([0, 10, 25, 50, 100])},
        }
        action = self.pick(list(settings)[: 5 if signal is Signal.METRICS else 6])
        rule, where = {"action": action, "signals": [signal.label], **settings[action]}, {}
        paths = [f"resource.{self.pick(KEYS)}", f"attributes.{self.pick(KEYS)}", "scope", "name"]
        if action == "set" and self.pick([True, False]):
            rule["resource"], paths = {key: self.scalar() for key in self.chance.sample(KEYS, 2)}, paths[:1]
        for path in self.chance.sample(paths, min(self.pick([0, 0, 1, 1, 2]), len(paths))):
            where[path] = self.pick(GLOBS + [True, 1, 503, 2.5] * ("." in path))
        if signal is Signal.LOGS and "resource" not in rule and self.chance.random() < 0.3:
            where["severity"] = self.pick(["info", "DEBUG", "?r*", "x", 9])
        rule["where"] = where
        try:
            for_daemon([rule])
        except SettingsError:  # it would make different processes' metrics the same
            return self.rule(signal)
        return rule


@pytest.mark.parametrize("signal", Signal, ids=lambda signal: signal.label)
def test_a_request_comes_out_as_the_model_has_it(signal):
    changes = drops = 0
    for seed in range(ROUNDS):
        maker = Maker(seed)
        rules, given = [maker.rule(signal) for _ in range(1 + seed % 4)], maker.request(signal)
        given.MergeFromString(UNKNOWN)
        compiled, data, dropped = RuleSet(for_daemon(rules), signal).compiled, given.SerializeToString(), {}
        for name, rule in compiled.items():  # one at a time, so that no series is merged
            data, dropped[name], _ = _native.apply_rule(rule, data)
        ours = type(given).FromString(data)
        expected = type(given).FromString(given.SerializeToString())
        counts = {f"rule {n}": model.apply(rule, signal, expected) for n, rule in enumerate(rules, 1)}
        assert ours == expected, (seed, rules)
        assert dropped == counts, (seed, rules)
        assert UNKNOWN in ours.SerializeToString()
        changes, drops = changes + (ours != given), drops + any(dropped.values())
    assert changes > ROUNDS / 3 and drops > ROUNDS / 20


def test_unknown_fields_within_a_changed_record_pass_through():
    request = request_type(Signal.TRACES)(resource_spans=[{"scope_spans": [{"spans": [{"name": "secret"}]}]}])
    request.resource_spans[0].scope_spans[0].spans[0].MergeFromString(UNKNOWN)
    after, _ = apply([{"action": "mask", "pattern": "secret"}], Signal.TRACES, request)
    assert after.resource_spans[0].scope_spans[0].spans[0].SerializeToString() == b"*\x03***" + UNKNOWN


@pytest.mark.parametrize("signal", Signal, ids=lambda signal: signal.label)
def test_a_valid_request_stays_valid_and_a_mangled_one_does_no_harm(signal):
    valid = 0
    for seed in range(ROUNDS):
        maker = Maker(seed)
        rules = RuleSet(for_daemon([maker.rule(signal) for _ in range(3)]), signal)
        data = bytearray(maker.request(signal).SerializeToString())
        for _ in range(maker.pick([1, 1, 5])):
            data[maker.chance.randrange(len(data))] = maker.pick([0, 0x0A, 0x12, 0x4A, 0x80, 0xFF, 1, 5])
        after = bytes(data)
        for rule in rules.compiled.values():
            after = _native.apply_rule(rule, after)[0]
        try:
            validate(signal, data)
        except ValueError:
            continue
        valid += 1
        validate(signal, after)
    assert valid > ROUNDS / 10
