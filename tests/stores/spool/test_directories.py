"""Telling whether a queue directory has a living owner."""

import contextlib
import os

from batchproc.stores.spool.directories import LOCK, ProcessDirectory, has_live_owner


def test_asking_leaves_a_dead_process_s_lock_free_for_its_successor(tmp_path):
    """A probe removes an empty directory that it has locked, which shows where it has been."""
    before, living, after = (tmp_path / name for name in ("0-a", "0-b", "0-c"))
    for dead in (before, after):
        dead.mkdir()
        (dead / LOCK).touch()
        os.utime(dead / LOCK, (1, 1))
    living.mkdir()
    with contextlib.closing(ProcessDirectory(str(living), new=True)):
        assert has_live_owner(str(tmp_path))
        assert before.exists() and after.exists()
    assert not has_live_owner(str(tmp_path))
    assert not (before.exists() or after.exists())
