"""The list of commands."""

from importlib import metadata
from typing import Annotated

import typer

from batchproc.cli.check import check
from batchproc.cli.listing import list_queues, show
from batchproc.cli.purge import purge
from batchproc.cli.replay import replay
from batchproc.cli.send import send
from batchproc.cli.serve import serve
from batchproc.cli.status import status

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


app.command()(serve)
app.command()(status)
app.command()(check)
app.command()(send)

spool = typer.Typer(no_args_is_help=True, help="Look at, send or delete stored data, dead letters included.")
spool.command("list")(list_queues)
spool.command()(show)
spool.command()(replay)
spool.command()(purge)
app.add_typer(spool, name="spool")


@app.command()
def run() -> None:
    """Run a Python program with automatic instrumentation and batchproc's processors."""
    # It is here for the help's list: the entry point takes `run` before this module is imported.
