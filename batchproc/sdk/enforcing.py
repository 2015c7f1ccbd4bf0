"""Rules fail closed: records that cannot go through them are not exported at all."""

from typing import Any

from batchproc.host import diagnostics
from batchproc.internals import layout
from batchproc.internals.exporters import exporters_in
from batchproc.internals.patches import has_hook, is_hook
from batchproc.otlp.rules.model import Rules
from batchproc.settings.rules import with_ambient
from batchproc.signals import Signal


def refusal(rules: Rules, signal: Signal, exporter: object = None, *, may_raise: bool = False) -> str:
    """Why nothing may be exported, which is logged. Empty if the records may go on.

    Give the *exporter* if it would get them as objects, which rules cannot change.
    """
    if not rules.concern(signal) or (exporter is None and not rules.error):
        return ""
    cause = rules.error or (
        f"rules apply to encoded records, but this {type(exporter).__name__} must be given the SDK's "
        f"objects. Use a Destination or an unmodified stock OTLP exporter, or leave {signal.label} out of "
        "the rules"
    )
    if rules.in_code and may_raise:
        raise ValueError(cause)
    diagnostics.error_once(diagnostics.printable(f"no {signal.noun} are exported: {cause}", 1000))
    return cause


def failure(signal: Signal) -> Any:
    """What `export` returns after a refusal."""
    if signal is Signal.TRACES:
        from opentelemetry.sdk.trace.export import SpanExportResult

        return SpanExportResult.FAILURE
    if signal is Signal.LOGS:
        return layout.logs_export_package().LogRecordExportResult.FAILURE
    from opentelemetry.sdk.metrics.export import MetricExportResult

    return MetricExportResult.FAILURE


def enforces(exporter: object, rules: Rules, signal: Signal) -> bool:
    """Whether it leads only to pipelines of ours that have these rules. A wrapper on the way is warned of."""
    if rules.error or not rules.concern(signal):
        return False
    found = [exporter, *exporters_in(exporter)]
    ours = [one for one in found if _has_rules(one, rules)]
    covered = {id(inner) for one in ours for inner in (one, *exporters_in(one))}
    if not ours or not all(id(one) in covered or exporters_in(one) for one in found):
        return False
    if id(exporter) not in covered or _overrides(exporter):
        name = diagnostics.printable(type(exporter).__name__)
        diagnostics.warn_once(
            f"{name} sees {signal.noun} before the rules, which hold only for what it passes on"
        )
    return True


def note_if_beyond_reach(holder: object, signal: Signal) -> None:
    """For a stock processor or reader that calls its exporter itself."""
    rules = with_ambient()
    for exporter in exporters_in(holder)[:1] if rules.concern(signal) else ():
        if not (rules.error and has_hook(exporter)) and not enforces(exporter, rules, signal):
            name = diagnostics.printable(f"{type(holder).__name__}({type(exporter).__name__})")
            diagnostics.error_once(f"the rules do NOT apply to {name}, which batchproc does not run")


def _overrides(exporter: Any) -> bool:
    return has_hook(exporter) and not is_hook(getattr(exporter.export, "__func__", None))


def _has_rules(exporter: Any, wanted: Rules) -> bool:
    if type(exporter).__module__.startswith("batchproc.sdk."):
        own = with_ambient(getattr(exporter, "_rules", None))
    else:
        names = getattr(getattr(exporter.export, "__code__", None), "co_names", ())
        if not has_hook(exporter) or (_overrides(exporter) and not {"super", "export"} <= {*names}):
            return False  # an override that never calls the hook sends by itself
        own = with_ambient()
    return len(own.then(wanted).rules) == len(own.rules)
