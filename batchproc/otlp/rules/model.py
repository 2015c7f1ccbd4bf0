"""A rule that has been checked. `settings/rules.py` reads them."""

from enum import IntEnum
from typing import NamedTuple

from batchproc.signals import Signal

Scalar = str | bool | int | float
Pairs = tuple[tuple[str, Scalar], ...]

# The values of both are shared with the C extension.
Action = IntEnum("Action", "DROP REMOVE MASK TRUNCATE SET SAMPLE", start=0)
Subject = IntEnum("Subject", "RESOURCE SCOPE NAME SEVERITY ATTRIBUTES", start=0)


class Condition(NamedTuple):
    subject: Subject
    key: str  # empty unless the subject has attributes
    wanted: Scalar  # text is a glob


class Rule(NamedTuple):
    name: str
    action: Action
    signals: frozenset[Signal]
    where: tuple[Condition, ...] = ()
    keys: tuple[str, ...] = ()
    pattern: str = ""
    replacement: str = "***"
    max_bytes: int = 0
    resource: Pairs = ()
    attributes: Pairs = ()
    overwrite: bool = False
    percent: float = 100.0


class Rules(NamedTuple):
    rules: tuple[Rule, ...] = ()
    error: str = ""
    """Why an application's rules could not be read. Nothing may then be exported."""
    in_code: bool = False  # they were given to one constructor, which may therefore raise

    def then(self, later: "Rules") -> "Rules":
        """Both lists, since one source of rules must never switch another off."""
        rules = list(self.rules)
        for rule in later.rules:
            if all(one._replace(name="") != rule._replace(name="") for one in self.rules):
                taken = any(one.name == rule.name for one in rules)
                rules.append(rule._replace(name=f"{rule.name} ({len(rules) + 1} of all)") if taken else rule)
        return Rules(tuple(rules), self.error or later.error, self.in_code or later.in_code)

    def concern(self, signal: Signal) -> bool:
        return bool(self.error) or any(signal in rule.signals for rule in self.rules)
