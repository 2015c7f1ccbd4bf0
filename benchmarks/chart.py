"""The README's chart. Its colours have contrast on both white and near-black, so it needs no background."""

from html import escape
from statistics import median

from benchmarks.table import Runs, spread

PANELS = {
    "Whole span": "A whole span, from its start to the backend, under install()",
    "Measurement, histogram": "A histogram's measurement, under install()",
    "Replay, http, typical": "A span, from on_end to the backend (HTTP)",
    "Log replay, http, typical": "A log record, from on_emit to the backend (HTTP)",
    "Memory, http, typical, 8 threads, gzip": "A span relayed by the daemon (HTTP, gzip)",
}
"""By the label of a row."""
INK, OURS, THEIRS = "#747c86", "#1f7fe0", "#8f98a3"
WIDTH, NAMES, LONGEST, LINE = 740, 110, 370, 22


def _text(x: float, y: int, words: str, more: str = "", colour: str = INK) -> str:
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}" {more}>{escape(words)}</text>'


def draw(by_label: dict[str, Runs], machine: str) -> str:
    y, bold = LINE, 'font-weight="bold"'
    parts = [
        _text(
            8, y, "CPU per record in µs, as median (range). Shorter is better; each group has its own scale."
        )
    ]
    for label, title in PANELS.items():
        y += LINE + 12
        parts.append(_text(8, y, title, bold))
        figures = by_label[label].figures
        bars = {name: median(runs) for name, runs in figures.items()}
        for name in sorted(bars, key=bars.get):
            y += LINE
            length, words = bars[name] / max(bars.values()) * LONGEST, spread(figures[name])
            style, fill = ("", INK), THEIRS
            if name == "batchproc":
                style, fill = (bold, OURS), OURS
            else:
                words += f", {bars[name] / bars['batchproc']:.1f}x ours"
            parts += [
                _text(8, y, name, *style),
                f'<rect x="{NAMES}" y="{y - 13}" width="{length:.1f}" height="16" rx="2" fill="{fill}"/>',
                _text(NAMES + length + 8, y, words, *style),
            ]
    y += LINE + 10
    parts.append(_text(8, y, machine, 'font-size="12"'))
    size = f'width="{WIDTH}" height="{y + 10}" viewBox="0 0 {WIDTH} {y + 10}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="14"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"])
