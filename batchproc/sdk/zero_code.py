"""Calls `install` under `opentelemetry-instrument`, when OTEL_PYTHON_DISTRO says "batchproc".

Its loader calls both entry points in any environment where batchproc is installed. Unless we were asked
for, they do nothing and import nothing: the loader passes over a distro that turns out not to be one.
"""

import os
import sys

NAME = "batchproc"
SELECTOR = "OTEL_PYTHON_DISTRO"
INNER_SELECTOR = "BATCHPROC_DISTRO"  # names the distro to run beneath ours, as SELECTOR would have


def say(line: str) -> None:
    """Logging may be unconfigured, or lead only to the processors in question."""
    print(f"batchproc: {line}", file=sys.stderr)


def distro() -> object:
    """Call `install`, and return the distro that would have run."""
    if os.environ.get(SELECTOR) != NAME:
        return None
    from importlib.metadata import entry_points

    try:
        from batchproc.sdk.installing import install

        install()
    except Exception as error:
        say(f"cannot be loaded, so the stock processors stay: {error!r}")
    wanted = os.environ.get(INNER_SELECTOR, "").strip()
    for entry in entry_points(group="opentelemetry_distro"):
        if entry.name != NAME and wanted in ("", entry.name):
            return entry.load()()
    if wanted:
        say(f"no distro named {wanted!r} is installed")
    return None


def finish() -> None:
    """After the configurator: stand in for it if there is none, and say if we are not in use."""
    if os.environ.get(SELECTOR) != NAME and INNER_SELECTOR not in os.environ:
        return
    from importlib.metadata import entry_points

    from batchproc.internals import configuration

    if not entry_points(group="opentelemetry_configurator"):
        for signal in ("TRACES", "METRICS", "LOGS"):
            os.environ.setdefault(f"OTEL_{signal}_EXPORTER", "otlp")
        configuration.run_default_configurator()
    if os.environ.get(SELECTOR) != NAME:
        say(f"NOT in use, because {SELECTOR} names another distro; give that name in {INNER_SELECTOR}")
    elif not (configuration.has_processors() or _sdk_is_disabled()):
        say("NOT in use for spans or logs: no exporter is configured (see OTEL_TRACES_EXPORTER)")


def _sdk_is_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
