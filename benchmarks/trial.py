"""Runs a scenario in a process of its own, so that its CPU time and memory belong to one contender."""

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.sink import SPAWN, Sink


@dataclass
class Sample:
    """One round of a scenario."""

    sent: int
    cpu: float
    """Seconds, of all the process's threads."""
    figures: dict[str, float] = field(default_factory=dict)
    delivered: int = 0
    """Filled in from the sink's count."""
    exported: bool = True  # False if the records were never meant to reach the sink

    @property
    def cost(self) -> float:
        """Microseconds of CPU per delivered record."""
        return self.cpu / self.delivered * 1e6

    @property
    def lost(self) -> int:
        return self.sent - self.delivered


Scenario = Callable[..., Iterator[Sample | None]]


class Trial:
    """Runs `scenario(sink, *args)`, which yields None once it is set up and then a `Sample` per round.

    A round that sends nothing or repeats a record is rejected, and unless *lossy* so is one that loses any.
    """

    def __init__(self, scenario: Scenario, sink: Sink, *args: object, lossy: bool = False) -> None:
        self._sink = sink
        self._lossy = lossy
        self._child, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_run, args=(theirs, scenario, sink, *args))
        self._theirs = theirs

    def __enter__(self) -> "Trial":
        self._process.start()
        self._theirs.close()
        self._child.recv()
        return self

    def __exit__(self, *_: object) -> None:
        """Kill the process with SIGKILL."""
        self._process.kill()
        self._process.join()

    def round(self) -> Sample:
        before = self._sink.count
        self._child.send(None)
        sample = self._child.recv()
        sample.delivered = self._sink.count - before if sample.exported else sample.sent
        if not sample.sent or sample.lost < 0 or (sample.lost and not self._lossy):
            raise RuntimeError(f"round rejected: {sample.delivered:,} of {sample.sent:,} were delivered")
        return sample


def _run(parent, scenario, *args):
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        for sample in scenario(*args):
            parent.send(sample)
            parent.recv()


class MemoryWatch:
    """How far resident memory has risen, at its highest, since this was made. NaN without Linux."""

    def __init__(self) -> None:
        self._start = self._read("VmRSS")

    @property
    def peak_mib(self) -> float:
        return self._read("VmHWM") - self._start

    @staticmethod
    def _read(name: str) -> float:
        if sys.platform != "linux":
            return math.nan
        return int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024
