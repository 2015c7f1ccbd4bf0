"""`batchproc check --try`: what the rules would do to the records in a file."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from batchproc import _native
from batchproc.cli import inputs, output
from batchproc.cli.output import Exit, fail
from batchproc.host.diagnostics import counted, printable
from batchproc.otlp.payloads import Encoded
from batchproc.otlp.requests import describe
from batchproc.otlp.rules.compiled import MERGED, RuleSet
from batchproc.otlp.rules.model import Rules
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal

MOST_SHOWN = 20


class _Trial:
    def __init__(self, rules: Rules) -> None:
        self._sets = {signal: RuleSet(rules, signal) for signal in Signal}
        self.by_rule: dict[str, Counter[str]] = {rule.name: Counter() for rule in rules.rules}
        self.totals: Counter[str] = Counter()
        self.examples: list[dict[str, Any]] = []

    def add(self, signal: Signal, payload: bytes) -> None:
        request, applied = Encoded.of(signal, payload), self._sets[signal].apply(payload)
        kept, merged = Encoded.of(signal, applied.request).records, applied.dropped.get(MERGED, 0)
        self.totals.update(read=request.records, kept=kept, merged=merged)
        for record in request.split(most_items=1):
            if record.records:
                self._follow(signal, record.data)

    def _follow(self, signal: Signal, record: bytes) -> None:
        steps, before = [], record
        for name, rule in self._sets[signal].compiled.items():
            after, dropped, _ = _native.apply_rule(rule, before)
            if after != before:
                self.by_rule[name]["dropped" if dropped else "changed"] += 1
                steps.append((name, before, None if dropped else after))
            before = after
        if steps and len(self.examples) < MOST_SHOWN:
            shown = [{"rule": name, "changes": _changes(signal, *sides)} for name, *sides in steps]
            self.examples.append({"record": describe(signal, record), "steps": shown})


def _changes(signal: Signal, before: Any, after: Any) -> list[dict[str, Any]] | None:
    """None if the record was dropped."""
    if after is None:
        return None
    old, new = (dict(_leaves(json.loads(to_json(signal, one)), "")) for one in (before, after))
    paths = [path for path in old | new if old.get(path) != new.get(path)]
    return [{"field": path, "before": old.get(path), "after": new.get(path)} for path in paths]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The scalars in a request of one record, by a path that leaves out its envelopes."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict) and "key" in item:
                yield from _leaves(item.get("value") or "", f"{path}.{item['key']}")
            else:
                yield from _leaves(item, f"{path}[{index}]" if path else "")
    elif isinstance(value, dict):
        for name, inner in value.items():
            wraps = name.endswith(("Spans", "Logs", "Metrics", "Value")) or name in _ENVELOPES
            yield from _leaves(inner, path if wraps else f"{path}.{name}".lstrip("."))
    else:
        yield path, value


_ENVELOPES = (
    "spans logRecords metrics gauge sum histogram exponentialHistogram summary dataPoints values".split()
)


def try_rules(rules: Rules, path: str, signal: Signal | None, *, as_json: bool) -> Exit:
    if not rules.rules:
        fail("there are no rules to try; give --rules FILE, or --config FILE with [[rules]]", Exit.USAGE)
    trial, faults = _Trial(rules), 0
    try:
        with open(0 if path == "-" else path, "rb") as stream:
            for found in inputs.read(stream, signal, lambda _: None):
                if isinstance(found, inputs.Fault):
                    output.note(f"{', '.join(filter(None, (path, found.place)))}: {found.cause}")
                    faults += 1
                else:
                    trial.add(found.valid.signal, found.valid.payload)
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}", Exit.USAGE)
    totals = {name: trial.totals[name] for name in ("read", "kept", "merged")}
    by_rule = {
        name: {"changed": one["changed"], "dropped": one["dropped"]} for name, one in trial.by_rule.items()
    }
    if as_json:
        output.print_json({"records": totals, "rules": by_rule, "examples": trial.examples})
    else:
        _print_examples(trial.examples)
        for rule in rules.rules:
            effects = [f"{what} {counted(n, 'records')}" for what, n in by_rule[rule.name].items() if n]
            output.say(f"{rule.name} ({rule.action.name.lower()}): {', '.join(effects) or 'had no effect'}")
        merged = f", after {totals['merged']:,} were merged into identical series" if totals["merged"] else ""
        output.say(f"{totals['kept']:,} of {counted(totals['read'], 'records')} would be sent{merged}")
    return Exit.FAILED if faults else Exit.OK


def _print_examples(examples: list[dict[str, Any]]) -> None:
    def text(value: object) -> str:
        return printable(json.dumps(value, ensure_ascii=False), 100)

    for example in examples:
        output.say(example["record"])
        for step in example["steps"]:
            if step["changes"] is None:
                output.say(f"  {step['rule']}: dropped")
            for change in step["changes"] or ():
                before, after = change["before"], change["after"]
                how = f"= {text(after)}" if before is None else f"{text(before)} -> {text(after)}"
                output.say(f"  {step['rule']}: {change['field']} {'removed' if after is None else how}")
        output.say("")
