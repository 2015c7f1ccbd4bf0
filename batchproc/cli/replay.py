"""`batchproc spool replay`"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import typer

from batchproc.cli import destinations, output
from batchproc.cli.blocking_sender import BlockingSender, Tally, Unreachable, pipeline_notes
from batchproc.cli.flags import GIVE_UP_MILLIS, AsJson, GiveUpMillis, with_settings
from batchproc.cli.output import Exit, fail
from batchproc.cli.selection import IN_USE, Filter, Group, Selection, records, selected, short_id, with_filter
from batchproc.daemon.routes import Route
from batchproc.settings.daemon import Settings
from batchproc.signals import Signal
from batchproc.stores.backlog import Busy, Item, ItemState
from batchproc.stores.contract import Batch, StoreError
from batchproc.stores.spool.folder import service_identity

_REDIRECT_HELP = "Send each --queue though it was stored for another destination or key."


@with_settings("store", *destinations.SENDING_FLAGS, "backlog_name")
@with_filter()
def replay(
    settings: Settings,
    wanted: Filter,
    redirect: Annotated[bool, typer.Option("--redirect", help=_REDIRECT_HELP)] = False,
    patience_millis: GiveUpMillis = GIVE_UP_MILLIS,
    as_json: AsJson = False,
) -> None:
    """Send what was stored for the given destination, and delete what is delivered."""
    if redirect and not wanted.queues:
        fail("--redirect needs a --queue for each queue to send; `spool list` names them", Exit.USAGE)
    routes = [destinations.one_route(settings)] if redirect else destinations.all_routes(settings)
    code, error = Exit.OK, None
    with selected(settings, wanted) as selection:
        tallies, work = {group: Tally() for group in selection.groups}, []
        for group in selection.groups:
            items = group.free_items()
            route = routes[0] if redirect else _route_for(group, routes)
            if route and group.queue.signal in route.targets:
                work += [(group, items, route.targets[group.queue.signal])] if items else []
            elif count := records(items):
                why = "no endpoint is set for them" if route else _mismatch(group, routes)
                group.left_alone[why] += count
        total = sum(records(items) for _, items, _ in work)
        with pipeline_notes(), output.progress("Replaying", total) as advance:
            for group, items, target in work:
                signal, tally, settled = group.queue.signal, tallies[group], partial(_settled, group, advance)
                if error:
                    tally.unsent += records(items)
                    continue
                try:
                    sender = BlockingSender(signal, target, settings.options, patience_millis, tally, settled)
                    _replay(group, items, sender)
                except Unreachable as cause:
                    code, error = cause.code, str(cause)
                except StoreError as cause:
                    code, error = Exit.UNREACHABLE, str(cause)
                except KeyboardInterrupt:
                    code, error = Exit.INTERRUPTED, "interrupted"
    _report(selection, tallies, error, as_json=as_json, stderr=any(map(destinations.is_stdout, routes)))
    if any(tally.refused or tally.rejected for tally in tallies.values()):
        code = code or Exit.FAILED
    raise typer.Exit(code or selection.exit_code())


def _report(
    selection: Selection, tallies: dict[Group, Tally], error: str | None, *, as_json: bool, stderr: bool
) -> None:
    tallies = {group: tally for group, tally in tallies.items() if tally != Tally() or group.left_alone}
    if error:
        output.note(error)
    if as_json:
        selection.print_json({group: vars(one) for group, one in tallies.items()}, stderr=stderr, error=error)
        return
    lines = {group: () if one == Tally() else one.lines(group.queue.signal) for group, one in tallies.items()}
    selection.print_text(lines, stderr=stderr)
    if any(tally.refused or tally.unsent for tally in tallies.values()):
        output.say("What was refused or not sent is still stored", stderr=stderr)


def _route_for(group: Group, routes: list[Route]) -> Route | None:
    """The route that the queue was stored for: the same endpoint, protocol and credentials."""
    queue = group.queue
    for route in routes:
        if target := route.targets.get(queue.signal):
            identities = [route.identity(queue.signal)]  # a daemon's key, then an application's
            if identity := target.identity():
                identities.append(service_identity(queue.service, identity))
            if any(group.backlog.meant_for(queue, identity) for identity in identities):
                return route
    return None


def _mismatch(group: Group, routes: list[Route]) -> str:
    queue = group.queue
    targets = filter(None, (route.targets.get(queue.signal) for route in routes))
    here = any(target.name == queue.endpoint for target in targets)
    how = "with other headers, certificates or protocol" if here else "for another destination"
    return f"stored {how}; `--queue {short_id(queue)} --redirect` sends them all the same"


@dataclass
class _Taken:
    """An item being sent. It stays stored until all its parts are settled, so a kill loses nothing."""

    item: Item
    unsettled: int
    rest: list[Batch] = field(default_factory=list)
    some_delivered: bool = False


def _replay(group: Group, items: list[Item], sender: BlockingSender) -> None:
    waiting = deque(items)
    try:
        while waiting:
            sender.wait_for_room()
            try:
                _send_item(group, waiting[0], sender)
            except Busy:
                if group.queue.signal is Signal.METRICS:  # later points must not overtake this item's
                    group.left_alone[IN_USE] += records(waiting)
                    waiting.clear()
                    break
                group.left_alone[IN_USE] += waiting[0].records
            waiting.popleft()
        sender.drain()
    finally:
        sender.tally.unsent += records(waiting)
        sender.close()


def _send_item(group: Group, item: Item, sender: BlockingSender) -> None:
    if not group.backlog.take(item):
        return
    batches = group.backlog.read(item) or []
    taken = _Taken(item, sum(batch.count for batch in batches))
    if taken.unsettled < item.records:
        group.backlog.put_back(item)
        group.left_alone["changed or damaged since the replay began"] += item.records
    elif not batches:
        group.backlog.remove(item)
    else:
        for batch in batches:
            batch.handle = taken
            sender.put(batch, dead_letter=item.state is ItemState.DEAD)


def _settled(group: Group, advance: output.Advance, batch: Batch, delivered: bool) -> None:
    taken: _Taken = batch.handle
    batch.handle = None
    taken.unsettled -= batch.count
    taken.some_delivered |= delivered
    if not delivered:
        taken.rest.append(batch)
    advance(batch.count)
    if taken.unsettled:
        return
    if taken.rest:
        group.backlog.put_back(taken.item, taken.rest if taken.some_delivered else ())
    else:
        group.backlog.remove(taken.item)
