"""What became of the chosen data, for `spool replay` and `spool purge`."""

from dataclasses import dataclass, field

from batchproc.cli.blocking_sender import Tally
from batchproc.cli.output import Exit
from batchproc.cli.selection import Group, Selection
from batchproc.host.diagnostics import counted
from batchproc.stores.backlog import Item, ItemState

IN_USE = "in use by a running process"


@dataclass
class QueueReport:
    """What became of one queue's records."""

    tally: Tally = field(default_factory=Tally)
    left_alone: dict[str, int] = field(default_factory=dict)
    """By reason."""

    def leave(self, reason: str, count: int) -> None:
        self.left_alone[reason] = self.left_alone.get(reason, 0) + count


def free_items(group: Group, report: QueueReport, *, damaged: bool = False) -> list[Item]:
    """Those that may be taken. The others are noted in *report*."""
    free = []
    for item in group.items:
        if item.state is ItemState.LIVE:
            if item.records:
                report.leave(IN_USE, item.records)
        elif item.state is ItemState.DAMAGED and not damaged:
            report.leave(item.reason, item.records)
        else:
            free.append(item)
    return free


def exit_code(selection: Selection, reports: list[tuple[Group, QueueReport]]) -> Exit:
    some = selection.notes or any(report.left_alone for _, report in reports)
    return Exit.LEFT_ALONE if some else Exit.OK


def left_lines(group: Group, report: QueueReport) -> list[str]:
    noun = group.queue.signal.noun
    return [f"{counted(count, noun)} left alone: {reason}" for reason, count in report.left_alone.items()]
