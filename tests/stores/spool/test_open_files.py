"""The files of open spans: their format, damage to them, and what turns them into a batch."""

import json
import os
import random
import shutil
import struct
from pathlib import Path

import pytest

from batchproc.host import files
from batchproc.stores.spool import open_files
from tests.stores.spool.test_format import frames_by_the_manual
from tests.support.app import eventually
from tests.support.interrupted import attributes_of, recover
from tests.support.spools import data_files, run, start

pytestmark = pytest.mark.native

DYING = """
spans = [app.tracer.start_span(f"open-{n}", attributes={"pad": "x" * 700 * n}) for n in range(6)]
app.end("ended")
os._exit(0)
"""
OPEN = [f"!open-{n}" for n in range(6)]


@pytest.mark.mapped
def test_the_file_is_as_the_manual_describes(backend, default_spool):
    run(backend, "a = app.tracer.start_span('open'); app.end(); os._exit(0)")
    (path,) = data_files(default_spool, "open")
    data = path.read_bytes()
    at = (16 + struct.unpack_from("<I", data, 4)[0] + 7) // 8 * 8
    ((kind, header),) = frames_by_the_manual(data[:at])
    assert (kind, json.loads(header)["version"]) == (1, 2)
    alive, size, earliest_end = struct.unpack_from("<QQQ", data, at)
    assert (size, earliest_end) == (512, 0) and abs(alive - int(path.name.split("-")[0])) < 60e9
    assert [kind for kind, _ in frames_by_the_manual(data[at + 24 : at + 8 + size])] == [2, 3, 5]
    assert data[at + 8 + size :].count(b"\x05\xd5") == 1  # the span that ended is settled


def test_a_stored_file_of_version_2_is_delivered(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "open-v2", tmp_path / "123-00000000")
    open_files.convert(str(folder))
    (path,) = folder.iterdir()
    (batch,) = open_files.formats.read(open_files.Signal.TRACES, str(path)).batches
    request = open_files.request_type(open_files.Signal.TRACES).FromString(batch.payload.data)
    (span,) = request.resource_spans[0].scope_spans[0].spans
    assert (span.name, attributes_of(span)) == ("open", {"answer": 42, "batchproc.interrupted": True})


@pytest.mark.mapped
def test_a_file_of_a_later_version_is_left_alone(app, backend, default_spool, monkeypatch):
    run(backend, "import batchproc.stores.spool.open_files as later; later.VERSION = 3" + DYING)
    before = data_files(default_spool, "open")
    assert recover(app, backend) == ["ended"] and data_files(default_spool) == before


@pytest.mark.mapped
def test_a_span_that_is_in_a_ring_too_is_sent_only_as_ended(app, backend, default_spool):
    """A process can die between writing the one and settling the other."""
    before_the_end = """
spans = [app.tracer.start_span(f"open-{n}") for n in range(6)]
span = app.tracer.start_span("ended")
print(flush=True), input(), span.end(), os._exit(0)
"""
    with start(backend, before_the_end) as child:
        child.stdout.readline()
        (path,) = data_files(default_spool, "open")
        unsettled = path.read_bytes()
        child.communicate("\n")
    path.write_bytes(unsettled)
    assert recover(app, backend) == [*OPEN, "ended"]


@pytest.mark.mapped
def test_a_conversion_that_is_cut_short_repeats_nothing(app, backend, default_spool, monkeypatch):
    run(backend, DYING)
    first, second = data_files(default_spool, "open")
    kept = second.read_bytes()
    open_files.convert(str(first.parent))
    second.write_bytes(kept)
    assert recover(app, backend) == [*OPEN, "ended"] and data_files(default_spool) == []


@pytest.mark.mapped
def test_a_draft_from_a_killed_conversion_and_an_unreadable_file_cost_nothing(app, backend, default_spool):
    run(backend, DYING)
    folder = data_files(default_spool, "open")[0].parent
    (folder / f"{open_files.preview(str(folder)).name}.tmp").write_bytes(b"half")
    (folder / "1-0-0-0-4096-00000000.open").mkdir()
    assert recover(app, backend) == [*OPEN, "ended"]


@pytest.mark.mapped
def test_a_full_disk_costs_the_open_spans_and_nothing_else(app, backend, monkeypatch, logged):
    def refuse(path, data):
        raise OSError(28, "No space left on device")

    run(backend, DYING)
    monkeypatch.setattr(files, "write_durably", refuse)
    assert recover(app, backend) == ["ended"]
    assert "lost 6 open spans" in logged()


@pytest.mark.mapped
def test_damage_never_raises_or_invents_a_span(backend, default_spool):
    run(backend, DYING)
    path, chance = data_files(default_spool, "open")[0], random.Random(0)
    sound, counts = path.read_bytes(), set()
    for _ in range(300):
        data, at = bytearray(sound), chance.randrange(len(sound) // chance.choice([1, 20]))
        data[at : at + 8] = chance.choice([bytes(8), b"\xff" * 8, chance.randbytes(8)])
        path.write_bytes(data[: chance.choice([len(data), at])])
        counts.add(open_files.preview(str(path.parent)).name.records)
    assert max(counts) == 6 > min(counts)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "truncated"])
@pytest.mark.mapped
def test_a_file_that_is_harmed_while_in_use_is_replaced(app, backend, default_spool, harm):
    program = """
span = app.tracer.start_span("open")
print(flush=True)
while input():
    app.end("ended"), app.flush()
"""
    with start(backend, program) as child:
        child.stdout.readline()
        (path,) = data_files(default_spool, "open")
        harm(path)

        def replaced():
            print("again", file=child.stdin, flush=True)
            return any(
                b"open" in new.read_bytes() for new in data_files(default_spool, "open") if new != path
            )

        eventually(replaced)
        child.kill()
    assert recover(app, backend).count("!open") == 1
