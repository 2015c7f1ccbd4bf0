"""Finding a pattern's matches with RE2, in linear time."""

import os
import re
import time
from array import array
from bisect import bisect_left

WINDOW_BYTES = 4096
"""One search covers whole texts up to this size, which bounds how often a byte can be read."""
SEARCHES_PER_CHECK = 32
FREE_SECONDS, SECONDS_PER_BYTE = 0.002, 5e-6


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
            raise ValueError(
                f"is not valid for RE2, which has no lookaround or backreferences: {cause}"
            ) from None
        self._which_match = members.Match
        self.matches_empty_text = bool(self._exact.fullmatch(b""))

    def find(self, texts: bytes, ends: bytes) -> bytes:
        """Where the matches start and end, in texts that are joined by line feeds. Offsets are of 64 bits."""
        if len(texts) <= WINDOW_BYTES and self._which_match(texts) == [0]:
            return b""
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
        deadline = None
        for count, match in enumerate(self._exact.finditer(text), 1):
            start, end = match.span()
            if count % SEARCHES_PER_CHECK == 0:
                deadline = deadline or time.thread_time() + FREE_SECONDS + SECONDS_PER_BYTE * len(text)
                if time.thread_time() > deadline:
                    found.extend((offset + start, offset + len(text)))
                    return
            if end > start:
                found.extend((offset + start, offset + end))
