"""The count of bytes in use, and what is cleared away to keep it under the limit."""

import os
import struct
from unittest.mock import Mock, patch

import pytest

from batchproc.host import clock
from batchproc.otlp.signals import Signal
from batchproc.stores.files import BLOCK_BYTES, Name
from batchproc.stores.spool import DEAD, Spool

pytestmark = pytest.mark.native

BLOCKS = 512


def add_file(folder):
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, str(Name.new("batch", BLOCK_BYTES, clock.time_ns(), records=1))), "wb"):
        pass


@pytest.mark.parametrize("owner", [DEAD, "0-00000000"])
def test_a_full_spool_is_not_surveyed_for_every_write(tmp_path, owner):
    spool = Spool(str(tmp_path), BLOCKS * BLOCK_BYTES, 3600)
    home = spool.move_in(Signal.TRACES, b"ours")
    for _ in range(spool.max_batch_bytes // BLOCK_BYTES):
        add_file(os.path.join(spool.shelf(Signal.TRACES, b"theirs"), owner))
    with patch.object(spool, "sweep", wraps=spool.sweep) as sweep:
        for _ in range(BLOCKS // 8):
            assert spool.make_room(BLOCK_BYTES, home.shelf, Mock())
            add_file(home.path)
    assert sweep.call_count <= 8
    assert spool.used >= spool.max_batch_bytes - spool.max_bytes // 16


def test_a_survey_corrects_an_overwritten_count(tmp_path):
    spool = Spool(str(tmp_path), BLOCKS * BLOCK_BYTES, 3600)
    home = spool.move_in(Signal.TRACES, b"ours")
    add_file(home.path)
    with open(os.path.join(spool.root, "usage"), "r+b") as file:
        file.write(struct.pack("qq", 0x70 << 56, -0x70 << 56))
    spool.sweep(home.shelf, Mock())
    assert spool.used == BLOCK_BYTES
