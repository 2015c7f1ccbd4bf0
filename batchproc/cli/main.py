"""The list of commands, and `batchproc serve`."""

import logging
import math
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from batchproc.cli import check as checking
from batchproc.cli.flags import AsJson, signal_option, with_settings
from batchproc.cli.listing import list_queues, show
from batchproc.cli.output import LONGEST_TEXT, Exit
from batchproc.cli.purge import purge
from batchproc.cli.replay import replay
from batchproc.cli.send import send
from batchproc.cli.status import status
from batchproc.cli.view import view
from batchproc.daemon import log
from batchproc.host import diagnostics
from batchproc.settings.daemon import Settings
from batchproc.settings.files import SettingsError
from batchproc.signals import Signal
from batchproc.stores.shared_server import StoreUnavailable

_APP_HELP = """Check an application's OTEL_EXPORTER_OTLP_* variables. \
It is the default when they name an endpoint and no daemon setting does."""

_TRY_HELP = "Only show what the rules would do to this OTLP file. Nothing is sent."

# A traceback's local variables could show a secret.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("batchproc", metadata.version("batchproc"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Batch, queue and deliver OpenTelemetry data."""


@app.command()
@with_settings(loaded=log.configure)
def serve(settings: Settings) -> None:
    """Receive OTLP, store it, and deliver it in batches.

    With no --to, it draws what it receives on a terminal, and otherwise prints it as JSON lines.

    Each flag is also a variable (--max-age-millis is BATCHPROC_MAX_AGE_MILLIS) and a key of the TOML file.
    A duration is in milliseconds, or has a unit, as in 72h. SIGHUP reloads destinations, rules and tokens.

    The exit code is 0 if nothing was lost, 1 if anything was, 2 for a mistake in the settings, and 3 if a
    shared store is unavailable at the start.
    """
    from batchproc.daemon import service

    try:
        stopped = service.serve(settings)
    except (SettingsError, StoreUnavailable) as error:
        _end(str(error), Exit.USAGE if isinstance(error, SettingsError) else Exit.UNREACHABLE)
    if stopped.lost:
        _end(f"stopped, having lost {stopped.lost} of the records that were accepted", Exit.FAILED)
    if not stopped.all_drawn:
        _end("stopped before all was drawn, since the terminal is paused, slow or closed", Exit.FAILED)
    aside = ", best-effort destinations aside" * stopped.had_best_effort
    _end(f"stopped, and nothing was lost{aside}", Exit.OK)


def _end(line: str, code: Exit) -> NoReturn:
    diagnostics.wait_until_written(math.inf)
    level = logging.ERROR if code else logging.INFO
    diagnostics.logger.log(level, "batchproc: %s", diagnostics.printable(line, LONGEST_TEXT))
    raise SystemExit(code)


app.command()(status)


@app.command()
@with_settings()
def check(
    settings: Settings,
    application: Annotated[bool, typer.Option("--app", help=_APP_HELP)] = False,
    signal: Annotated[str | None, signal_option("Try only this signal.")] = None,
    try_file: Annotated[str | None, typer.Option("--try", metavar="FILE", help=_TRY_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Show the effective settings, try each destination with an empty request, and explain any failure."""
    if try_file:
        from batchproc.cli.trying_rules import try_rules

        kind = Signal[signal.upper()] if signal else None
        raise typer.Exit(try_rules(settings.rules, try_file, kind, as_json=as_json))
    raise typer.Exit(checking.check(settings, application=application, signal=signal, as_json=as_json))


app.command()(send)
app.command()(view)

spool = typer.Typer(no_args_is_help=True, help="Look at, send or delete stored data, dead letters included.")
spool.command("list")(list_queues)
spool.command()(show)
spool.command()(replay)
spool.command()(purge)
app.add_typer(spool, name="spool")


@app.command()
def run() -> None:
    """Run a Python program with automatic instrumentation and batchproc.install()."""
    # This only lists the command in --help. `__main__` handles `run` without importing this module.
