"""The count of bytes in use, and what is cleared away to keep it under the limit."""

import os
import struct
from unittest.mock import Mock, patch

import pytest

from batchproc.host import clock
from batchproc.signals import Signal
from batchproc.stores.spool.directories import DEAD
from batchproc.stores.spool.formats import BLOCK_BYTES, Name
from batchproc.stores.spool.quota import Quota

pytestmark = pytest.mark.native

BLOCKS = 512


def add_file(folder):
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, str(Name.new("batch", BLOCK_BYTES, clock.time_ns(), records=1))), "wb"):
        pass


@pytest.mark.parametrize("owner", [DEAD, "0-00000000"])
def test_a_full_spool_is_not_surveyed_for_every_write(tmp_path, owner):
    spool = Quota(str(tmp_path), BLOCKS * BLOCK_BYTES, 3600)
    process_dir = spool.folder.new_process_dir(Signal.TRACES, b"ours")
    spool.usage.attach()
    for _ in range(spool.max_batch_bytes // BLOCK_BYTES):
        add_file(os.path.join(spool.folder.queue_dir(Signal.TRACES, b"theirs"), owner))
    with patch.object(spool, "sweep", wraps=spool.sweep) as sweep:
        for _ in range(BLOCKS // 8):
            assert spool.make_room(BLOCK_BYTES, process_dir.queue_dir, Mock(), dead=False, promised=False)
            add_file(process_dir.path)
    assert sweep.call_count <= 8
    assert spool.used >= spool.max_batch_bytes - spool.max_bytes // 16


def test_a_survey_corrects_an_overwritten_count(tmp_path):
    spool = Quota(str(tmp_path), BLOCKS * BLOCK_BYTES, 3600)
    process_dir = spool.folder.new_process_dir(Signal.TRACES, b"ours")
    spool.usage.attach()
    add_file(process_dir.path)
    with open(os.path.join(spool.folder.root, "usage"), "r+b") as file:
        file.write(struct.pack("qq", 0x70 << 56, -0x70 << 56))
    spool.sweep(process_dir.queue_dir, Mock())
    assert spool.used == BLOCK_BYTES
