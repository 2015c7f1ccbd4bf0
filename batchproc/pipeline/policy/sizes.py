"""The largest request worth sending, in bytes and in records, learnt from what the backend accepts."""

from batchproc.otlp.payloads import UNLIMITED

# Accepted requests before a limit doubles: one that is in doubt, a new one, and one that keeps being hit.
SOON, RARELY, MOST_RARELY = 2, 32, 1024


class Limit:
    """In one dimension."""

    def __init__(self, ceiling: int) -> None:
        self.value = self._ceiling = ceiling
        self.accepted = 0  # the largest size that the backend has accepted since the limit last fell below it
        self._refused = UNLIMITED
        self._successes = 0
        self._successes_needed = SOON
        self._has_grown = False

    def accept(self, size: int, *, quickly: bool) -> None:
        self.accepted = max(self.accepted, size)
        if size >= self._refused:  # that refusal was not for its size, or the backend's limit has risen
            self._refused, self._successes_needed = UNLIMITED, SOON
        if quickly and self.value // 4 < size and self.value < self._ceiling:
            self._successes += 1
            if self._successes >= self._successes_needed:
                self.value = min(2 * max(self.value, size), self._ceiling)
                self._successes, self._has_grown = 0, True

    def lower(self, size: int, *, sure: bool) -> None:
        """A request of this size failed. *sure* is false if size was only one of the possible causes."""
        if (value := size * 3 // 5 or 1) >= self.value:
            return
        if not sure or size <= self.accepted:
            self._successes_needed = SOON
        elif self._has_grown or self._successes_needed < RARELY:
            self._successes_needed = min(max(2 * self._successes_needed, RARELY), MOST_RARELY)
        self.value, self._refused, self._successes, self._has_grown = value, size, 0, False
        if size <= self.accepted:
            self.accepted = 0


class SizeLimits:
    def __init__(self, most_bytes: int, most_records: int) -> None:
        self.bytes = Limit(most_bytes)
        self.records = Limit(most_records)

    def allow(self, size: int, count: int) -> bool:
        return count == 1 or (size <= self.bytes.value and count <= self.records.value)

    def have_accepted(self, size: int, count: int) -> bool:
        return size <= self.bytes.accepted and count <= self.records.accepted

    def accept(self, size: int, count: int, *, quickly: bool) -> None:
        self.bytes.accept(size, quickly=quickly)
        self.records.accept(count, quickly=quickly)

    def lower(self, size: int, count: int) -> None:
        """The backend would not take this request whole, and took all of it in parts."""
        sizes = ((self.bytes, size), (self.records, count))
        unproven = [(limit, one) for limit, one in sizes if one > limit.accepted]
        for limit, one in unproven or sizes:
            limit.lower(one, sure=True)
