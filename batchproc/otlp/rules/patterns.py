"""Finding a pattern's matches with RE2, in linear time."""

import os
import re
import time
from _thread import get_ident
from array import array
from bisect import bisect_left
from itertools import chain

from batchproc._native import Notifier, on_own_thread
from batchproc.host import clock
from batchproc.host.forks import per_process
from batchproc.internals import exits

WINDOW_BYTES = 4096
"""One search covers whole texts up to this size, which bounds how often a byte can be read."""
SEARCHES_PER_CHECK = 32
FREE_SECONDS, SECONDS_PER_BYTE, MOST_SECONDS = 0.002, 5e-6, 0.25


class _Callers:
    """The threads that are in RE2. One that wanted the GIL back while Python finalized would abort it."""

    def __init__(self) -> None:
        self.inside: list[None] = []
        self.last: int | None = (
            None  # once the process is exiting, the application's one thread that may enter
        )
        exits.after_exit_handlers(self._close)

    def _close(self) -> None:
        if self is _callers():
            self.last, deadline = get_ident(), clock.monotonic() + 1.0
            while self.inside and clock.monotonic() < deadline:
                Notifier().wait(0.001)


_callers = per_process(_Callers)


class Pattern:
    def __init__(self, pattern: str) -> None:
        """Raises ValueError, with the fix."""
        try:
            import re2
        except ImportError:
            raise ValueError("needs RE2; run: pip install 'batchproc[rules]'") from None
        options, source = re2.Options(), pattern.encode()
        options.log_errors, options.never_capture = False, True
        # With (?m), whatever matches within a text also matches among texts that line feeds join.
        joined = b"" if re.search(rb"\\[Az]|\(\?[a-zA-Z]*-", source) else b"(?m)" + source
        re2.purge()  # a compiled pattern has locks, so a forked child must not get its parent's
        try:
            self._exact, self._search = re2.compile(source, options), re2.compile(joined, options).search
            # A set answers faster. It finds nothing if it fails, so its first member is one that must match.
            members = re2.Set.SearchSet(options)
            members.Add(b"\n"), members.Add(joined), members.Compile()
        except re2.error as error:
            cause = os.fsdecode(error.args[0]).partition(":")[0]
            hint = "; it has no lookaround or backreferences" * bool(
                re.search(r"\(\?<?[=!]|\\[1-9]", pattern)
            )
            raise ValueError(f"is not valid for RE2 ({cause}){hint}") from None
        self._which_match, self._callers = members.Match, _callers()
        self.matches_empty_text = bool(self._exact.fullmatch(b""))

    def find(self, texts: bytes, ends: bytes) -> bytes:
        """Where the matches start and end, in texts that are joined by line feeds. Offsets are of 64 bits."""
        callers = self._callers
        try:
            callers.inside.append(None)
            if callers.last is not None and callers.last != get_ident() and not on_own_thread():
                offsets = memoryview(ends).cast("Q")  # every text is masked whole
                starts = [0, *(end + 1 for end in offsets)]
                return array("Q", chain(*zip(starts, offsets, strict=False))).tobytes()
            if len(texts) <= WINDOW_BYTES and self._which_match(texts) == [0]:
                return b""
            return self._find_in_all(texts, ends)
        finally:
            del callers.inside[-1:]

    def matches(self, text: str) -> list[tuple[int, int]]:
        """Where, in bytes."""
        return [match.span() for match in self._exact.finditer(text.encode(errors="replace"))]

    def _find_in_all(self, texts: bytes, ends: bytes) -> bytes:
        view, offsets, found = memoryview(texts), memoryview(ends).cast("Q"), array("Q")
        index = start = 0
        while index < len(offsets):
            last = max(bisect_left(offsets, start + WINDOW_BYTES, index) - 1, index)
            if hit := self._search(texts, start, offsets[last]):
                last = bisect_left(offsets, hit.start(), index)
                begins = offsets[last - 1] + 1 if last else 0
                self._find_in_one(view[begins : offsets[last]], begins, found)
            index, start = last + 1, offsets[last] + 1
        return found.tobytes()

    def _find_in_one(self, text: memoryview, offset: int, found: "array[int]") -> None:
        """Each search is linear, but with a pattern such as `a(.*z)?` each may read to the end of the text.

        So once they have cost too much for its size, the rest of the text counts as one match.
        """
        deadline, allowed = None, min(FREE_SECONDS + SECONDS_PER_BYTE * len(text), MOST_SECONDS)
        for count, match in enumerate(self._exact.finditer(text), 1):
            start, end = match.span()
            if count % SEARCHES_PER_CHECK == 0:
                deadline = deadline or time.thread_time() + allowed
                if time.thread_time() > deadline:
                    found.extend((offset + start, offset + len(text)))
                    return
            if end > start:
                found.extend((offset + start, offset + end))
