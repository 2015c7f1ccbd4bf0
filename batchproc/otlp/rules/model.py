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

    def concern(self, signal: Signal) -> bool:
        return bool(self.error) or any(signal in rule.signals for rule in self.rules)
