"""The module in which the SDK builds providers for `opentelemetry-instrument`."""

from importlib import import_module
from typing import Any

from opentelemetry.trace import get_tracer_provider

module: Any = import_module("opentelemetry.sdk._configuration")


def run_default_configurator() -> None:
    module._OTelSDKConfigurator().configure()


def has_processors() -> bool:
    """Whether the global tracer provider or logger provider has any."""
    logs = import_module(module.set_logger_provider.__module__)
    spans = getattr(get_tracer_provider(), "_active_span_processor", None)
    records = getattr(logs.get_logger_provider(), "_multi_log_record_processor", None)
    return bool(getattr(spans, "_span_processors", ()) or getattr(records, "_log_record_processors", ()))
