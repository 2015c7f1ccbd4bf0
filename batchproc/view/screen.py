"""What standard output can show, and how text is made safe for it and fitted to it.

Rich detects the terminal and measures text. The lines are plain strings, since rich's layout is far slower.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from batchproc.host.diagnostics import printable

NARROWEST = 20
WIDEST = 200

# Parameters of the escape sequence that sets a style
PLAIN, BOLD, DIM, RED, YELLOW = "", "1", "2", "31", "33"
SERVICE_COLORS = ("36", "35", "32", "34", "96", "95", "92", "94")

# Emoji sequences and some scripts need the two zero-width joiners. Beside ASCII they could only hide.
_JOINER = r"(?<=[^\x00-\x7f\u200c\u200d])[\u200c\u200d](?=[^\x00-\x7f\u200c\u200d])"
_SPACE = r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]"  # Unicode's category Zs
_HARMLESS = re.compile(f"({_JOINER}|{_SPACE})")  # though `str.isprintable` rejects them


class Glyphs(NamedTuple):
    branch: str
    last_branch: str
    trunk: str
    bar: str
    open_bar: str  # for an interrupted span
    left_half: str
    right_half: str
    error: str
    ellipsis: str


_UNICODE = Glyphs("├─ ", "└─ ", "│  ", "━", "╍", "╸", "╺", "✗", "…")
_ASCII = Glyphs("|- ", "`- ", "|  ", "=", "-", "=", "=", "x", "~")


def width_of(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


class Screen:
    def __init__(self) -> None:
        self._console = console = Console()
        self._colors = bool(console.color_system and not console.no_color and not console.legacy_windows)
        self.encoding = console.encoding
        self._unicode = self.encoding.startswith("utf")
        self.glyphs = _UNICODE if self._unicode and os.environ.get("TERM") != "dumb" else _ASCII
        self.measure()

    def measure(self) -> None:
        """Follow a change in the terminal's size."""
        self.width = min(max(self._console.width, NARROWEST), WIDEST)

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._colors and style and text else text

    def safe(self, text: str) -> str:
        """With an escape for each control, bidirectional mark and character that cannot be encoded."""
        if not text.isprintable():
            pieces = enumerate(_HARMLESS.split(text))
            text = "".join(piece if n % 2 else printable(piece, len(piece)) for n, piece in pieces)
        if self._unicode or text.isascii():
            return text
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)

    def own(self, text: str) -> str:
        """Our own words, in which only the unit of microseconds is not ASCII."""
        return text if self.glyphs is _UNICODE else text.replace("µ", "u")

    def fit(self, text: str, width: int) -> str:
        """Safe *text*, padded or cut to exactly that many cells."""
        if (spare := width - width_of(text)) >= 0:
            return text + " " * spare
        return set_cell_size(text, width - 1) + self.glyphs.ellipsis

    def wrap(self, text: str, width: int, most: int) -> list[str]:
        """Any *text* as safe lines, broken at spaces where possible. Those after the *most* are cut."""
        if text.isascii() and text.isprintable() and len(text) <= width:
            return [text]
        lines: list[str] = []
        for line in text.replace("\r\n", "\n").split("\n"):
            line = self.safe(line.expandtabs(4))
            while width_of(line) > width and len(lines) <= most:
                head = set_cell_size(line, width).rstrip(" ") or line[0]
                if line[len(head) : len(head) + 1] != " " and (space := head.rfind(" ")) > len(head) // 2:
                    head = head[:space]
                lines.append(head)
                line = line[len(head) :].lstrip(" ")
            lines.append(line)
            if len(lines) > most:
                last = self.fit(lines[most - 1], width - 1).rstrip(f" {self.glyphs.ellipsis}")
                return [*lines[: most - 1], last + self.glyphs.ellipsis]
        return lines

    def flow(self, phrases: Iterable[tuple[str, str]]) -> Iterator[str]:
        """Lines of phrases, each a text and its style. A phrase is broken only if no line could hold it."""
        listed = list(phrases)
        plain = "  ".join([phrase for phrase, _ in listed])
        if self.safe(plain) == plain and width_of(plain) <= self.width:
            yield "  ".join([self.paint(*phrase) for phrase in listed]) if self._colors else plain
            return
        line, used = "", 0
        for phrase, style in listed:
            for text in self.wrap(phrase, self.width, 5):
                width = width_of(text)
                if used and used + 2 + width > self.width:
                    yield line
                    line, used = "", 0
                gap = "  " if used else ""
                line, used = line + gap + self.paint(text, style), used + len(gap) + width
        yield line
