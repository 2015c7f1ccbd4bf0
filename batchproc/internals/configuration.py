"""The module in which the SDK builds providers for `opentelemetry-instrument`."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from opentelemetry.trace import get_tracer_provider

module: Any = import_module("opentelemetry.sdk._configuration")


def run_default_configurator() -> None:
    module._OTelSDKConfigurator().configure()


def global_processors() -> Iterator[object]:
    logs = import_module(module.set_logger_provider.__module__)
    for provider, chain, links in (
        (get_tracer_provider(), "_active_span_processor", "_span_processors"),
        (logs.get_logger_provider(), "_multi_log_record_processor", "_log_record_processors"),
    ):
        yield from getattr(getattr(provider, chain, None), links, ())
