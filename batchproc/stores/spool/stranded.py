"""Backlogs that no running process will send."""

import os
import sys
from collections.abc import Callable, Container, Iterator
from itertools import groupby
from typing import NamedTuple

from batchproc.host.diagnostics import counted
from batchproc.stores.spool import formats
from batchproc.stores.spool.directories import Entry, has_live_owner, is_process_dir
from batchproc.stores.spool.folder import SpoolFolder
from batchproc.stores.spool.workspace import Workspace

if sys.platform == "win32":
    from subprocess import list2cmdline as _join
else:
    from shlex import join as _join


class Stranded(NamedTuple):
    records: int
    noun: str
    endpoint: str
    replay: str  # the command that sends it


def find_stranded(
    spool: SpoolFolder, wanted: Callable[[str, dict[str, str]], bool] = lambda queue_dir, about: True
) -> Iterator[Stranded]:
    """*wanted* chooses among them by queue directory and by their files' header."""
    waiting = (entry for entry in spool.entries() if is_process_dir(entry.folder))
    for queue_dir, group in groupby(waiting, lambda entry: os.path.dirname(entry.folder)):
        entries = list(group)
        about = next(filter(None, (formats.header(entry.path) for entry in entries)), {})
        stranded = wanted(queue_dir, about) and not has_live_owner(queue_dir)
        if stranded and (records := sum(map(Entry.records, entries))):
            replay = ["batchproc", "spool", "replay", spool.path, "--queue", os.path.basename(queue_dir)]
            endpoint = about.get("endpoint", "an unknown destination")
            command = f"{_join(replay)} --redirect --to URL"
            yield Stranded(records, entries[0].signal.noun, endpoint, command)


def warn_of_other_keys(workspace: Workspace, own_queue_dirs: Container[str]) -> None:
    """Warn of a backlog for an application's service and URL that was stored under another key."""

    def differs_only_in_key(queue_dir: str, about: dict[str, str]) -> bool:
        same = all(about.get(name) == workspace.about.get(name) for name in ("signal", "endpoint", "service"))
        return same and queue_dir not in own_queue_dirs

    for backlog in find_stranded(workspace.folder, differs_only_in_key):
        workspace.warn_once(
            backlog.replay,
            f"{counted(backlog.records, backlog.noun)} in the spool for {backlog.endpoint} "
            "will not be sent by this process, whose headers, client certificate or protocol differ. "
            f"If a key has changed, send them before they expire: add your headers to `{backlog.replay}`",
        )
