"""The table of results, for a terminal and as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_HEADING = ("Measure", "Unit", "batchproc", "Peer", "Better by", "Target", "Other peers")


@dataclass(frozen=True)
class Row:
    """One figure of ours, beside a peer's from the same run where there is one."""

    label: str
    unit: str
    ours: float
    theirs: float | None = None
    peer: str = "stock"
    higher_is_better: bool = False
    times: float | None = None
    """The target, as how many times better than the peer."""
    aim: float | None = None
    """What we hope for beyond *times*."""
    limit: float | None = None
    """The target, as the most that our figure may be."""
    floor: float | None = None
    """A ratio so far under the usual one that noise cannot explain it. Under it, the run fails."""
    others: dict[str, float] = field(default_factory=dict)
    """More peers' figures from the same run."""
    place: Sequence[str] = ()
    """Its grid's title, its line and its column, if it is one of many like it."""

    @property
    def ratio(self) -> float | None:
        return self._better_than(self.theirs)

    def _better_than(self, theirs: float | None) -> float | None:
        if theirs is None or min(self.ours, theirs) <= 0:
            return None
        return self.ours / theirs if self.higher_is_better else theirs / self.ours

    @property
    def met(self) -> bool | None:
        if self.times is not None:
            return self.ratio is not None and self.ratio >= self.times
        return None if self.limit is None else self.ours <= self.limit

    @property
    def regressed(self) -> bool:
        return self.floor is not None and self.ratio is not None and self.ratio < self.floor

    @property
    def peers(self) -> dict[str, float]:
        return {} if self.theirs is None else {self.peer: self.theirs} | self.others

    def cell(self, peer: str) -> str:
        """For a grid: our figure, and how it compares with *peer*'s."""
        shown = number(self.ours) + (f" ({_times(self._better_than(self.peers[peer]))})" if peer else "")
        return f"**{shown} MISSED**" if self.met is False and peer in ("", self.peer) else shown

    def cells(self) -> tuple[str, ...]:
        target = f"{self.times:g}x" if self.times else "" if self.limit is None else f"at most {self.limit:g}"
        target += {True: ": met", False: ": MISSED", None: ""}[self.met]
        if self.aim:
            target += f"; aim {self.aim:g}x: {'met' if (self.ratio or 0) >= self.aim else 'not met'}"
        others = (
            f"{number(figure)} {name} ({_times(self._better_than(figure))})"
            for name, figure in self.others.items()
        )
        peer = "" if self.theirs is None else f"{number(self.theirs)} {self.peer}"
        return self.label, self.unit, number(self.ours), peer, _times(self.ratio), target, "; ".join(others)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == 0 else f"{value:.3g}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{1 if ratio >= 2 else 2}f}x"


def align(lines: list[tuple[str, ...]], left: int = 1) -> list[str]:
    """Pad cells into columns: the first *left* of them to the left, the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(line)).rstrip()
        for line in lines
    ]


def tally(rows: list[Row]) -> str:
    verdicts = [row.met for row in rows]
    return f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed."


def text(rows: list[Row]) -> list[str]:
    return [*align([_HEADING, *(row.cells() for row in rows)], left=2), "", tally(rows)]


def markdown(sections: dict[str, list[Row]]) -> list[str]:
    lines = []
    for title, rows in sections.items():
        lines += ("", f"### {title}")
        for grid in dict.fromkeys(row.place[0] for row in rows if row.place):
            lines += _table(_grid(grid, [row for row in rows if row.place and row.place[0] == grid]))
        if single := [row.cells() for row in rows if not row.place]:
            lines += _table([_HEADING, *single])
    return lines


def _grid(title: str, rows: list[Row]) -> list[tuple[str, ...]]:
    """A line for each setting and peer."""
    columns = dict.fromkeys(row.place[2] for row in rows)
    found: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        for peer in sorted(row.peers) or [""]:
            found.setdefault((row.place[1], peer), {})[row.place[2]] = row.cell(peer)
    units = {row.unit for row in rows}
    heading = (f"{title}, {units.pop()}" if len(units) == 1 else title, "Beside", *columns)
    return [heading, *((*line, *(cells.get(one, "") for one in columns)) for line, cells in found.items())]


def _table(lines: list[tuple[str, ...]]) -> list[str]:
    """The first line is the heading. A column with nothing under that is left out."""
    heading, *body = zip(*(column for column in zip(*lines, strict=True) if any(column[1:])), strict=True)
    return ["", *(f"| {' | '.join(line)} |" for line in (heading, ["---"] * len(heading), *body))]
