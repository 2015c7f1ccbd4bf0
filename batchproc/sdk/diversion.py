"""Diverts records to a stock exporter's own `export` while the application has patched the exporter.

A patch may withhold or redact records, so those records are neither encoded by us nor spooled.
"""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from batchproc.host.lockfree import Once
from batchproc.internals import patches
from batchproc.otlp.patches import is_pool_patched
from batchproc.pipeline.giving_up import GiveUpAfter
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.wiring import Hooks
from batchproc.sdk.exporters import ExporterTarget
from batchproc.sdk.handle import PipelineHandle
from batchproc.sdk.stock_exporters import warn_of_own_export
from batchproc.sdk.targets import choose_target, timeout_of
from batchproc.settings.options import Options
from batchproc.settings.unknown import warn_of_unknown_variables
from batchproc.signals import Signal


class DivertingHandle(PipelineHandle):
    """A handle that opens a second one for diverted records. Flush, shutdown and stats cover both."""

    def __init__(
        self, signal: Signal, given: Any, options: Options, hooks: Hooks, meter_provider: Any
    ) -> None:
        """*given* is an SDK exporter, a `Destination`, or None for OTLP as the variables say."""
        warn_of_unknown_variables()
        exporter, target = choose_target(signal, given, options)
        if os.environ.get("OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED", "").strip().lower() == "true":
            from batchproc.sdk.self_metrics import Watch

            hooks = hooks._replace(
                on_attempt=Watch(signal, target, options, self.stats, meter_provider).attempt
            )
        self._second: Once[PipelineHandle] = Once()
        self.bypassed = None if isinstance(target, ExporterTarget) else exporter
        """The stock exporter in whose place we send, if there is one."""
        self._connection = patches.connection_of(exporter) if self.bypassed else []
        super().__init__(signal, exporter, target, options, hooks)

    def find_patch(self) -> str | None:
        """Why records that end now must go through the exporter's `export`. None if they need not."""
        if self.bypassed is None or self.closed:
            return None
        if change := patches.find_change(self.bypassed):
            return change
        if patches.connection_of(self.bypassed) != self._connection:
            return "its endpoint or session has been replaced"
        return "its `PoolManager` is patched" if is_pool_patched(self._connection[-1]) else None

    def current(self, patch: str | None) -> PipelineHandle:
        """The handle for a record that ends now, given the result of `find_patch`."""
        if not patch or self.closed:
            return self
        if (second := self._second.get()) is None:
            warn_of_own_export(self.bypassed, self.signal, patch)
            target = ExporterTarget(self.bypassed, self.signal, timeout_of(self.options))
            options = replace(self.options, spool="off", workers=None)
            ours = PipelineHandle(self.signal, self.bypassed, target, options, self._hooks)
            second = self._second.set(ours)
        return self if self.closed else second

    def begin_flush(self, deadline: float) -> Callable[..., bool]:
        first, second = super().begin_flush(deadline), self._second.get()
        finishes = [first, second.begin_flush(deadline)] if second else [first]
        return lambda **how: all([finish(**how) for finish in finishes])  # noqa: C419

    def begin_stop(
        self, deadline: float, after: GiveUpAfter, *, shorten: bool = False
    ) -> Callable[..., object]:
        first, second = super().begin_stop(deadline, after, shorten=shorten), self._second.get()
        finishes = [first, second.begin_stop(deadline, after, shorten=shorten)] if second else [first]
        return lambda **how: [finish(**how) for finish in finishes]

    def stats(self, path: str = "native") -> Stats:
        first = super().stats(path)
        if (handle := self._second.get()) is None:
            return first
        second = handle.stats()
        sums: dict[str, Any] = {
            name: x + getattr(second, name) for name, x in vars(first).items() if type(x) is int
        }
        total = replace(
            first,
            **sums,
            dropped=dict(Counter(first.dropped) + Counter(second.dropped)),
            backlog_age_millis=max(first.backlog_age_millis, second.backlog_age_millis),
            last_error=second.last_error or first.last_error,
        )
        return replace(total, path="exporter", spool=None) if not self.started or self.find_patch() else total

    def _close_exporter(self, deadline: float) -> None:
        if self._second.get() is None:  # otherwise the second handle does, when it has drained
            super()._close_exporter(deadline)
