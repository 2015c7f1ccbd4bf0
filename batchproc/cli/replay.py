"""`batchproc spool replay`"""

from dataclasses import dataclass, field
from typing import Annotated

import typer

from batchproc.cli import output
from batchproc.cli.blocking_sender import BlockingSender, Unreachable, pipeline_notes
from batchproc.cli.destinations import (
    PATIENCE_MILLIS,
    SENDING_FLAGS,
    Patience,
    destinations,
    is_stdout,
    one_destination,
)
from batchproc.cli.flags import with_settings
from batchproc.cli.output import AsJson, Exit, fail
from batchproc.cli.reports import IN_USE, QueueReport, exit_code, free_items, left_lines
from batchproc.cli.selection import Filter, Group, Selection, records, selected, short_id, with_filter
from batchproc.daemon.routes import Route
from batchproc.settings.daemon import Settings
from batchproc.settings.options import Options
from batchproc.signals import Signal
from batchproc.stores.backlog import Busy, Item, ItemState
from batchproc.stores.contract import Batch, StoreError
from batchproc.stores.spool.folder import service_identity


@with_settings("store", *SENDING_FLAGS, "backlog_name")
@with_filter()
def replay(
    settings: Settings,
    wanted: Filter,
    redirect: Annotated[
        bool,
        typer.Option(
            "--redirect", help="Send each --queue though it was stored for another destination or key."
        ),
    ] = False,
    patience_millis: Patience = PATIENCE_MILLIS,
    as_json: AsJson = False,
) -> None:
    """Send what was stored for the given destination, and delete what is delivered."""
    if redirect and not wanted.queues:
        fail("--redirect needs a --queue for each queue to send; `spool list` names them", Exit.USAGE)
    routes = [one_destination(settings)] if redirect else destinations(settings)
    code, error = Exit.OK, None
    with selected(settings, wanted) as selection:
        reports, work = [(group, QueueReport()) for group in selection.groups], []
        for group, report in reports:
            items = free_items(group, report)
            route = routes[0] if redirect else _route_for(group, routes)
            if route and group.queue.signal in route.targets:
                work += [(group, report, items, route)] if items else []
            elif count := records(items):
                report.leave("no endpoint is set for them" if route else _mismatch(group, routes), count)
        total = sum(records(items) for _, _, items, _ in work)
        with pipeline_notes(), output.progress("Replaying", total) as advance:
            for group, report, items, route in work:
                if error:
                    report.tally.unsent += records(items)
                    continue
                try:
                    _Replay(group, report, advance).run(
                        items, route, settings.options, patience_millis / 1000
                    )
                except Unreachable as cause:
                    code, error = cause.code, str(cause)
                except StoreError as cause:
                    code, error = Exit.UNREACHABLE, str(cause)
                except KeyboardInterrupt:
                    code, error = Exit.INTERRUPTED, "interrupted"
    _report(selection, reports, error, as_json=as_json, aside=any(map(is_stdout, routes)))
    if any(report.tally.refused or report.tally.rejected for _, report in reports):
        code = code or Exit.FAILED
    raise typer.Exit(code or exit_code(selection, reports))


def _report(
    selection: Selection,
    reports: list[tuple[Group, QueueReport]],
    error: str | None,
    *,
    as_json: bool,
    aside: bool,
) -> None:
    reports = [(group, report) for group, report in reports if report != QueueReport()]
    if error:
        output.note(error)
    if as_json:
        queues = [g.about() | vars(o.tally) | {"left_alone": o.left_alone} for g, o in reports]
        output.print_json({"queues": queues, "notes": selection.notes, "error": error}, aside=aside)
        return
    for group, report in reports:
        output.say(str(group), aside=aside)
        sent = report.tally.lines(group.queue.signal) if report.tally != QueueReport().tally else ()
        for line in (*sent, *left_lines(group, report)):
            output.say(f"  {line}", aside=aside)
    if any(report.tally.refused or report.tally.unsent for _, report in reports):
        output.say("What was refused or not sent is still stored", aside=aside)
    elif not reports:
        output.say(selection.nothing_found(), aside=aside)


def _route_for(group: Group, routes: list[Route]) -> Route | None:
    """The one that the queue was filled for: the same endpoint and protocol, and the same credentials."""
    queue = group.queue
    for route in routes:
        if target := route.targets.get(queue.signal):
            identities = [route.identity(queue.signal)]  # as a daemon keys it, then as an application does
            if identity := target.identity():
                identities.append(service_identity(queue.service, identity))
            if any(group.backlog.meant_for(queue, identity) for identity in identities):
                return route
    return None


def _mismatch(group: Group, routes: list[Route]) -> str:
    queue = group.queue
    here = any(
        queue.signal in route.targets and route.targets[queue.signal].name == queue.endpoint
        for route in routes
    )
    how = "with other headers, certificates or protocol" if here else "for another destination"
    return f"stored {how}; `--queue {short_id(queue)} --redirect` sends them all the same"


@dataclass
class _Taken:
    item: Item
    unsettled: int
    rest: list[Batch] = field(default_factory=list)
    some_delivered: bool = False


class _Replay:
    """An item stays stored and taken until all its parts are settled, so a kill loses nothing."""

    def __init__(self, group: Group, report: QueueReport, advance: output.Advance) -> None:
        self._backlog = group.backlog
        self._signal = group.queue.signal
        self._outcome = report
        self._advance = advance

    def run(self, items: list[Item], route: Route, options: Options, give_up_after: float) -> None:
        signal, tally = self._signal, self._outcome.tally
        sender = BlockingSender(signal, route.targets[signal], options, give_up_after, tally, self._settled)
        reached = 0
        try:
            for item in items:
                sender.wait_for_room()
                try:
                    self._start(item, sender)
                except Busy:
                    if signal is Signal.METRICS:  # nothing may overtake it
                        self._outcome.leave(IN_USE, records(items[reached:]))
                        reached = len(items)
                        break
                    self._outcome.leave(IN_USE, item.records)
                reached += 1
            sender.drain()
        finally:
            tally.unsent += records(items[reached:])
            sender.close()

    def _start(self, item: Item, sender: BlockingSender) -> None:
        if not self._backlog.take(item):
            return
        batches = self._backlog.read(item) or []
        taken = _Taken(item, sum(batch.count for batch in batches))
        if taken.unsettled < item.records:
            self._backlog.put_back(item)
            self._outcome.leave("changed or damaged since the replay began", item.records)
        elif not batches:
            self._backlog.remove(item)
        else:
            for batch in batches:
                batch.handle = taken
                sender.put(batch, dead_letter=item.state is ItemState.DEAD)

    def _settled(self, batch: Batch, delivered: bool) -> None:
        taken: _Taken = batch.handle
        batch.handle = None
        taken.unsettled -= batch.count
        taken.some_delivered |= delivered
        if not delivered:
            taken.rest.append(batch)
        self._advance(batch.count)
        if taken.unsettled:
            return
        if taken.rest:
            self._backlog.put_back(taken.item, taken.rest if taken.some_delivered else ())
        else:
            self._backlog.remove(taken.item)
