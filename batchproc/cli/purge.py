"""`batchproc spool purge`"""

import sys
from typing import Annotated

import typer

from batchproc.cli import output
from batchproc.cli.flags import with_settings
from batchproc.cli.output import AsJson, Exit, fail
from batchproc.cli.reports import IN_USE, QueueReport, exit_code, free_items, left_lines
from batchproc.cli.selection import Filter, Group, Selection, records, selected, with_filter
from batchproc.host.diagnostics import counted
from batchproc.settings.daemon import Settings
from batchproc.stores.backlog import Busy, Item, ItemState


@with_settings("store")
@with_filter()
def purge(
    settings: Settings,
    wanted: Filter,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete stored data without sending it. Damaged files go only with --state damaged."""
    if not yes and not (sys.stdin.isatty() and sys.stderr.isatty()):
        fail("purge asks first, and there is no terminal to ask on; --yes goes ahead", Exit.USAGE)
    with selected(settings, wanted) as selection:
        reports = [(group, QueueReport()) for group in selection.groups]
        doomed = [free_items(*pair, damaged=ItemState.DAMAGED in (wanted.states or ())) for pair in reports]
        if any(doomed) and not yes:
            _confirm(selection, doomed)
        with output.progress("Deleting", sum(map(len, doomed))) as advance:
            deleted = [_delete(*pair, items, advance) for pair, items in zip(reports, doomed, strict=True)]
    rows = [
        (group, report, count)
        for (group, report), count, items in zip(reports, deleted, doomed, strict=True)
        if items or report.left_alone
    ]
    if as_json:
        queues = [g.about() | {"deleted": count, "left_alone": o.left_alone} for g, o, count in rows]
        output.print_json({"queues": queues, "notes": selection.notes})
    else:
        for group, report, count in rows:
            output.say(str(group))
            for line in (f"{counted(count, group.queue.signal.noun)} deleted", *left_lines(group, report)):
                output.say(f"  {line}")
        if not rows:
            output.say(selection.nothing_found())
    raise typer.Exit(exit_code(selection, reports))


def _confirm(selection: Selection, doomed: list[list[Item]]) -> None:
    for group, items in zip(selection.groups, doomed, strict=True):
        if items:
            states = " and ".join(state.value for state in ItemState if any(x.state is state for x in items))
            amount = counted(records(items), group.queue.signal.noun)
            output.say(f"{group} in {group.backlog.location}: {amount}, {states}", aside=True)
    print("Delete these for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        fail("nothing was deleted", Exit.FAILED)


def _delete(group: Group, report: QueueReport, items: list[Item], advance: output.Advance) -> int:
    deleted = 0
    for item in items:
        try:
            if group.backlog.take(item):
                group.backlog.remove(item)
                deleted += item.records
        except Busy:
            report.leave(IN_USE, item.records)
        advance(1)
    return deleted
