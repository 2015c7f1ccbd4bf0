"""The pipelines of ours that another exporter passes its records on to."""

import weakref
from collections.abc import Callable
from typing import Any


class Downstream:
    """Holds `PipelineHandle`s. It takes no lock: each change to a dictionary is one atomic call."""

    def __init__(self) -> None:
        self._wrapped: dict[Any, int] = {}
        """The handles of our exporters, each with what it had lost at our last flush."""
        self._called: dict[weakref.ref[Any], None] = {}  # the handles of processors
        self._failed = False  # one that has been shut down since our last flush did not deliver everything

    def add_exporter(self, handle: Any) -> None:
        if handle not in self._wrapped:
            self._forget_stopped()
            self._wrapped.setdefault(handle, _lost_by(handle))

    def add_processor(self, handle: Any) -> None:
        called = self._called
        if weakref.ref(handle) not in called:
            called[weakref.ref(handle, lambda reference: called.pop(reference, None))] = None

    def exporters(self) -> list[Any]:
        return list(self._wrapped.copy())

    def all(self) -> list[Any]:
        return [*self.exporters(), *(handle for reference in self._called.copy() if (handle := reference()))]

    def begin_flush(self, deadline: float) -> Callable[..., bool]:
        """As `PipelineHandle.begin_flush`, for the exporters. A wrapper's own flush does not hide a loss."""
        self._forget_stopped()
        flushes = {handle: handle.begin_flush(deadline) for handle in self.exporters()}

        def finish(*, exclusive: bool) -> bool:
            failed, self._failed = self._failed, False
            for handle, flush in flushes.items():
                failed |= not flush(exclusive=exclusive)
                if (before := self._wrapped.get(handle)) is not None:
                    self._wrapped[handle] = lost = _lost_by(handle)
                    failed |= lost != before
            return not failed

        return finish

    def _forget_stopped(self) -> None:
        """A wrapper may replace its exporter, and shut the old one down."""
        for handle, lost in self._wrapped.copy().items():
            if handle.closed and not (stats := handle.stats()).pending:
                self._failed |= _lost_by(handle) != lost or stats.handed_over > 0
                self._wrapped.pop(handle, None)


def _lost_by(handle: Any) -> int:
    return int(handle.pipeline.lost()) if handle.pipeline else 0
