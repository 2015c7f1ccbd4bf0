"""What the two probes share. Neither draws from the `random` module, whose sequence is the application's."""

from collections import deque
from enum import Enum
from types import FunctionType
from typing import Any

from batchproc.internals.exporters import require

VALUES = {"text": "four", "int": 1, "float": 0.5, "bool": True, "list": ["a"], "none": ()}
_FIRST_REAL_TIME = 10**6  # the probes' own timestamps are smaller


def with_globals(function: Any, **replaced: object) -> FunctionType:
    return FunctionType(function.__code__, function.__globals__ | replaced, closure=function.__closure__)


def describe(value: Any, ignored: frozenset[str] = frozenset(), name: str = "") -> object:
    """Plain data that is equal for objects that hold the same. Clock readings count as one value."""
    if type(value) is int and ("time" in name or "nano" in name):
        return min(value, _FIRST_REAL_TIME)
    if isinstance(value, dict):
        return [(key, describe(item, ignored, str(key))) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), [describe(item, ignored) for item in value]
    if isinstance(value, str | int | float | Enum | None):
        return type(value), value
    fields = getattr(value, "__dict__", {}).items()
    found = {key: describe(item, ignored, key) for key, item in fields if key not in ignored}
    return type(value).__name__, found


def require_same(stock: dict[str, object], ours: dict[str, object]) -> None:
    for step, outcome in stock.items():
        require(outcome == ours[step], f"it differs in {step}")
