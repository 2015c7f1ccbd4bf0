"""A destination that is a file, or standard output, in the OTLP file format: one JSON request a line."""

import contextlib
import os
import stat
import sys
from typing import Any

from batchproc import _native
from batchproc.host.diagnostics import printable
from batchproc.host.threads import Mutex
from batchproc.otlp.sender import ExportResult, Outcome, Sender, Tenant
from batchproc.otlp.to_json import to_json
from batchproc.signals import Signal

STDOUT = "-"
LINE_BYTES = 256 << 10
"""The most protobuf to put in one line. Converting it to JSON takes many times that much memory."""

_mutexes: dict[str, Mutex] = {}


class LineFile:
    """All those for a path share a `_mutex`, which keeps their lines from interleaving."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._mutex = _mutexes.setdefault(path, Mutex())

    def append(self, lines: list[bytes]) -> None:
        """The file is opened each time, so that it can be rotated. Raises OSError."""
        with self._mutex:
            if self.path == STDOUT:
                fd = os.dup(1)
            else:
                fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                self._write(fd, lines)
            finally:
                os.close(fd)

    def _write(self, fd: int, lines: list[bytes]) -> None:
        status = os.fstat(fd)
        ours = self.path != STDOUT and stat.S_ISREG(status.st_mode)
        if ours and status.st_size and self._is_torn():
            lines = [b"\n", *lines]
        try:
            with open(fd, "wb", closefd=False) as file:
                file.writelines(lines)
            if ours:
                os.fsync(fd)
        except OSError:
            if ours:  # the retry writes every line again
                with contextlib.suppress(OSError):
                    os.ftruncate(fd, status.st_size)
            raise

    def _is_torn(self) -> bool:
        """Whether a crash has left the last line unfinished."""
        with open(self.path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"


class LinesTarget:
    """A `Target`, and its own `Sender`."""

    protocol = "json-lines"
    timeout = 30.0
    max_request_bytes = None

    def __init__(self, file: LineFile, signal: Signal) -> None:
        self._file = file
        self._signal = signal
        self.path = file.path
        self.name = "stdout" if file.path == STDOUT else printable(file.path)

    def identity(self) -> bytes:
        return b"lines:" + os.fsencode(self.path)

    def open(self) -> Sender:
        return self

    def send(self, payload: Any, tenant: Tenant = (), /) -> ExportResult:
        try:
            pieces = _native.split(self._signal, payload, LINE_BYTES, sys.maxsize)
            self._file.append([f"{to_json(self._signal, piece)}\n".encode() for piece, _ in pieces])
        except ValueError as error:
            return ExportResult(Outcome.REFUSED, printable(str(error)), "ValueError")
        except OSError as error:
            return ExportResult(Outcome.UNREACHABLE, f"cannot write: {error.strerror}", type(error).__name__)
        return ExportResult(Outcome.DELIVERED)

    def cancel(self) -> None:
        """A write cannot be interrupted."""

    def close(self) -> None:
        """No file stays open."""
