"""Starting a pipeline's threads in a process that may be at its thread limit."""

import contextlib
from collections.abc import Callable, Iterator

from opentelemetry.context import detach

from batchproc.host import diagnostics
from batchproc.host.threads import Latch, spawn
from batchproc.internals.runtime import suppress_instrumentation


class Starter:
    """Starts threads of one name, and logs when that stops working and when it works again."""

    def __init__(self, name: str, destination: str) -> None:
        self._name = name
        self._destination = destination
        self.failing = False

    def start(self, function: Callable[[], object]) -> Latch | None:
        """A latch that is set when the thread ends. None if no thread can be had."""
        was_failing, self.failing = self.failing, False
        try:
            ended = spawn(self._name, function)
        except RuntimeError as error:
            self.failing = True
            if not was_failing:
                diagnostics.warn(
                    f"cannot start a thread for {self._destination} ({error}); until one can be started, "
                    "data may wait for a flush or shutdown. Check the process's thread limit"
                )
            return None
        if was_failing:
            diagnostics.warn(f"started the thread for {self._destination} that could not be started before")
        return ended


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Suppresses instrumentation on an application's thread while it does our work."""
    token = suppress_instrumentation()
    try:
        yield
    finally:
        detach(token)
