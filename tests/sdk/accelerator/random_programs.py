"""What the random programs share. Each runs on stock code and accelerated, and prints all that it sees."""

import json
import logging
import random
import re
import sys
import warnings
from collections import deque
from collections.abc import Mapping
from enum import Enum
from http import HTTPStatus

import batchproc
from batchproc.internals.accelerator import instruments
from batchproc.sdk import accelerating

PLAIN = ["", "a", "abcd", "abcde", "é€😀", "x" * 300, 0, 1, -1, 2**70, 0.5, -0.0, 1.0, True, False]
SEQUENCES = [[], (), ["a", "bcdef"], (1, 2), [0.5], [True], [1, True], [1, "a"], [None], [[1]]]
ODD = [
    None,
    b"ab",
    b"\xff",
    bytearray(b"a"),
    {"k": [1]},
    HTTPStatus.OK,
    float("nan"),
    range(2),
    complex(1, 2),
]
KEYS = ["a", "b", "c", "d", "e", "é"]


def observed(value, depth=0):
    """The value as plain data, without the clock's readings or memory addresses."""
    if isinstance(value, str):
        return re.sub(r"20\d\d-\d\d-\d\dT[\d:.]+Z|at 0x[0-9a-f]+|\b1\d{18}\b", "…", value)
    if type(value) is int and 10**18 < value < 2 * 10**18 and depth >= 0:
        return "now"
    if isinstance(value, int | float | bytes | bytearray | range | complex | Enum | None) or depth > 12:
        return repr(value)
    if isinstance(value, Mapping):
        items = [[observed(key), observed(item, depth + 1)] for key, item in value.items()]
        return [type(value).__name__, items, getattr(value, "dropped", None)]
    if isinstance(value, list | tuple | deque):
        return [type(value).__name__, *(observed(item, depth + 1) for item in value)]
    opaque = re.search("Processor|Resource|Sampler|Based|function|method|Lock|lock", type(value).__name__)
    fields = {} if opaque else getattr(value, "__dict__", {})
    return [type(value).__name__, [[key, observed(fields[key], depth + 1)] for key in sorted(fields)]]


class Program:
    """Subclasses have the steps, as methods whose names begin with `step`. `WEIGHTS` favours some."""

    WEIGHTS = {}  # noqa: RUF012

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        # Half the programs stay mostly on the fast path.
        self.oddity = self.pick([0.0, 0.02, 0.1, 0.3])

    def odd(self):
        return self.random.random() < self.oddity

    def key(self):
        return self.pick(["", 1, None, "".join(["a", ""])] if self.odd() else KEYS)

    def value(self):
        return self.pick(ODD + SEQUENCES if self.odd() else PLAIN + SEQUENCES[:6])

    def attributes(self):
        return {self.key(): self.value() for _ in range(self.random.randrange(5))}

    def close(self):
        pass


def note(*seen):
    print(json.dumps(observed(seen)))


class _Noting(logging.Handler):
    def emit(self, record):
        note("logged", record.levelname, record.getMessage())


def prepare():
    """The command line has "stock" or "accelerated", the first seed and the number of programs."""
    logging.getLogger("opentelemetry").addHandler(_Noting())
    warnings.showwarning = lambda message, *_, **__: note("warned", str(message))
    if sys.argv[1] == "accelerated":
        batchproc.install()
        accelerating.CALLS_PER_PLAN = 0  # hundreds of providers would run out of plans
        instruments.SIGHTINGS_TO_LEARN = 2


def run(make, steps):
    names = sorted(name for name in dir(make) if name.startswith("step"))
    for seed in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
        random.seed(seed)
        program = make(seed)
        rare = [make.WEIGHTS.get(name, 5 * program.oddity) for name in names]
        for name in program.random.choices(names, rare, k=steps):
            try:
                note(seed, name, getattr(program, name)())
            except (Exception, KeyboardInterrupt) as error:
                note(seed, name, "raised", type(error).__name__)
        note(seed, "closed", program.close(), random.random())
