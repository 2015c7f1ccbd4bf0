"""Rules fail closed: records that cannot go through them are not exported at all."""

from typing import Any

from batchproc.host import diagnostics
from batchproc.internals import layout
from batchproc.internals.exporters import exporters_in
from batchproc.internals.patches import has_hook, is_hook
from batchproc.otlp.rules.model import Rules
from batchproc.settings.options import OPTIONS, read_option
from batchproc.signals import Signal

installed_options: dict[str, Any] = {}  # those given to `install`


def installed_rules() -> Rules:
    """Those of a stock exporter that `install` has hooked."""
    rules: Rules | None = read_option("rules", OPTIONS["rules"], installed_options.get("rules"))
    return rules or Rules()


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


def enforces(exporter: object, rules: Rules) -> bool:
    """Whether it passes records only to pipelines of ours that have these same rules."""
    if not rules.rules:
        return False
    found = [exporter, *exporters_in(exporter)]
    ours = [one for one in found if _rules_of(one) == rules.rules]
    covered = {id(inner) for one in ours for inner in (one, *exporters_in(one))}
    return bool(ours) and all(id(one) in covered or exporters_in(one) for one in found)


def _rules_of(exporter: Any) -> object:
    if has_hook(exporter) and is_hook(getattr(exporter.export, "__func__", None)):  # an override may send
        return installed_rules().rules
    return exporter._rules.rules if type(exporter).__module__.startswith("batchproc.sdk.") else None
