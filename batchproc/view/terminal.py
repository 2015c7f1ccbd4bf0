"""The daemon's destination when it has no other, and standard output is a terminal."""

import contextlib
import math
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

from batchproc.host import clock
from batchproc.host.diagnostics import printable
from batchproc.host.streams import write_all
from batchproc.host.threads import Mutex, OnDemandThread, spawn
from batchproc.otlp.lines import STDOUT, LineFile, LinesTarget
from batchproc.otlp.sender import ExportResult, Outcome, Target, Tenant
from batchproc.signals import Signal
from batchproc.view.choice import Choice
from batchproc.view.screen import Screen
from batchproc.view.viewer import TICK_SECONDS, Viewer

MAX_HELD_BYTES = 32 << 20
LAST_DRAWING_SECONDS = 10.0  # the most that a stop waits for what is held to be drawn
PAUSED_SECONDS = 1.0  # it waits no more once a write has taken this long


class _Terminal:
    """The signals' targets share one, so that logs meet their spans. `_mutex` guards the viewer."""

    def __init__(self) -> None:
        self._screen = Screen()
        self._writing_since, self._all_drawn = math.inf, False
        self._viewer = Viewer(self._screen, self._write, Choice(), MAX_HELD_BYTES, spills=False)
        self._mutex = Mutex()
        self._timer = OnDemandThread("batchproc-draw", self._tick, lambda: self._viewer.is_waiting)

    def take(self, signal: Signal, payload: bytes) -> None:
        """It draws first, so that a terminal that is stopped or gone leaves the request in the store."""
        with self._mutex:
            self._viewer.tick(clock.monotonic())
            self._viewer.add(signal, payload, clock.monotonic())
        self._timer.start()

    def finish(self) -> bool:
        """Another thread draws, since a write to a paused terminal cannot be interrupted."""
        deadline = clock.monotonic() + LAST_DRAWING_SECONDS
        ended = spawn("batchproc-draw", self._draw_all)
        while not ended.wait(clock.monotonic() + TICK_SECONDS):
            if clock.monotonic() > min(deadline, self._writing_since + PAUSED_SECONDS):
                return False
        return self._all_drawn

    def _draw_all(self) -> None:
        with self._mutex, contextlib.suppress(OSError):
            self._viewer.finish()
            self._all_drawn = True

    def _write(self, text: str) -> None:
        data = text.encode(self._screen.encoding, "backslashreplace")
        self._writing_since = clock.monotonic()
        try:
            write_all(1, data)
        finally:
            self._writing_since = math.inf

    def _tick(self) -> None:
        with self._mutex, contextlib.suppress(OSError):  # the next `take` reports it
            self._viewer.tick(clock.monotonic())
        time.sleep(TICK_SECONDS)


class TerminalTarget(LinesTarget):
    """It has the name and identity of JSON lines on standard output, so either takes the other's backlog."""

    def __init__(self, terminal: _Terminal, signal: Signal) -> None:
        super().__init__(LineFile(STDOUT), signal)
        self._terminal = terminal

    def send(self, payload: Any, tenant: Tenant = (), /) -> ExportResult:
        try:
            self._terminal.take(self._signal, payload)
        except ValueError as error:
            return ExportResult(Outcome.REFUSED, printable(str(error)), "ValueError")
        except OSError as error:
            return ExportResult(Outcome.UNREACHABLE, f"cannot draw: {error.strerror}", type(error).__name__)
        return ExportResult(Outcome.DELIVERED)

    def finish(self) -> bool:
        """Draw what is held, once every signal's pipeline has stopped. False if that was cut short."""
        return self._terminal.finish()


_terminal = cache(_Terminal)  # a reload makes new targets, and what is held must stay


def terminal_targets(signals: Iterable[Signal]) -> dict[Signal, Target]:
    return {signal: TerminalTarget(_terminal(), signal) for signal in signals}
