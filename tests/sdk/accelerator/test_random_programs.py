"""Seeded random programs do the same on stock objects and on accelerated ones, step by step."""

import os
from pathlib import Path

import pytest

from tests.support.backend import Backend
from tests.support.processes import Children

pytestmark = pytest.mark.native

ROOT = Path(__file__).parents[3]
PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 150))


def outcome(module, how, first_seed, folder):
    """What each step gave, the count that the program ends with, and the spans that it exported."""
    with Backend() as backend, Children(folder, PYTHONPATH=str(ROOT), PYTHONHASHSEED="0") as children:
        arguments = f"tests.sdk.accelerator.{module}", how, str(first_seed), str(PROGRAMS)
        child = children.python("-m", *arguments, URL=backend.url)
        out = child.stdout.read()  # more than a pipe holds
        code, _, errors = child.finish()
    assert code == 0 and "accelerated" not in errors, errors
    *steps, count = out.splitlines()
    return steps, int(count), sorted(map(str, map(without_clock, backend.spans)))


def without_clock(span):
    span.start_time_unix_nano, span.end_time_unix_nano = (
        min(time, 100) for time in (span.start_time_unix_nano, span.end_time_unix_nano)
    )
    for event in span.events:
        event.time_unix_nano = min(event.time_unix_nano, 100)
    return span


def assert_same(stock, ours):
    for number, pair in enumerate(zip(stock, ours, strict=False)):
        assert pair[0] == pair[1], "\n".join(stock[max(0, number - 8) : number])
    assert len(stock) == len(ours)


@pytest.mark.parametrize("first_seed", [0, 100_000])
def test_spans(first_seed, tmp_path):
    stock, ours = (outcome("span_programs", how, first_seed, tmp_path) for how in ("stock", "accelerated"))
    assert_same(stock[0], ours[0])
    assert_same(stock[2], ours[2])
    assert stock[1] == 0 and ours[1] > len(ours[2]) / 4


def test_measurements(tmp_path):
    stock, ours = (outcome("metric_programs", how, 0, tmp_path) for how in ("stock", "accelerated"))
    assert_same(stock[0], ours[0])
    assert ours[1] < stock[1] * 0.75  # calls of the SDK's consumer
