"""Diverts records to an adopted exporter's own `export` while the application has that patched.

A patch may withhold or redact records, so those records are neither encoded by us nor spooled.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from batchproc.host.once import warn_once
from batchproc.otlp.signals import Signal
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.options import Options, warn_of_unknown_variables
from batchproc.sdk import adoption
from batchproc.sdk.delivery import Delivery


class DivertingDelivery(Delivery):
    """A delivery that opens a second one for diverted records. Flush, shutdown and stats cover both."""

    def __init__(self, signal: Signal, exporter: Any, options: Options) -> None:
        warn_of_unknown_variables()
        self._diverted: dict[None, Delivery] = {}
        self.prepare: Callable[[Delivery], None] | None = None
        """Adjusts the second delivery before its first use."""
        super().__init__(signal, exporter, options)
        self.adopted = self.exporter if self.encodes else None
        self._connection = adoption.connection_of(self.adopted) if self.adopted is not None else []

    def find_patch(self) -> str | None:
        """Why records that end now must go through the adopted exporter's `export`. None if they need not."""
        if self.adopted is None:
            return None
        if change := adoption.find_patch(self.adopted):
            return change
        moved = adoption.connection_of(self.adopted) != self._connection
        return "its endpoint or session has been replaced" if moved else None

    def current(self, change: str | None) -> Delivery:
        """The delivery for a record that ends now, given the result of `find_patch`."""
        if not change or self.closed:
            return self
        if not self._diverted:
            warn_once(adoption.explain(self.adopted, self.signal, change))
            options = replace(self.options, spool="off", workers=None)
            second = Delivery(self.signal, self.adopted, options, adopts=False)
            if self.prepare:
                self.prepare(second)
            if self._diverted.setdefault(None, second) is not second:
                second.exporter = None  # another thread's won, and will shut the exporter down
                second.begin_shutdown(0.0)()
        return self if self.closed else self._diverted[None]

    def begin_flush(self, *args: Any, **kwargs: Any) -> Callable[..., bool]:
        first = super().begin_flush(*args, **kwargs)
        if not self._diverted:
            return first
        second = self._diverted[None].begin_flush(*args, **kwargs)
        return lambda **how: all([first(**how), second(**how)])

    def begin_shutdown(self, *args: Any, **kwargs: Any) -> Callable[..., object]:
        first = super().begin_shutdown(*args, **kwargs)
        if not self._diverted:
            return first
        second = self._diverted[None].begin_shutdown(*args, **kwargs)
        return lambda **how: (first(**how), second(**how))

    def stats(self, path: str) -> Stats:
        first = super().stats(path)
        if not self._diverted:
            return first
        second = self._diverted[None].stats(path)
        sums: dict[str, Any] = {
            name: count + getattr(second, name) for name, count in vars(first).items() if type(count) is int
        }
        total = replace(
            first,
            **sums,
            dropped=dict(Counter(first.dropped) + Counter(second.dropped)),
            backlog_age_millis=max(first.backlog_age_millis, second.backlog_age_millis),
            last_error=second.last_error or first.last_error,
        )
        diverting = self.pipeline is None or self.find_patch()
        return replace(total, path="exporter", spool=None) if diverting else total

    def _close_exporter(self, *args: Any, **kwargs: Any) -> None:
        if not self._diverted:  # otherwise the second delivery does, when it has drained
            super()._close_exporter(*args, **kwargs)
