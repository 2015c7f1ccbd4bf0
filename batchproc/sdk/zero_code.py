"""Puts our processors into `opentelemetry-instrument`, when OTEL_PYTHON_DISTRO says "batchproc".

Its loader calls both entry points in any environment where batchproc is installed. Unless we were asked
for, they do nothing and import nothing: the loader passes over a distro that turns out not to be one.
"""

import os
import sys
from typing import Any

NAME = "batchproc"
SELECTOR = "OTEL_PYTHON_DISTRO"
INNER_SELECTOR = "BATCHPROC_DISTRO"  # names the distro to run beneath ours, as SELECTOR would have


def say(line: str) -> None:
    """Logging may be unconfigured, or lead only to the processors in question."""
    print(f"batchproc: {line}", file=sys.stderr)


def distro() -> object:
    """Make the SDK's configuration build our processors, and return the distro that would have run."""
    if os.environ.get(SELECTOR) != NAME:
        return None
    from importlib.metadata import entry_points

    try:
        _swap()
    except Exception as error:
        say(f"cannot be loaded, so the stock processors stay: {error!r}")
    wanted = os.environ.get(INNER_SELECTOR, "").strip()
    for entry in entry_points(group="opentelemetry_distro"):
        if entry.name != NAME and wanted in ("", entry.name):
            return entry.load()()
    if wanted:
        say(f"no distro named {wanted!r} is installed")
    return None


def _swap() -> None:
    from batchproc.internals.configuration import module as configuration
    from batchproc.sdk.spans import BatchSpanProcessor

    stock_reader = configuration.PeriodicExportingMetricReader

    def log_processor(*args: Any, **kwargs: Any) -> object:
        try:
            from batchproc.sdk.logs import BatchLogRecordProcessor
        except ImportError as error:
            say(str(error))
            return stock_log_processor(*args, **kwargs)
        return BatchLogRecordProcessor(*args, **kwargs)

    def reader(exporter: Any, *args: Any, **kwargs: Any) -> object:
        if type(exporter).__module__.startswith("opentelemetry.exporter.otlp."):
            from batchproc.sdk.metrics import MetricExporter

            exporter = MetricExporter(exporter)
        return stock_reader(exporter, *args, **kwargs)

    stock_log_processor = configuration.BatchLogRecordProcessor
    configuration.BatchSpanProcessor = BatchSpanProcessor
    configuration.BatchLogRecordProcessor = log_processor
    configuration.PeriodicExportingMetricReader = reader


def finish() -> None:
    """After the configurator: stand in for it if there is none, and report what was not swapped."""
    if os.environ.get(SELECTOR) != NAME and INNER_SELECTOR not in os.environ:
        return
    from importlib.metadata import entry_points

    from batchproc.internals import configuration

    if not entry_points(group="opentelemetry_configurator"):
        for signal in ("TRACES", "METRICS", "LOGS"):
            os.environ.setdefault(f"OTEL_{signal}_EXPORTER", "otlp")
        configuration.run_default_configurator()
    if os.environ.get(SELECTOR) != NAME:
        cause = f"{SELECTOR} names another distro; give that name in {INNER_SELECTOR}"
    elif os.environ.get("OTEL_CONFIG_FILE"):
        cause = "OTEL_CONFIG_FILE allows only the stock processors"
    else:
        cause = "the configurator did not let us replace it"
    kinds = [type(processor) for processor in configuration.global_processors()]
    for kind in kinds:
        if "Batch" in kind.__name__ and not kind.__module__.startswith(f"{NAME}."):
            say(f"NOT in use: {kind.__module__}.{kind.__name__} is running instead, because {cause}")
    if not kinds and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
        say("NOT in use for spans or logs: no exporter is configured (see OTEL_TRACES_EXPORTER)")
