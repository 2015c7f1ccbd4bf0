"""`batchproc spool purge`"""

import sys
from typing import Annotated

import typer

from batchproc.cli import output
from batchproc.cli.flags import AsJson, with_settings
from batchproc.cli.output import Exit, fail
from batchproc.cli.selection import IN_USE, Filter, Group, records, selected, with_filter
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
        damaged = ItemState.DAMAGED in (wanted.states or ())
        doomed = {group: group.free_items(damaged=damaged) for group in selection.groups}
        if any(doomed.values()) and not yes:
            _confirm(doomed)
        with output.progress("Deleting", sum(map(len, doomed.values()))) as advance:
            touched = [group for group, items in doomed.items() if items or group.left_alone]
            deleted = {group: _delete(group, doomed[group], advance) for group in touched}
    if as_json:
        selection.print_json({group: {"deleted": count} for group, count in deleted.items()})
    else:
        amounts = {group: counted(count, group.queue.signal.noun) for group, count in deleted.items()}
        selection.print_text({group: [f"{amount} deleted"] for group, amount in amounts.items()})
    raise typer.Exit(selection.exit_code())


def _confirm(doomed: dict[Group, list[Item]]) -> None:
    for group, items in doomed.items():
        if items:
            states = " and ".join(state.value for state in ItemState if any(x.state is state for x in items))
            amount = counted(records(items), group.queue.signal.noun)
            output.say(f"{group} in {group.backlog.location}: {amount}, {states}", stderr=True)
    print("Delete these for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        fail("nothing was deleted", Exit.FAILED)


def _delete(group: Group, items: list[Item], advance: output.Advance) -> int:
    deleted = 0
    for item in items:
        try:
            if group.backlog.take(item):
                group.backlog.remove(item)
                deleted += item.records
        except Busy:
            group.left_alone[IN_USE] += item.records
        advance(1)
    return deleted
