"""Selects the stored data that a `spool` command works on, and reports what became of it."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from inspect import Parameter
from typing import Annotated, Any, NamedTuple

import typer

from batchproc.cli import flags, output
from batchproc.cli.flags import Command, expand_parameter
from batchproc.cli.output import Exit, fail
from batchproc.host.diagnostics import counted
from batchproc.settings.daemon import Settings
from batchproc.settings.options import read_options
from batchproc.settings.values import is_url
from batchproc.stores.backlog import Backlog, Item, ItemState, Queue
from batchproc.stores.contract import StoreError
from batchproc.stores.shared_backlog import SharedBacklog
from batchproc.stores.spool.backlog import FolderBacklog
from batchproc.stores.spool.folder import default_folder

IN_USE = "in use by a running process"

_PANEL = "Choosing data"
_STATES = [state.value for state in ItemState]


def _option(flag: str, metavar: str, meaning: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=meaning, rich_help_panel=_PANEL, **more)


@dataclass(frozen=True)
class Filter:
    """Each part that is given must match."""

    locations: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="LOCATION",
            help="A spool folder or a daemon's store. By default, those that the settings name, "
            "or else both default folders.",
        ),
    ] = None
    queues: Annotated[list[str] | None, _option("--queue", "ID", "A queue, as `list` names it.")] = None
    services: Annotated[list[str] | None, _option("--service", "NAME", "A service.")] = None
    signal: Annotated[str | None, flags.signal_option("A signal.", _PANEL)] = None
    states: Annotated[
        list[str] | None, _option("--state", "|".join(_STATES), "A state.", parser=flags.choice(*_STATES))
    ] = None
    batches: Annotated[list[str] | None, _option("--batch", "ID", "A batch, as `show` names it.")] = None

    def matches_queue(self, queue: Queue) -> bool:
        by_id = not self.queues or any(_is_id_of(given, queue) for given in self.queues)
        by_service = not self.services or queue.service in self.services
        return by_id and by_service and self.signal in (None, queue.signal.label)

    def matches_item(self, item: Item) -> bool:
        return item.state in (self.states or _STATES) and (not self.batches or item.id in self.batches)


def with_filter(*, without: str = "") -> Callable[[Command], Command]:
    """Give a command the parts of `Filter` as arguments, in place of its `wanted` parameter."""
    wanted = [one for one in fields(Filter) if one.name != without]
    parts = [Parameter(one.name, Parameter.KEYWORD_ONLY, default=None, annotation=one.type) for one in wanted]
    return expand_parameter("wanted", parts, lambda given: Filter(**given))


@dataclass(eq=False)
class Group:
    """The chosen items of one queue, oldest first."""

    backlog: Backlog
    queue: Queue
    items: list[Item]
    left_alone: Counter[str] = field(default_factory=Counter)
    """The records that the command did not touch, by reason."""

    def __str__(self) -> str:
        queue = self.queue
        return f"{short_id(queue)} ({queue.service or 'unknown service'} to {queue.endpoint or 'unknown'})"

    def about(self) -> dict[str, Any]:
        """What each JSON report says of a queue."""
        return {
            "location": self.backlog.location,
            "queue": short_id(self.queue),
            "signal": self.queue.signal.label,
            "service": self.queue.service,
            "endpoint": self.queue.endpoint,
        }

    def free_items(self, *, damaged: bool = False) -> list[Item]:
        """The items that a command may take. The others are counted in `left_alone`."""
        free = []
        for item in self.items:
            if item.state is ItemState.LIVE:
                if item.records:
                    self.left_alone[IN_USE] += item.records
            elif item.state is ItemState.DAMAGED and not damaged:
                self.left_alone[item.reason] += item.records
            else:
                free.append(item)
        return free


class Selection(NamedTuple):
    locations: list[str]
    groups: list[Group]
    notes: list[str]
    """A line for each thing that was skipped, such as a newer version's data. They are already printed."""

    def nothing_found(self) -> str:
        places = " or ".join(self.locations)
        if not places:
            return "Nothing is stored: there is no spool folder yet"
        return f"Nothing was found in {places}"

    def print_json(self, results: dict[Group, dict[str, Any]], *, stderr: bool = False, **more: Any) -> None:
        queues = [one.about() | result | {"left_alone": one.left_alone} for one, result in results.items()]
        output.print_json({"queues": queues, "notes": self.notes, **more}, stderr=stderr)

    def print_text(self, results: Mapping[Group, Iterable[str]], *, stderr: bool = False) -> None:
        for group, lines in results.items():
            output.say(str(group), stderr=stderr)
            noun = group.queue.signal.noun
            left = (f"{counted(count, noun)} left alone: {why}" for why, count in group.left_alone.items())
            for line in (*lines, *left):
                output.say(f"  {line}", stderr=stderr)
        if not results:
            output.say(self.nothing_found(), stderr=stderr)

    def exit_code(self) -> Exit:
        return Exit.LEFT_ALONE if self.notes or any(one.left_alone for one in self.groups) else Exit.OK


def short_id(queue: Queue) -> str:
    return queue.id[: len(queue.signal.label) + 9]


def _is_id_of(given: str, queue: Queue) -> bool:
    """An id is no shorter than `short_id`, so that it cannot stand for several queues by accident."""
    given = given.strip().lower()
    return queue.id.startswith(given) and given.startswith(short_id(queue))


def records(items: Sequence[Item]) -> int:
    return sum(item.records for item in items)


@contextlib.contextmanager
def selected(settings: Settings, wanted: Filter) -> Iterator[Selection]:
    """A snapshot of the matching data. A `StoreError` in the block ends the command."""
    try:
        with contextlib.ExitStack() as stack:
            backlogs: dict[str, Backlog] = {}
            for location in wanted.locations or _usual_locations(settings):
                backlog = stack.enter_context(contextlib.closing(open_backlog(location)))
                backlogs.setdefault(backlog.location, backlog)
            with output.progress("Reading", None) as advance:
                groups = [group for one in backlogs.values() for group in _groups(one, advance)]
            for given in wanted.queues or ():
                if not any(_is_id_of(given, group.queue) for group in groups):
                    fail(f"there is no queue {given}; `batchproc spool list` names them", Exit.USAGE)
            for group in groups:
                group.items = list(filter(wanted.matches_item, group.items))
            groups = [group for group in groups if group.items and wanted.matches_queue(group.queue)]
            notes = [note for one in backlogs.values() for note in one.notes()]
            for note in notes:
                output.note(f"{note}, and is left alone")
            yield Selection(list(backlogs), groups, notes)
    except StoreError as error:
        fail(error, Exit.UNREACHABLE)


def open_backlog(location: str) -> Backlog:
    """Raises `StoreError` if there is no store there."""
    if is_url(location):
        return SharedBacklog(location)
    return FolderBacklog(os.path.abspath(os.path.expanduser(location)))


def _usual_locations(settings: Settings) -> list[str]:
    """If a daemon's settings are given, use only its store, so that a purge spares applications' spools."""
    if settings.store == "memory":
        fail(f"{settings.source('store')} is memory, which only the daemon can see", Exit.USAGE)
    if settings.store or settings.config:
        return [settings.store or default_folder("store")]
    if (spool := read_options({}).spool) not in ("on", "off"):
        return [spool]
    return [folder for folder in map(default_folder, ("spool", "store")) if os.path.isdir(folder)]


def _groups(backlog: Backlog, advance: output.Advance) -> Iterator[Group]:
    by_queue: dict[str, list[Item]] = defaultdict(list)
    for item in backlog.items():
        by_queue[item.queue.id].append(item)
        advance(1)
    for _, items in sorted(by_queue.items()):
        items.sort(key=lambda item: (item.created, item.offset))
        # A damaged item may not know its endpoint.
        queue = next((item.queue for item in reversed(items) if item.queue.endpoint), items[0].queue)
        yield Group(backlog, queue, items)
