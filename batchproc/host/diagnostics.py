"""Our own log lines.

Logging takes locks that the application may hold while it flushes us, and runs its handlers.
So the pipeline's threads and `on_end` never log: they queue a line for a short-lived thread.
Under gevent or eventlet, that thread has the hub run the handlers.
"""

import contextlib
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from functools import cache, partial

from batchproc.host import clock, green
from batchproc.host.forks import per_process
from batchproc.host.threads import Latch, OnDemandThread
from batchproc.internals.runtime import green_library

logger = logging.getLogger("batchproc")

REPEAT_SECONDS = 30.0
_DIVERT_SECONDS = 0.1  # kept for writing to stderr, since SIGTERM kills the process at the deadline


_Line = tuple[int, str, Latch]  # its level, its text, and a latch that is set once it is written


class _Reporter:
    """One process's queue of log lines. The deques are atomic, so it needs no lock."""

    def __init__(self) -> None:
        self.lines: deque[_Line] = deque(maxlen=256)
        self.latest: Latch | None = None
        self.writing: deque[_Line] = deque(maxlen=1)
        self._thread = OnDemandThread("batchproc-log", self._write, lambda: self.lines)

    def add(self, level: int, line: str) -> None:
        self.latest = written = Latch()
        self.lines.append((level, line, written))
        self._thread.start()

    def _write(self) -> None:
        for level, line, written in _popping(self.lines):
            self.writing.append((level, line, written))
            with contextlib.suppress(BaseException):  # such as a GreenletExit
                green.call(partial(logger.log, level, "batchproc: %s", line), exports=False)
            written.set()

    def divert_to_stderr(self) -> None:
        """For a process that is ending while a suspended greenlet holds a handler's lock."""
        for level, line, written in (*_popping(self.writing), *_popping(self.lines)):
            if not written.is_set and logger.getEffectiveLevel() <= level:
                with contextlib.suppress(Exception):
                    os.write(sys.stderr.fileno(), f"batchproc: {line}\n".encode(errors="replace"))
            written.set()


def _popping(lines: deque[_Line]) -> Iterator[_Line]:
    with contextlib.suppress(IndexError):
        while True:
            yield lines.popleft()


_reporter = per_process(_Reporter)


def warn(line: str) -> None:
    """Log a warning soon. It never blocks, and any thread or signal handler may call it."""
    _reporter().add(logging.WARNING, line)


def info(line: str) -> None:
    """As `warn`, at INFO."""
    if logger.getEffectiveLevel() <= logging.INFO:  # unlike `isEnabledFor`, this takes no lock
        _reporter().add(logging.INFO, line)


def error(line: str) -> None:
    """As `warn`, at ERROR."""
    _reporter().add(logging.ERROR, line)


@cache
def warn_once(line: str) -> None:
    """For a warning about configuration, which every processor in a process would otherwise repeat."""
    warn(line)


@cache
def error_once(line: str) -> None:
    """As `warn_once`, at ERROR."""
    error(line)


def wait_until_written(deadline: float, *, exclusive: bool = False) -> None:
    """Wait for the lines queued so far, but briefly: the caller may be what blocks the log."""
    latest = _reporter().latest
    if latest is None:
        return
    diverts = exclusive and green_library()
    deadline -= _DIVERT_SECONDS if diverts else 0.0
    if not latest.wait(min(deadline, clock.monotonic() + 0.25), exclusive=exclusive) and diverts:
        _reporter().divert_to_stderr()


def printable(text: str, limit: int = 300) -> str:
    """Make outside text safe for one log line or a terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return shown + "..." if len(text) > limit else shown


def counted(count: int, noun: str) -> str:
    """*noun* is a plural in -s."""
    return f"{count:,} {noun[:-1] if count == 1 else noun}"


class Throttle:
    """Passes on a warning of each kind at most once in `REPEAT_SECONDS`. A race may repeat a line."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def warn(self, kind: str, line: str) -> bool:
        """Whether it was passed on."""
        now = clock.monotonic()
        if due := now >= self._quiet_until.get(kind, 0.0):
            self._quiet_until[kind] = now + REPEAT_SECONDS
            warn(line)
        return due
