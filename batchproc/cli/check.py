"""`batchproc check`. With `--app` it uses nothing from the daemon extra."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

from batchproc.cli import output
from batchproc.cli.blocking_sender import pipeline_notes
from batchproc.cli.destinations import application_route, signals_with_endpoints
from batchproc.cli.output import Exit, fail
from batchproc.otlp import environment
from batchproc.otlp.sender import Target
from batchproc.otlp.urls import first_set
from batchproc.settings.daemon import Settings
from batchproc.settings.options import OPTIONS, read_options, variable
from batchproc.settings.values import is_url, without_secrets
from batchproc.signals import Signal
from batchproc.stores.contract import StoreError
from batchproc.stores.shared_server import connect

_TLS_VARIABLES = ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
_VARIABLES = ("ENDPOINT", "PROTOCOL", "HEADERS", "COMPRESSION", "TIMEOUT", "INSECURE", *_TLS_VARIABLES)
WIDEST_COLUMN = 48

Shown = dict[str, dict[str, str]]  # each setting's value, and its source unless it is at its default


def check(settings: Settings, *, application: bool, signal: str | None, as_json: bool) -> Exit:
    from batchproc.cli import diagnosis
    from batchproc.otlp.target import OtlpTarget

    if application and settings.sources.get("to") == "--to":
        fail("--app takes the destination from OTEL_EXPORTER_OTLP_*; leave out --to", Exit.USAGE)
    application |= bool(signals_with_endpoints()) and not (settings.to or settings.config)
    if application and first_set("OTEL_CONFIG_FILE")[1]:
        output.note("OTEL_CONFIG_FILE is set, so the application may ignore the variables checked here")
    signals = [Signal[signal.upper()]] if signal else list(Signal)
    with pipeline_notes():
        if application:
            signals = signals if signal else signals_with_endpoints() or signals
            found, shown = [application_route(settings, signals)], _application_settings(signals)
        else:
            from batchproc.daemon.listening import Certificates
            from batchproc.daemon.reloading import checked
            from batchproc.daemon.stores import try_folder

            found, shown = checked(settings).routes, _daemon_settings(settings)
            Certificates.of(settings)  # built only to raise the errors that `serve` would
            try_folder(settings)
    if not as_json:
        _print_settings(shown, application=application)
    targets = [(one, route.targets[one]) for route in found for one in signals if one in route.targets]
    if not targets:
        fail(f"no destination gets {signal}; leave out --signal", Exit.USAGE)
    spelling = diagnosis.APPLICATION if application else diagnosis.DAEMON

    def examine(signal: Signal, target: Target) -> dict[str, Any]:
        result: dict[str, Any]
        result = {"signal": signal.label, "endpoint": target.name, "protocol": target.protocol}
        if not isinstance(target, OtlpTarget):  # a file, which `routes` has found writable
            return result | diagnosis.Finding(None, "", "", 0.0)._asdict()
        result |= {
            "compression": target.compression,
            "timeout_millis": target.timeout * 1000,
            "headers": list(target.headers()),
            "proxy": target.proxy and str(target.proxy),
        }
        return result | diagnosis.diagnose(target, spelling)._asdict()

    with pipeline_notes(), ThreadPoolExecutor(len(targets)) as pool:
        results = list(pool.map(examine, *zip(*targets, strict=True)))
    store = None if application else _try_store(settings)
    failed = any(result["problem"] for result in results) or bool(store and not store["ok"])
    if as_json:
        kind = "application" if application else "daemon"
        report = {"ok": not failed, "kind": kind, "settings": shown, "destinations": results}
        output.print_json(report | ({"store": store} if store else {}))
    else:
        _print_results(results)
        if store:
            _print_heading(store["ok"], store["detail"])
    return Exit.UNREACHABLE if failed else Exit.OK


def _try_store(settings: Settings) -> dict[str, Any] | None:
    """Connect to the shared store. None if the store is not a shared one."""
    if not settings.store or not is_url(settings.store):
        return None
    try:
        server = connect(settings.store, "check")
    except StoreError as error:
        return {"ok": False, "detail": str(error)}
    server.disconnect()
    return {"ok": True, "detail": f"{server.location.shown}: {server.promise}"}


def _print_heading(ok: bool, line: str) -> None:
    output.say("")
    output.say(f"{'OK' if ok else 'FAILED'} {line}")


def _daemon_settings(settings: Settings) -> Shown:
    shown = settings.shown().items()
    return {name: {"value": value, "source": settings.sources.get(name, "")} for name, value in shown}


def _application_settings(signals: list[Signal]) -> Shown:
    shown: Shown = {}
    for setting in _VARIABLES:
        for signal in signals:
            name, value = environment.variable(signal, setting)
            if setting == "HEADERS" or "-----" in value:  # people paste a key where its path belongs
                value = "***"
            if name:
                value = without_secrets(value) if setting == "ENDPOINT" else value
                shown[name] = {"value": value, "source": "environment"}
    options = read_options({}, "OTEL_BSP_")
    for name, about in OPTIONS.items():
        value, stock = getattr(options, name), about.stock
        source = first_set(variable(name), *([f"OTEL_BSP_{stock}"] if stock else []))[0]
        if value is not None:
            shown[name] = {"value": about.shown(value), "source": source}
    return shown


def _print_settings(shown: Shown, *, application: bool) -> None:
    rows = [("Application setting" if application else "Daemon setting", "Value", "From")]
    rows += [(name, one["value"], one["source"]) for name, one in shown.items() if one["value"]]
    names, values = (min(max(len(row[column]) for row in rows), WIDEST_COLUMN) for column in (0, 1))
    for name, value, source in rows:
        output.say(f"{name:<{names}}  {value:<{values}}  {source}".rstrip())


def _print_results(results: list[dict[str, Any]]) -> None:
    """Consecutive signals with the same result share an entry."""

    def alike(result: dict[str, Any]) -> object:
        shared = {name: value for name, value in result.items() if name not in ("signal", "millis")}
        return shared | {"endpoint": result["endpoint"].removesuffix(f"/v1/{result['signal']}")}

    for _, group in groupby(results, alike):
        result, *others = same = list(group)
        endpoint = result["endpoint"].removesuffix(f"/v1/{result['signal']}" if others else "")
        signals = ", ".join(one["signal"] for one in same)
        _print_heading(not result["problem"], f"{endpoint} ({signals})")
        if "compression" in result:
            how = [result["protocol"], f"compression {result['compression']}"]
            how += [f"timeout {result['timeout_millis'] / 1000:g} s"]
            how += [f"{name}=***" for name in result["headers"]]
            how += [f"proxy {result['proxy']}"] if result["proxy"] else []
            took = "" if result["problem"] else f"answered in {max(one['millis'] for one in same):.0f} ms"
            for line in filter(None, (", ".join(how), took, result["detail"], result["advice"])):
                output.say(f"  {line}")
