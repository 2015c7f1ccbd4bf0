"""Chooses a processor's target, and diverts to a stock exporter's own `export` while that is patched.

A patch may withhold or redact records, so those records are neither encoded by us nor spooled.
"""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from batchproc.host.diagnostics import warn_once
from batchproc.host.forks import PerProcess
from batchproc.host.lockfree import Once
from batchproc.otlp.destination import Destination, protocol_from_environment, resolve
from batchproc.otlp.environment import PastedKeyError, VariableError
from batchproc.otlp.rules.compiled import RuleSet
from batchproc.otlp.rules.model import Action, Rule, Rules
from batchproc.otlp.sender import Target
from batchproc.pipeline.giving_up import GiveUpAfter
from batchproc.pipeline.ledger import Stats
from batchproc.pipeline.wiring import Hooks
from batchproc.sdk import enforcing, registry
from batchproc.sdk.exporters import ExporterTarget
from batchproc.sdk.handle import PipelineHandle, Waiter
from batchproc.sdk.stock_exporters import PatchWatch, target_of, warn_of_patch
from batchproc.settings.options import Options
from batchproc.settings.rules import with_ambient
from batchproc.settings.unknown import warn_of_unknown_variables
from batchproc.signals import Signal


class DivertingHandle(PipelineHandle):
    """A handle that opens a second one for diverted records. Flush, shutdown and stats cover both."""

    def __init__(
        self, signal: Signal, given: Any, options: Options, hooks: Hooks, meter_provider: Any
    ) -> None:
        """*given* is an SDK exporter, a `Destination`, a target, or None for OTLP as the variables say."""
        warn_of_unknown_variables()
        exporter, target = _choose_target(signal, given, options)
        self.refusal: NoDestination | None = None  # what takes the exporter's place, if the rules cannot hold
        theirs = exporter if isinstance(target, ExporterTarget) else None
        if cause := _cause_to_refuse(options.rules, signal, theirs, may_raise=True):
            self.refusal, options = NoDestination(cause), replace(options, spool="off")
            target = ExporterTarget(self.refusal, signal, options)
        if os.environ.get("OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED", "").strip().lower() == "true":
            from batchproc.sdk.self_metrics import Watch

            watch = Watch(signal, target, options, self.stats, meter_provider)
            hooks = hooks._replace(on_attempt=watch.attempt)
        self._rule_sets: PerProcess[RuleSet] = PerProcess()
        self._second: Once[PipelineHandle] = Once()
        self.bypassed = None if isinstance(target, ExporterTarget) else exporter
        """The stock exporter in whose place we send, if there is one."""
        self.watch = PatchWatch(exporter, signal) if self.bypassed else None
        super().__init__(signal, exporter, target, options, hooks)

    def find_patch(self) -> str | None:
        """Why records that end now must go through the exporter's `export`. None if they need not."""
        return self.watch.find_cheaply() if self.watch and not self.closed else None

    def rule_set(self) -> RuleSet:
        """This process's. Records that leave as objects go through none, or else are refused."""
        rules = Rules() if self.calls_export else self.options.rules
        return self._rule_sets.get_or_make(lambda: RuleSet(rules, self.signal))

    def renew_rules(self) -> None:
        """`install` has been given rules since this was built."""
        rules = with_ambient(self.options.rules)
        for handle in filter(None, (self, self._second.get())):
            if isinstance(handle.target, ExporterTarget) and handle.exporter is not None:
                theirs = handle.exporter
                if cause := (_cause_to_refuse if handle is self else enforcing.refusal)(
                    rules, self.signal, theirs
                ):
                    self.refusal = handle.target.exporter = NoDestination(cause)
        if enforcing.refusal(rules, self.signal):
            rules = rules._replace(rules=(Rule("unreadable rules", Action.DROP, frozenset(Signal)),))
        self.options, self._rule_sets = replace(self.options, rules=rules), PerProcess()

    def current(self, patch: str | None) -> PipelineHandle:
        """The handle for a record that ends now, given the result of `find_patch`."""
        if not patch or self.closed:
            return (self.closed and not self.started and self._second.get()) or self
        if (second := self._second.get()) is None:
            warn_of_patch(self.bypassed, self.signal, patch)
            cause = enforcing.refusal(self.options.rules, self.signal, self.bypassed)
            target = ExporterTarget(
                NoDestination(cause) if cause else self.bypassed, self.signal, self.options
            )
            options = replace(self.options, spool="off", workers=None)
            ours = PipelineHandle(self.signal, self.bypassed, target, options, self._hooks)
            second = self._second.set(ours)
        return self if self.closed else second

    def begin_flush(self, deadline: float) -> Callable[..., bool]:
        first, second = super().begin_flush(deadline), self._second.get()
        finishes = [first, second.begin_flush(deadline)] if second else [first]
        return lambda **how: all([finish(**how) for finish in finishes])  # noqa: C419

    def begin_stop(self, deadline: float, after: GiveUpAfter, *, shorten: bool = False) -> Waiter:
        first, second = super().begin_stop(deadline, after, shorten=shorten), self._second.get()
        finishes = [first, second.begin_stop(deadline, after, shorten=shorten)] if second else [first]
        return lambda **how: [finish(**how) for finish in finishes]

    def stats(self, native_path: str = "native") -> Stats:
        first = super().stats(native_path)
        if self.options.rules.rules and (rules := self._rule_sets.get()):
            first = replace(first, filtered=rules.filtered())
        if (handle := self._second.get()) is None:
            return first
        second = handle.stats()
        counters = [name for name, value in vars(first).items() if type(value) is int]
        total = replace(
            first,
            **{name: getattr(first, name) + getattr(second, name) for name in counters},
            dropped=dict(Counter(first.dropped) + Counter(second.dropped)),
            backlog_age_millis=max(first.backlog_age_millis, second.backlog_age_millis),
            last_error=second.last_error or first.last_error,
        )
        return replace(total, path="exporter", spool=None) if not self.started or self.find_patch() else total

    def _close_exporter(self, deadline: float) -> None:
        """A second handle does it when it has drained. Of several that share an exporter, the last does."""
        others = [owner._handle for owner in registry.owners()] if self.bypassed else []
        shared = any(one.bypassed is self.bypassed and not one.closed for one in others)
        if self._second.get() is None and not shared:
            super()._close_exporter(deadline)


class NoDestination:
    """The exporter when there is no usable destination, or rules cannot hold. Its records count as lost."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def export(self, records: object, **_: object) -> None:
        raise ValueError(self._cause)

    def shutdown(self) -> None:
        """The stock processor calls it."""


def _cause_to_refuse(rules: Rules, signal: Signal, exporter: object, *, may_raise: bool = False) -> str:
    """*exporter* is the one that gets the records as objects, or None."""
    passes_on = exporter is not None and enforcing.enforces(exporter, rules, signal)
    return "" if passes_on else enforcing.refusal(rules, signal, exporter, may_raise=may_raise)


def _choose_target(signal: Signal, given: Any, options: Options) -> tuple[Any, Target]:
    """The SDK exporter that is ours to shut down, if there is one, and the target."""
    timeout = options.export_timeout_millis and options.export_timeout_millis / 1000
    if given is None or isinstance(given, Destination):
        try:
            return None, resolve(given, signal, timeout=timeout)
        except VariableError as error:
            given = None if given or isinstance(error, PastedKeyError) else _stock_exporter(signal)
            if given is None:
                warn_once(f"{error}. No {signal.noun} can be sent until you correct that and restart")
                return None, ExporterTarget(NoDestination(str(error)), signal, options)
            warn_once(f"{error}. Check the variables; {signal.noun} go where the stock exporter sends them")
    if type(given).__module__ == "batchproc.otlp.target":  # a `Bypass` has read it off a stock exporter
        return None, given
    if not callable(getattr(given, "export", None)):
        raise TypeError(f"expected an exporter, a Destination or None, not {type(given).__name__}")
    return given, target_of(given, signal, timeout=timeout) or ExporterTarget(given, signal, options)


def _stock_exporter(signal: Signal) -> Any:
    """The stock exporter for the variables, which accepts some that we do not. None if it refuses too."""
    from importlib.metadata import entry_points

    name = "otlp_proto_http" if protocol_from_environment(signal) == "http/protobuf" else "otlp_proto_grpc"
    with suppress(Exception):
        return entry_points(group=f"opentelemetry_{signal.label}_exporter")[name].load()()
    return None
