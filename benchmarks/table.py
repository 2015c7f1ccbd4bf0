"""The table of results, for a terminal and as Markdown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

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
    """The target, as the worst that our figure may be."""
    floor: float | None = None
    """A ratio so far under the usual one that noise cannot explain it. Under it, the run fails."""
    others: dict[str, float] = field(default_factory=dict)
    """More peers' figures from the same run."""
    place: Sequence[str] = ()
    """Its grid's title, its line and its column, if it is one of many like it."""

    @property
    def ratio(self) -> float | None:
        return self.better_than(self.theirs)

    def better_than(self, theirs: float | None) -> float | None:
        if theirs is None or min(self.ours, theirs) <= 0:
            return None
        return self.ours / theirs if self.higher_is_better else theirs / self.ours

    @property
    def met(self) -> bool | None:
        if self.times is not None:
            return self.ratio is not None and self.ratio >= self.times
        if self.limit is None:
            return None
        return self.ours >= self.limit if self.higher_is_better else self.ours <= self.limit

    @property
    def regressed(self) -> bool:
        return self.floor is not None and self.ratio is not None and self.ratio < self.floor

    @property
    def peers(self) -> dict[str, float]:
        return {} if self.theirs is None else {self.peer: self.theirs} | self.others

    def cell(self, peer: str) -> str:
        """For a grid: our figure, and how it compares with *peer*'s."""
        shown = number(self.ours) + (f" ({_times(self.better_than(self.peers[peer]))})" if peer else "")
        return f"**{shown} MISSED**" if self.met is False and peer in ("", self.peer) else shown

    def cells(self) -> tuple[str, ...]:
        others = (
            f"{number(figure)} {name} ({_times(self.better_than(figure))})"
            for name, figure in self.others.items()
        )
        peer = "" if self.theirs is None else f"{number(self.theirs)} {self.peer}"
        target = _verdict([self])
        return self.label, self.unit, number(self.ours), peer, _times(self.ratio), target, "; ".join(others)


@dataclass(frozen=True)
class Runs:
    """The same row from several runs."""

    HEADING = ("Unit", "batchproc", "Peer", "Better by", "Target")

    rows: list[Row]

    @property
    def figures(self) -> dict[str, list[float]]:
        """Each run's figure, by contender. Ours is first."""
        peers = {name: [row.peers[name] for row in self.rows] for name in self.rows[0].peers}
        return {"batchproc": [row.ours for row in self.rows]} | peers

    def cells(self) -> tuple[str, ...]:
        """A cell has a line for each peer."""
        (_, ours), *peers = self.figures.items()
        return (
            self.rows[0].unit,
            spread(ours),
            "<br>".join(f"{name}: {spread(theirs)}" for name, theirs in peers),
            "<br>".join(self._ratio(name) for name, _ in peers),
            _verdict(self.rows),
        )

    def _ratio(self, peer: str) -> str:
        """The ratio of the medians, and the range of each run's own ratio."""
        ratios = [row.better_than(row.peers[peer]) for row in self.rows]
        if None in ratios:
            return ""
        middle = replace(self.rows[0], ours=median(self.figures["batchproc"]))
        return _times(middle.better_than(median(self.figures[peer]))) + _range(ratios, _times)


def _verdict(rows: list[Row]) -> str:
    """The target of one row, and whether its runs met it."""

    def outcome(met: list[bool | None], failure: str) -> str:
        return (
            "met" if all(met) else f"{failure} in {met.count(False)} of {len(met)}" if any(met) else failure
        )

    row = rows[0]
    if row.met is None:
        return ""
    bound = "at least" if row.higher_is_better else "at most"
    target = f"{row.times:g}x" if row.times else f"{bound} {row.limit:,g}"
    target += f": {outcome([each.met for each in rows], 'MISSED')}"
    if row.aim:
        target += f"; aim {row.aim:g}x: {outcome([(each.ratio or 0) >= row.aim for each in rows], 'not met')}"
    return target


def spread(figures: list[float]) -> str:
    """The median and the range."""
    return number(median(figures)) + _range(figures, number)


def _range(figures: list[float], show: Callable[[float], str]) -> str:
    return f" ({show(min(figures))} to {show(max(figures))})"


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


def grids(sections: dict[str, list[Row]]) -> list[str]:
    """Every row, as Markdown."""
    lines = []
    for title, rows in sections.items():
        lines += ("", f"## {title}")
        for grid in dict.fromkeys(row.place[0] for row in rows if row.place):
            lines += markdown(_grid(grid, [row for row in rows if row.place and row.place[0] == grid]))
        if single := [row.cells() for row in rows if not row.place]:
            lines += markdown([_HEADING, *single])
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


def markdown(lines: list[tuple[str, ...]]) -> list[str]:
    """The first line is the heading. A column with nothing under that is left out."""
    heading, *body = zip(*(column for column in zip(*lines, strict=True) if any(column[1:])), strict=True)
    return ["", *(f"| {' | '.join(line)} |" for line in (heading, ["---"] * len(heading), *body))]
