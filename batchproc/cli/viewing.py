"""Feeds files, pipes and stores to a `Viewer`, for `batchproc view`."""

import contextlib
import io
import math
import os
import sqlite3
import stat
import sys

from batchproc.cli import inputs, output
from batchproc.cli.output import Exit, fail
from batchproc.cli.selection import Filter, selected
from batchproc.settings.daemon import Settings
from batchproc.settings.values import is_url
from batchproc.signals import Signal
from batchproc.stores.backlog import ItemState
from batchproc.view.choice import AmbiguousId, Choice
from batchproc.view.pipe import Pipe
from batchproc.view.screen import Screen
from batchproc.view.viewer import Viewer

MAX_PIPED_BYTES = 512 << 20
"""The most to keep from a pipe, which may never end. That is a few million spans."""


class _Viewing:
    """Its clock runs only while a pipe's writer pauses. So `cat` gives whole traces, as a file does."""

    def __init__(self, viewer: Viewer, signal: Signal | None) -> None:
        self._viewer, self._signal = viewer, signal
        self._now = 0.0
        self.code = Exit.OK
        self.has_read = False

    def read_stores(self, settings: Settings, locations: list[str] | None) -> None:
        with selected(settings, Filter(locations)) as selection:
            items = [(group, item) for group in selection.groups for item in group.items]
            with output.progress("Reading", len(items)) as advance:
                for group, item in items:
                    if item.state is ItemState.DAMAGED:
                        self._fault(item.reason)
                    for batch in group.backlog.read(item) or ():
                        self._add(group.queue.signal, batch.request.data, f"batch {item.id}")
                    advance(1)

    def read_files(self, sizes: dict[str, int]) -> None:
        with output.progress("Reading", sum(sizes.values())) as advance:
            for path in sizes:
                self._read(path, inputs.read_file(path, self._signal, advance))

    def read_pipe(self, path: str) -> None:
        try:
            fd = sys.stdin.fileno() if path == inputs.STDIN else os.open(path, os.O_RDONLY)
        except OSError as error:
            fail(f"cannot read {path}: {error.strerror}", Exit.USAGE)
        pipe = Pipe(fd, self._paused)
        with pipe.ending_on_signal():
            self._read(path, inputs.read(io.BufferedReader(pipe), self._signal, lambda _: None), live=True)
        if pipe.signalled_at is not None:
            self.code = Exit.INTERRUPTED

    def _paused(self, seconds: float) -> None:
        self._now += seconds
        self._viewer.tick(self._now)

    def _read(self, path: str, entries: inputs.Entries, *, live: bool = False) -> None:
        for found in entries:
            if isinstance(found, inputs.Fault):
                self._fault(found.in_file(path))
                continue
            self._add(found.valid.signal, found.valid.payload, f"{inputs.name_of(path)}, {found.place}")
            if found.valid.rejection:
                self._fault(inputs.Fault(found.place, found.valid.rejection.message).in_file(path))
            if live:
                self._viewer.make_room(self._now)

    def _add(self, signal: Signal, payload: bytes, place: str) -> None:
        self.has_read |= bool(payload)
        try:
            self._viewer.add(signal, payload, self._now)
        except ValueError as error:
            self._fault(f"{place}: {error}")

    def _fault(self, line: str) -> None:
        output.note(line)
        self.code = Exit.FAILED


def draw(
    settings: Settings, sources: list[str], signal: Signal | None, choice: Choice, *, spool: bool
) -> Exit:
    stores, files, pipes = _by_kind(sources)
    viewer = Viewer(Screen(), _write, choice, MAX_PIPED_BYTES if pipes else math.inf, spills=True)
    viewing = _Viewing(viewer, signal)
    try:
        with contextlib.closing(viewer):
            if spool:
                viewing.read_stores(settings, None)
            if stores:
                viewing.read_stores(settings, stores)
            if files:
                viewing.read_files(files)
            for path in pipes:
                viewing.read_pipe(path)
            viewer.finish()
    except AmbiguousId as error:
        fail(error, Exit.USAGE)
    except sqlite3.Error as error:
        fail(f"cannot keep the records in a temporary file ({error}); set TMPDIR to a folder with room")
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    if choice.trace and not choice.found:
        fail(f"no trace id starts with {choice.trace}")
    if not viewer.has_drawn and viewing.code is Exit.OK:
        output.note(
            "nothing matches" if viewing.has_read and choice != Choice() else "there are no records to draw"
        )
    return viewing.code


def _by_kind(sources: list[str]) -> tuple[list[str], dict[str, int], list[str]]:
    """The stores, the files with their sizes, and the pipes. A mistaken name ends the command."""
    stores, files, pipes = [], {}, []
    for source in sources:
        if is_url(source) or stat.S_ISDIR((status := inputs.status_of(source)).st_mode):
            stores.append(source)
        elif stat.S_ISREG(status.st_mode):
            files[source] = status.st_size
        else:
            pipes.append(source)
    return stores, files, pipes


def _write(text: str) -> None:
    """A failure ends the command, quietly if the reader has had enough, as `head` does."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        if isinstance(error, BrokenPipeError):
            raise SystemExit(Exit.OK) from None
        fail(f"cannot write: {error.strerror}")
