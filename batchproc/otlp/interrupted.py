"""What a span looks like if it was still open when its process died."""

from collections.abc import Mapping
from typing import NamedTuple

ATTRIBUTE = "batchproc.interrupted"
ANONYMOUS_NAME = "interrupted span"  # for one whose text was kept off the disk

Ids = tuple[object, object]  # of a trace and a span


class Started(NamedTuple):
    parent: Ids
    earliest_end: int  # at least its start


def end_times(spans: Mapping[Ids, Started], alive: int) -> dict[Ids, int]:
    """Each ends when its process was last *alive*, but not before its own start or a descendant's end."""
    ends: dict[Ids, int] = {}
    for key in sorted(spans, key=lambda key: -spans[key].earliest_end):
        end = max(alive, spans[key].earliest_end)
        while key in spans and key not in ends:
            ends[key], key = end, spans[key].parent
    return ends
