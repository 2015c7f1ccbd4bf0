"""The README's chart. Its colours have contrast on both white and near-black, so it needs no background."""

from html import escape

from benchmarks.table import Row, number

PANELS = {
    "Replay, http, typical": "A span, from on_end to the backend (HTTP)",
    "Replay, grpc, typical": "A span, from on_end to the backend (gRPC)",
    "In-app, http": "Added to a loop that makes spans (HTTP)",
    "Log replay, http, typical": "A log record, from on_emit to the backend (HTTP)",
    "Memory, http, typical, 8 threads, gzip": "A span relayed by the daemon (HTTP, gzip)",
}
"""By the label of a row."""
INK, OURS, THEIRS = "#747c86", "#1f7fe0", "#8f98a3"
WIDTH, NAMES, LONGEST, LINE = 740, 100, 440, 22


def _text(x: float, y: int, words: str, more: str = "", colour: str = INK) -> str:
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}" {more}>{escape(words)}</text>'


def draw(rows: list[Row], machine: str) -> str | None:
    """None if no panel has been measured."""
    by_label = {row.label: row for row in rows if row.label in PANELS and row.ratio}
    if not by_label:
        return None
    y, bold = LINE, 'font-weight="bold"'
    parts = [_text(8, y, "CPU time per record. Shorter is better, and each group has its own scale.")]
    for row in (by_label[label] for label in PANELS if label in by_label):
        y += LINE + 12
        parts.append(_text(8, y, PANELS[row.label], bold))
        bars = {"batchproc": row.ours} | row.peers
        for name, figure in sorted(bars.items(), key=lambda bar: bar[1]):
            y += LINE
            length, words = figure / max(bars.values()) * LONGEST, f"{number(figure)} µs"
            style, fill = ("", INK), THEIRS
            if name == "batchproc":
                style, fill = (bold, OURS), OURS
            else:
                words += f" ({figure / row.ours:.1f}x ours)"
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
