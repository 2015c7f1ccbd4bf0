"""Reading a pipe whose writer may pause, or never finish."""

import contextlib
import io
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from batchproc.host import clock
from batchproc.view.viewer import TICK_SECONDS

LAST_WORDS_SECONDS = 2.0
"""How long to read on after a signal. Ctrl-C stops the writer too, which then prints what it still has."""

_SHORTEST_PAUSE = 0.02  # a shorter wait is the scheduler's doing, and not the writer's


class Pipe(io.RawIOBase):
    """It tells *paused* how long each wait for the writer was, at least every `TICK_SECONDS`.

    A thread does the reading, since Windows cannot poll a pipe.
    """

    def __init__(self, fd: int, paused: Callable[[float], None]) -> None:
        self._paused = paused
        self._chunks: queue.Queue[bytes | OSError] = queue.Queue(4)
        self._chunk = io.BytesIO()
        self._ended = False
        self.signalled_at: float | None = None
        threading.Thread(target=self._pump, args=[fd], daemon=True).start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._chunk.readinto(buffer)) and not self._ended:
            self._wait()
        return count

    @contextlib.contextmanager
    def ending_on_signal(self) -> Iterator[None]:
        """In the block, a first SIGINT or SIGTERM ends the input soon. A second has its usual effect."""

        def restore() -> None:
            for number, handler in usual.items():
                signal.signal(number, handler)

        def on_signal(*_: object) -> None:
            self.signalled_at = clock.monotonic()
            restore()

        usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        for number, handler in usual.items():
            if handler is not signal.SIG_IGN:
                signal.signal(number, on_signal)
        try:
            yield
        finally:
            restore()

    def _wait(self) -> None:
        began = clock.monotonic()
        if self.signalled_at is not None and began > self.signalled_at + LAST_WORDS_SECONDS:
            self._ended = True
            return
        with contextlib.suppress(queue.Empty):
            chunk = self._chunks.get(timeout=TICK_SECONDS)
            if isinstance(chunk, OSError):
                raise chunk
            self._chunk, self._ended = io.BytesIO(chunk), not chunk
        if (seconds := clock.monotonic() - began) >= _SHORTEST_PAUSE:
            self._paused(seconds)

    def _pump(self, fd: int) -> None:
        try:
            while chunk := os.read(fd, 1 << 18):
                self._chunks.put(chunk)
            self._chunks.put(b"")
        except OSError as error:
            self._chunks.put(error)
