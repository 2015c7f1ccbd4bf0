"""The commands' output and exit codes. Rich is imported on first use, so a relay never loads it."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NoReturn

from batchproc.host.diagnostics import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

LONGEST_TEXT = 2000

Advance = Callable[[int], None]  # moves a progress bar on by that much


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    LEFT_ALONE = 4
    INTERRUPTED = 130


def print_json(document: object, *, stderr: bool = False) -> None:
    """One line of ASCII."""
    print(json.dumps(document), file=sys.stderr if stderr else sys.stdout, flush=True)


def say(line: str, *, stderr: bool = False) -> None:
    print(printable(line, LONGEST_TEXT), file=sys.stderr if stderr else sys.stdout, flush=True)


def note(line: str) -> None:
    say(f"batchproc: {line}", stderr=True)


def fail(message: object, code: Exit = Exit.FAILED) -> NoReturn:
    note(str(message))
    raise SystemExit(code)


def text(value: object, style: str = "") -> "Text":
    """The value as literal text, with no markup and no terminal escape sequences."""
    from rich.text import Text

    return Text(printable(str(value), LONGEST_TEXT), style)


def indented(line: str) -> "Padding":
    from rich.padding import Padding

    return Padding.indent(text(line), 2)


def console() -> "Console":
    """Standard output. Lines are wrapped only for a terminal."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A heading that starts with ">" marks a column of figures, which is aligned right."""
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        figures = heading.startswith(">")
        side: Any = "right" if figures else "left"
        made.add_column(heading.lstrip(">"), justify=side, overflow="fold", no_wrap=figures)
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return made


@contextlib.contextmanager
def progress(doing: str, total: int | None) -> Iterator[Advance]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), *(() if total else (TimeElapsedColumn(),)))
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=total)
        yield lambda more: bar.advance(task, more)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
