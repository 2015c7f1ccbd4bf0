"""`batchproc view`"""

import re
import sys
from typing import Annotated

import typer

from batchproc.cli import flags
from batchproc.cli.flags import with_settings
from batchproc.cli.output import Exit, fail
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal

_SOURCES_HELP = (
    "A file that `send` can read, a spool folder or a store's URL. With none, or for -, standard input."
)
_SPOOL_HELP = "Draw what is stored in the places where `spool list` looks."
_ERRORS_HELP = "Only traces with a failed or interrupted span, an exception or an error log."
_SLOW_HELP = "Only traces that took at least this long, such as 250ms or 2s."
_TRACE_HELP = "Only the trace whose id is this, or starts with it."
_ATTRIBUTES_HELP = "Draw each span's attributes under it."


def _trace_id(given: str) -> str:
    digits = re.sub(r"[\s-]", "", given.lower()).removeprefix("0x")  # the console exporter writes 0x
    if not re.fullmatch(r"[0-9a-f]{1,32}", digits):
        raise typer.BadParameter("it must be up to 32 hexadecimal digits")
    return digits


@with_settings("store")
def view(
    settings: Settings,
    sources: Annotated[list[str] | None, typer.Argument(metavar="SOURCE", help=_SOURCES_HELP)] = None,
    spool: Annotated[bool, typer.Option("--spool", help=_SPOOL_HELP)] = False,
    errors: Annotated[bool, typer.Option("--errors", help=_ERRORS_HELP)] = False,
    slow: Annotated[float | None, flags.duration_option(_SLOW_HELP)] = None,
    trace: Annotated[str | None, typer.Option(parser=_trace_id, metavar="ID", help=_TRACE_HELP)] = None,
    attributes: Annotated[bool, typer.Option("--attributes", help=_ATTRIBUTES_HELP)] = False,
    signal: Annotated[str | None, flags.signal_option("What the files hold, if it cannot be told.")] = None,
) -> None:
    """Draw each trace as a tree, with its logs, and metrics in brief. Nothing is consumed."""
    from batchproc.cli.viewing import draw  # it loads protobuf, rich and SQLite
    from batchproc.view.choice import Choice

    spool = spool or any(settings.sources.get(name, "").startswith("--") for name in ("store", "config"))
    if not sources and not spool:
        if not sys.stdin or sys.stdin.isatty():
            fail("name the files or spool folder to draw, pipe a file in, or give --spool", Exit.USAGE)
        sources = ["-"]
    choice = Choice(errors, None if slow is None else slow * 1e6, trace or "", attributes)
    kind = Signal[signal.upper()] if signal else None
    raise typer.Exit(draw(settings, sources or [], kind, choice, spool=spool))
