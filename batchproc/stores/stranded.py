"""Backlogs that no running process will send."""

import os
import shlex
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from batchproc.stores import files
from batchproc.stores.spool import Entry, Spool, has_heir, is_home


class Stranded(NamedTuple):
    records: int
    noun: str
    endpoint: str
    replay: str
    """The command that sends it."""


def find_stranded(
    spool: Spool, wanted: Callable[[str, dict[str, str]], bool] = lambda shelf, about: True
) -> Iterator[Stranded]:
    """*wanted* chooses among them by shelf and by their files' header."""
    waiting = (entry for entry in spool.entries() if is_home(entry.folder))
    for shelf, group in groupby(waiting, lambda entry: os.path.dirname(entry.folder)):
        entries = list(group)
        about = next(filter(None, (files.header(entry.path) for entry in entries)), {})
        if wanted(shelf, about) and not has_heir(shelf) and (records := sum(map(Entry.records, entries))):
            replay = ["batchproc", "spool", "replay", spool.folder, "--queue", os.path.basename(shelf)]
            endpoint = about.get("endpoint", "an unknown destination")
            yield Stranded(
                records, entries[0].signal.noun, endpoint, f"{shlex.join(replay)} --redirect --to URL"
            )
