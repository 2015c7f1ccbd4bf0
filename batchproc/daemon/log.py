"""The daemon's log on standard error, as text or JSON lines."""

import contextlib
import json
import logging
import sys
from collections import deque
from datetime import datetime, timezone

from batchproc.host import clock, diagnostics
from batchproc.host.streams import write_all
from batchproc.host.threads import Latch, OnDemandThread
from batchproc.settings.daemon import Settings

MOST_WAITING_LINES = 1024
FLUSH_SECONDS = 2.0


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        time, message = moment.replace("+00:00", "Z"), super().format(record)
        if not self._as_json:
            return f"{time} {record.levelname} {message}"
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(line | {"message": message.removeprefix("batchproc: ")})


class _Handler(logging.Handler):
    """Writes on a thread, so that a paused terminal or a full pipe holds up neither clients nor a stop."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[tuple[str, Latch]] = deque(maxlen=MOST_WAITING_LINES)
        self._latest: Latch | None = None
        self._thread = OnDemandThread("batchproc-log", self._write_one, lambda: self._lines)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except Exception:  # a library's mistake in a log call must not raise in that library
            line = repr(record.msg)
        self._latest = written = Latch()
        self._lines.append((line, written))
        self._thread.start()

    def flush(self) -> None:
        """`logging` calls it at exit."""
        if self._latest:
            self._latest.wait(clock.monotonic() + FLUSH_SECONDS)

    def _write_one(self) -> None:
        line, written = self._lines.popleft()
        if stderr := sys.__stderr__:  # with none, its descriptor may be some other file's
            with contextlib.suppress(OSError):
                write_all(stderr.fileno(), f"{line}\n".encode(stderr.encoding, "backslashreplace"))
        written.set()


def configure(settings: Settings) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json=settings.log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    diagnostics.logger.setLevel(logging.INFO)
