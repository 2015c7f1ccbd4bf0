"""What became of the chosen data, for `spool replay` and `spool purge`."""

from dataclasses import dataclass, field

from batchproc.cli.courier import Tally
from batchproc.cli.output import Exit
from batchproc.cli.selection import Group, Selection
from batchproc.host.diagnostics import counted
from batchproc.stores.backlog import Item, State

IN_USE = "in use by a running process"


@dataclass
class Outcome:
    """What became of one queue's records."""

    tally: Tally = field(default_factory=Tally)
    left_alone: dict[str, int] = field(default_factory=dict)
    """By reason."""

    def leave(self, reason: str, count: int) -> None:
        self.left_alone[reason] = self.left_alone.get(reason, 0) + count


def free_items(group: Group, outcome: Outcome, *, damaged: bool = False) -> list[Item]:
    """Those that may be taken. The others are noted in *outcome*."""
    free = []
    for item in group.items:
        if item.state is State.LIVE:
            if item.records:
                outcome.leave(IN_USE, item.records)
        elif item.state is State.DAMAGED and not damaged:
            outcome.leave(item.reason, item.records)
        else:
            free.append(item)
    return free


def exit_code(selection: Selection, outcomes: list[tuple[Group, Outcome]]) -> Exit:
    some = selection.notes or any(outcome.left_alone for _, outcome in outcomes)
    return Exit.LEFT_ALONE if some else Exit.OK


def left_lines(group: Group, outcome: Outcome) -> list[str]:
    noun = group.queue.signal.noun
    return [f"{counted(count, noun)} left alone: {reason}" for reason, count in outcome.left_alone.items()]
