"""Processes read each other's files without a lock. Windows refuses that unless each of them allows it."""

import os

from batchproc.host import files
from tests.support.app import flush_with_recovered
from tests.support.spools import data_files, leave_backlog


def test_a_backlog_that_someone_is_reading_is_recovered_and_not_left_to_be_sent_again(app, backend, tmp_path):
    names = leave_backlog(app, backend, 3, spool=tmp_path)
    (path,) = data_files(tmp_path, "batch")
    with files.opened(str(path)):
        successor = app(backend.destination(), spool=tmp_path)
        successor.end("successor")
        flush_with_recovered(successor.flush)
        successor.shutdown()
    assert (sorted(backend.names), data_files(tmp_path)) == ([*names, "successor"], [])


def test_a_durable_write_replaces_a_file(tmp_path):
    path = str(tmp_path / "file")
    files.write_durably(path, b"old")
    files.write_durably(path, b"new\n\r\n\x1a.")
    assert (files.read(path), os.listdir(tmp_path)) == (b"new\n\r\n\x1a.", ["file"])


def test_writers_that_append_keep_each_other_s_bytes(tmp_path):
    path, flags = str(tmp_path / "file"), os.O_WRONLY | os.O_CREAT | os.O_APPEND
    with files.opened(path, flags) as first, files.opened(path, flags) as second:
        os.write(first, b"first ")
        os.write(second, b"second")
    assert files.read(path) == b"first second"
