"""`batchproc spool list` and `batchproc spool show`"""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import islice
from typing import Annotated, Any

import typer

from batchproc.cli import output
from batchproc.cli.flags import AsJson, with_settings
from batchproc.cli.selection import Filter, Group, Selection, records, selected, with_filter
from batchproc.host import clock
from batchproc.host.diagnostics import counted
from batchproc.otlp.payloads import Encoded
from batchproc.otlp.requests import describe
from batchproc.otlp.to_json import to_json
from batchproc.settings.daemon import Settings
from batchproc.stores.backlog import Item, ItemState
from batchproc.stores.contract import Batch

LISTED_REASONS = 5
SHOWN_BATCHES = 20


def _created_at(item: Item) -> str:
    return datetime.fromtimestamp(item.created / 1e9, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def _summaries(group: Group) -> Iterator[dict[str, Any]]:
    for state in ItemState:
        if items := [x for x in group.items if x.state is state and (x.records or x.reason)]:
            reasons: Counter[str] = Counter()
            for item in filter(lambda item: item.reason, items):
                reasons[item.reason] += item.records
            yield group.about() | {
                "state": state.value,
                "records": records(items),
                "batches": len(items),
                "bytes": sum(item.size for item in items),
                "oldest": _created_at(items[0]),
                "age_seconds": round((clock.time_ns() - items[0].created) / 1e9, 3),
                "reasons": dict(reasons.most_common()),
            }


@with_settings("store")
@with_filter(without="batches")
def list_queues(settings: Settings, wanted: Filter, as_json: AsJson = False) -> None:
    """List each queue: whose it is, how much it holds, and why its dead letters were refused."""
    with selected(settings, wanted) as selection:
        found = [(group, rows) for group in selection.groups if (rows := list(_summaries(group)))]
    if as_json:
        queues = [row for _, rows in found for row in rows]
        output.print_json({"locations": selection.locations, "queues": queues, "notes": selection.notes})
        return
    if not found:
        output.say(selection.nothing_found())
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
                if batches == [] and item.state is ItemState.DAMAGED:
                    batches = [Batch(Encoded.of(group.queue.signal, b""), 0, item.created)]
                yield from ((group, item, batch) for batch in batches or ())


@with_settings("store")
@with_filter()
def show(
    settings: Settings,
    wanted: Filter,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="COUNT", help=f"Most batches: {SHOWN_BATCHES}, or for JSON all."),
    ] = None,
    otlp: Annotated[bool, typer.Option("--otlp", help="Print the records, as OTLP JSON lines.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each batch.")] = False,
) -> None:
    """Show the stored batches, oldest first. Nothing is consumed."""
    limit = limit or (None if otlp or as_json else SHOWN_BATCHES)
    with selected(settings, wanted) as selection:
        contents, previous = _contents(selection), None
        for group, item, one in islice(contents, limit):
            kind = group.queue.signal
            if otlp:
                if one.count:
                    print(to_json(kind, one.request.data))
                continue
            first, headers = describe(kind, one.request.data), [name for name, _ in one.tenant]
            if as_json:
                about = {"batch": item.id, "state": item.state.value, "created": _created_at(item)}
                about |= {"reason": item.reason, "first_record": first}
                sizes = {"records": one.count, "bytes": one.size, "tenant_headers": headers}
                output.print_json(group.about() | about | sizes)
                continue
            if previous is not (previous := group):
                output.console().print(output.text(group, "bold"), soft_wrap=True)
            amount = f"{counted(one.count, kind.noun)}, {output.size(one.size)}"
            output.say(f"  {item.id}  {_created_at(item)}  {item.state.value}  {amount}")
            details = {"first": one.count and first, "tenant": ", ".join(headers), "reason": item.reason}
            for name, detail in details.items():
                if detail:
                    output.say(f"    {name}: {detail}")
        if next(contents, None):
            output.note(f"there are more than {limit}; raise --limit to see them")
        elif previous is None and not (otlp or as_json):
            output.say(selection.nothing_found())
