"""`batchproc spool purge`"""

import sys
from typing import Annotated

import typer

from batchproc.cli import output
from batchproc.cli.flags import with_settings
from batchproc.cli.outcomes import IN_USE, Outcome, exit_code, free_items, left_lines
from batchproc.cli.output import AsJson, Exit, fail
from batchproc.cli.selection import Filter, Group, Selection, records, selected, with_filter
from batchproc.daemon.settings import Settings
from batchproc.host.diagnostics import counted
from batchproc.stores.backlog import Busy, Item, State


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
        outcomes = [(group, Outcome()) for group in selection.groups]
        doomed = [free_items(*pair, damaged=State.DAMAGED in (wanted.states or ())) for pair in outcomes]
        if any(doomed) and not yes:
            _confirm(selection, doomed)
        with output.progress("Deleting", sum(map(len, doomed))) as advance:
            deleted = [_delete(*pair, items, advance) for pair, items in zip(outcomes, doomed, strict=True)]
    rows = [
        (group, outcome, count)
        for (group, outcome), count, items in zip(outcomes, deleted, doomed, strict=True)
        if items or outcome.left_alone
    ]
    if as_json:
        queues = [g.about() | {"deleted": count, "left_alone": o.left_alone} for g, o, count in rows]
        output.print_json({"queues": queues, "notes": selection.notes})
    else:
        for group, outcome, count in rows:
            output.say(str(group))
            for line in (f"{counted(count, group.queue.signal.noun)} deleted", *left_lines(group, outcome)):
                output.say(f"  {line}")
        if not rows:
            output.say(selection.nothing_found())
    raise typer.Exit(exit_code(selection, outcomes))


def _confirm(selection: Selection, doomed: list[list[Item]]) -> None:
    for group, items in zip(selection.groups, doomed, strict=True):
        if items:
            states = " and ".join(state.value for state in State if any(x.state is state for x in items))
            amount = counted(records(items), group.queue.signal.noun)
            output.say(f"{group} in {group.backlog.location}: {amount}, {states}", aside=True)
    print("Delete these for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        fail("nothing was deleted", Exit.FAILED)


def _delete(group: Group, outcome: Outcome, items: list[Item], advance: output.Advance) -> int:
    deleted = 0
    for item in items:
        try:
            if group.backlog.take(item):
                group.backlog.remove(item)
                deleted += item.records
        except Busy:
            outcome.leave(IN_USE, item.records)
        advance(1)
    return deleted
