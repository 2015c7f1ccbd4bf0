"""The command line where the daemon extra is not installed."""

import argparse
import sys
from importlib import metadata

from batchproc.signals import Signal

INSTALL = "pip install 'batchproc[daemon]'"
OTHERS = (
    f"`serve`, `status`, `send`, `view`, `spool` and the rest of `check` need the daemon extra: {INSTALL}"
)


def main(argv: list[str], missing: str) -> int:
    """*missing* is one of the extra's packages."""
    parser = argparse.ArgumentParser(
        "batchproc", description="Batch, queue and deliver OpenTelemetry data.", epilog=OTHERS
    )
    parser.add_argument("--version", action="version", version=f"batchproc {metadata.version('batchproc')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands.add_parser("run", help="run a Python program with automatic instrumentation and batchproc")
    check = commands.add_parser("check", help="with --app, try an application's destination", epilog=OTHERS)
    check.add_argument("--app", action="store_true", help="check the OTEL_EXPORTER_OTLP_* variables")
    labels = [signal.label for signal in Signal]
    check.add_argument("--signal", type=str.lower, choices=labels, help="try only this")
    check.add_argument("--json", action="store_true", help="print JSON")
    others: list[str] = []
    if argv[:1] not in (["serve"], ["status"], ["send"], ["view"], ["spool"]):
        given, others = parser.parse_known_args(argv)
        from batchproc.cli.destinations import signals_with_endpoints

        if not others and (given.app or signals_with_endpoints()):
            return _check(given.signal, as_json=given.json)
    unknown = "is unknown, or " * bool(others)
    sys.exit(f"batchproc: this {unknown}needs the daemon extra ({missing} is missing). Run: {INSTALL}")


def _check(signal: str | None, *, as_json: bool) -> int:
    from batchproc.cli.check import check
    from batchproc.cli.output import Exit, fail
    from batchproc.settings.daemon import load
    from batchproc.settings.files import SettingsError
    from batchproc.settings.unknown import warn_of_unknown_variables

    try:
        warn_of_unknown_variables()
        return check(load({}), application=True, signal=signal, as_json=as_json)
    except SettingsError as error:
        fail(error, Exit.USAGE)
