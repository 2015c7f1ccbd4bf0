"""`batchproc spool list|show|replay|purge`"""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import islice
from typing import Annotated, Any

import typer

from batchproc.cli import output
from batchproc.cli.courier import Unreachable, pipeline_notes
from batchproc.cli.destinations import (
    PATIENCE_MILLIS,
    SENDING_FLAGS,
    Patience,
    destinations,
    is_stdout,
    one_destination,
)
from batchproc.cli.flags import fail, with_settings
from batchproc.cli.output import AsJson, Exit, counted
from batchproc.cli.replay import IN_USE, Outcome, Replay, free_items, mismatch, route_for
from batchproc.cli.selection import (
    Batches,
    Filter,
    Group,
    Locations,
    OneSignal,
    Queues,
    Selection,
    Services,
    States,
    records,
    selected,
    short,
)
from batchproc.daemon.settings import Settings
from batchproc.otlp.requests import describe
from batchproc.stores.backlog import Busy, Item, State
from batchproc.stores.contract import Batch, StoreError

app = typer.Typer(no_args_is_help=True, help="Look at, send or delete stored data, dead letters included.")

LISTED_REASONS = 5
SHOWN_BATCHES = 20


def _about(group: Group) -> dict[str, Any]:
    queue = group.queue
    return {
        "location": group.backlog.location,
        "queue": short(queue),
        "signal": queue.signal.label,
        "service": queue.service,
        "endpoint": queue.endpoint,
    }


def _moment(item: Item) -> str:
    return datetime.fromtimestamp(item.created / 1e9, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def _nothing(selection: Selection) -> str:
    places = " or ".join(selection.locations)
    return f"Nothing was found in {places}" if places else "Nothing is stored: there is no spool folder yet"


def _summaries(group: Group) -> Iterator[dict[str, Any]]:
    for state in State:
        if items := [x for x in group.items if x.state is state and (x.records or x.reason)]:
            reasons: Counter[str] = Counter()
            for item in filter(lambda item: item.reason, items):
                reasons[item.reason] += item.records
            yield _about(group) | {
                "state": state.value,
                "records": records(items),
                "batches": len(items),
                "bytes": sum(item.size for item in items),
                "oldest": _moment(items[0]),
                "age_seconds": round(time.time() - items[0].created / 1e9, 3),
                "reasons": dict(reasons.most_common()),
            }


@app.command("list")
@with_settings("store")
def list_queues(
    settings: Settings,
    locations: Locations = None,
    queue: Queues = None,
    service: Services = None,
    signal: OneSignal = None,
    state: States = None,
    as_json: AsJson = False,
) -> None:
    """List each queue: whose it is, how much it holds, and why its dead letters were refused."""
    with selected(locations, settings, Filter(queue, service, signal, state)) as selection:
        found = [(group, rows) for group in selection.groups if (rows := list(_summaries(group)))]
    if as_json:
        queues = [row for _, rows in found for row in rows]
        output.print_json({"locations": selection.locations, "queues": queues, "notes": selection.notes})
        return
    if not found:
        output.say(_nothing(selection))
        return
    console, location = output.console(), None
    for group, rows in found:
        if location != (location := group.backlog.location):
            console.print(output.text(location, "underline"), soft_wrap=True)
        console.print(output.text(group, "bold"), soft_wrap=True)
        for row in rows:
            output.say(
                f"  {row['state']:<8} {counted(row['records'], group.queue.signal.noun)}, "
                f"{output.size(row['bytes'])}, oldest {output.duration(row['age_seconds'])}"
            )
            for reason, count in islice(row["reasons"].items(), LISTED_REASONS):
                output.say(f"           {count:,}: {reason}")
            if (more := len(row["reasons"]) - LISTED_REASONS) > 0:
                output.say(f"           and {counted(more, 'other reasons')}")


def _contents(selection: Selection) -> Iterator[tuple[Group, Item, Batch]]:
    for group in selection.groups:
        for item in group.items:
            if item.records or item.reason:
                batches = group.backlog.read(item)
                if batches == [] and item.state is State.DAMAGED:
                    batches = [Batch(b"", 0, 0, 0, item.created)]
                yield from ((group, item, batch) for batch in batches or ())


@app.command()
@with_settings("store")
def show(
    settings: Settings,
    locations: Locations = None,
    queue: Queues = None,
    service: Services = None,
    signal: OneSignal = None,
    state: States = None,
    batch: Batches = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="COUNT", help=f"Most batches: {SHOWN_BATCHES}, or for JSON all."),
    ] = None,
    otlp: Annotated[bool, typer.Option("--otlp", help="Print the records, as OTLP JSON lines.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each batch.")] = False,
) -> None:
    """Show the stored batches, oldest first. Nothing is consumed."""
    from batchproc.otlp.to_json import to_json

    limit = limit or (None if otlp or as_json else SHOWN_BATCHES)
    with selected(locations, settings, Filter(queue, service, signal, state, batch)) as selection:
        contents, previous = _contents(selection), None
        for group, item, one in islice(contents, limit):
            kind = group.queue.signal
            if otlp:
                if one.count:
                    print(to_json(kind, one.payload))
                continue
            first, headers = describe(kind, one.payload), [name for name, _ in one.tenant]
            if as_json:
                about = {"batch": item.id, "state": item.state.value, "created": _moment(item)}
                about |= {"reason": item.reason, "first_record": first}
                sizes = {"records": one.count, "bytes": one.size, "tenant_headers": headers}
                output.print_json(_about(group) | about | sizes)
                continue
            if previous is not (previous := group):
                output.console().print(output.text(group, "bold"), soft_wrap=True)
            amount = f"{counted(one.count, kind.noun)}, {output.size(one.size)}"
            output.say(f"  {item.id}  {_moment(item)}  {item.state.value}  {amount}")
            details = {"first": one.count and first, "tenant": ", ".join(headers), "reason": item.reason}
            for name, detail in details.items():
                if detail:
                    output.say(f"    {name}: {detail}")
        if next(contents, None):
            output.note(f"there are more than {limit}; raise --limit to see them")
        elif previous is None and not (otlp or as_json):
            output.say(_nothing(selection))


@app.command()
@with_settings("store", *SENDING_FLAGS, "backlog_name")
def replay(
    settings: Settings,
    locations: Locations = None,
    queue: Queues = None,
    service: Services = None,
    signal: OneSignal = None,
    state: States = None,
    batch: Batches = None,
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
    if redirect and not queue:
        fail("--redirect needs a --queue for each queue to send; `spool list` names them", Exit.USAGE)
    routes = [one_destination(settings)] if redirect else destinations(settings)
    code, error = Exit.OK, None
    with selected(locations, settings, Filter(queue, service, signal, state, batch)) as selection:
        outcomes, work = [(group, Outcome()) for group in selection.groups], []
        for group, outcome in outcomes:
            items = free_items(group, outcome)
            route = routes[0] if redirect else route_for(group, routes)
            if route and group.queue.signal in route.targets:
                work += [(group, outcome, items, route)] if items else []
            elif count := records(items):
                outcome.leave("no endpoint is set for them" if route else mismatch(group, routes), count)
        total = sum(records(items) for _, _, items, _ in work)
        with pipeline_notes(), output.progress("Replaying", total) as advance:
            for group, outcome, items, route in work:
                if error:
                    outcome.tally.unsent += records(items)
                    continue
                try:
                    Replay(group, outcome, advance).run(
                        items, route, settings.options, patience_millis / 1000
                    )
                except (Unreachable, StoreError) as cause:
                    code, error = Exit.UNREACHABLE, str(cause)
                except KeyboardInterrupt:
                    code, error = Exit.INTERRUPTED, "interrupted"
    _report_replay(selection, outcomes, error, as_json=as_json, aside=any(map(is_stdout, routes)))
    if any(outcome.tally.refused or outcome.tally.rejected for _, outcome in outcomes):
        code = code or Exit.FAILED
    raise typer.Exit(code or _left_alone(selection, outcomes))


def _left_alone(selection: Selection, outcomes: list[tuple[Group, Outcome]]) -> Exit:
    some = selection.notes or any(outcome.left_alone for _, outcome in outcomes)
    return Exit.LEFT_ALONE if some else Exit.OK


def _left_lines(group: Group, outcome: Outcome) -> list[str]:
    noun = group.queue.signal.noun
    return [f"{counted(count, noun)} left alone: {reason}" for reason, count in outcome.left_alone.items()]


def _report_replay(
    selection: Selection,
    outcomes: list[tuple[Group, Outcome]],
    error: str | None,
    *,
    as_json: bool,
    aside: bool,
) -> None:
    outcomes = [(group, outcome) for group, outcome in outcomes if outcome != Outcome()]
    if error:
        output.note(error)
    if as_json:
        queues = [_about(g) | vars(o.tally) | {"left_alone": o.left_alone} for g, o in outcomes]
        output.print_json({"queues": queues, "notes": selection.notes, "error": error}, aside=aside)
        return
    for group, outcome in outcomes:
        output.say(str(group), aside=aside)
        sent = outcome.tally.lines(group.queue.signal) if outcome.tally != Outcome().tally else ()
        for line in (*sent, *_left_lines(group, outcome)):
            output.say(f"  {line}", aside=aside)
    if any(outcome.tally.refused or outcome.tally.unsent for _, outcome in outcomes):
        output.say("What was refused or not sent is still stored", aside=aside)
    elif not outcomes:
        output.say(_nothing(selection), aside=aside)


@app.command()
@with_settings("store")
def purge(
    settings: Settings,
    locations: Locations = None,
    queue: Queues = None,
    service: Services = None,
    signal: OneSignal = None,
    state: States = None,
    batch: Batches = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete stored data without sending it. Damaged files go only with --state damaged."""
    if not yes and not (sys.stdin.isatty() and sys.stderr.isatty()):
        fail("purge asks first, and there is no terminal to ask on; --yes goes ahead", Exit.USAGE)
    with selected(locations, settings, Filter(queue, service, signal, state, batch)) as selection:
        outcomes = [(group, Outcome()) for group in selection.groups]
        doomed = [free_items(*pair, damaged=State.DAMAGED in (state or ())) for pair in outcomes]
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
        queues = [_about(g) | {"deleted": count, "left_alone": o.left_alone} for g, o, count in rows]
        output.print_json({"queues": queues, "notes": selection.notes})
    else:
        for group, outcome, count in rows:
            output.say(str(group))
            for line in (f"{counted(count, group.queue.signal.noun)} deleted", *_left_lines(group, outcome)):
                output.say(f"  {line}")
        if not rows:
            output.say(_nothing(selection))
    raise typer.Exit(_left_alone(selection, outcomes))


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
