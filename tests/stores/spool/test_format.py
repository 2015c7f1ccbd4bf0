"""The stored format: it is what the manual says, it stays readable, and damage stays small."""

import json
import os
import random
import shutil
import struct
from pathlib import Path

import pytest

from batchproc import Destination, _native
from batchproc.signals import Signal
from batchproc.stores.spool import formats
from tests.support.app import eventually, flush_with_recovered
from tests.support.spools import data_files, leave_backlog, run
from tests.support.store_contract import names_in

pytestmark = pytest.mark.native

FIXTURES = Path(__file__).parent / "v1"
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def frames_by_the_manual(data):
    offset, checksums = 0, {0: 0}
    while data[offset : offset + 8].strip(b"\0"):
        kind, _, check, length, checksum, link = struct.unpack_from("<BBHIII", data, offset)
        body = data[offset + 16 : offset + 16 + length]
        assert check == (offset + length + 1) * 0x9E3779B1 % 2**32 >> 16
        assert checksum == crc32c(body + struct.pack("<IIII", kind, link, offset, checksums[link & ~7]))
        if offset:
            checksums[offset] = checksum
        yield kind, body
        offset += (16 + length + 7) // 8 * 8


@pytest.mark.mapped
def test_files_are_as_the_manual_describes(app, backend, tmp_path):
    leave_backlog(app, backend, 3, spool=tmp_path)
    run(backend, "app.burst(2); os._exit(0)", spool=str(tmp_path), service="other")
    for suffix, kinds in (("batch", [1, 6]), ("ring", [1, 7, 2, 3, 5, 5])):
        (path,) = data_files(tmp_path, suffix)
        frames = list(frames_by_the_manual(path.read_bytes()))
        assert [kind for kind, _ in frames] == kinds
        assert (
            json.loads(frames[0][1]).items()
            >= {"format": "batchproc", "version": 1, "signal": "traces"}.items()
        )


def test_version_one_is_still_read(app, backend, tmp_path):
    leave_backlog(app, backend, 1, spool=tmp_path)
    (placeholder,) = data_files(tmp_path)
    placeholder.unlink()
    for fixture in FIXTURES.iterdir():
        shutil.copy(fixture, placeholder.parent)
    successor = app(backend.destination(), spool=tmp_path, max_age_millis=float("inf"))
    successor.end("successor")
    flush_with_recovered(successor.flush)
    assert sorted(backend.names) == [
        "batch-0",
        "batch-1",
        "batch-2",
        "ring-0",
        "ring-1",
        "ring-error",
        "successor",
    ]


@pytest.mark.parametrize(
    ("protocol", "key"),
    [("grpc", "5bdc245b911414c2610fdf4dbbc9de83"), ("http/protobuf", "549a206ee46a70a15e74d79704a2760b")],
)
def test_version_one_queue_directories_are_still_found(app, tmp_path, protocol, key):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1" / "salt").write_bytes(b"0123456789abcdef")
    one = app(
        Destination("unix:/nonexistent/otlp", protocol=protocol, headers={"x-key": "secret"}), spool=tmp_path
    )
    one.end()
    assert [path.name for path in tmp_path.glob("v1/traces-*")] == [f"traces-{key}"]


def test_a_newer_version_is_left_alone(app, backend, tmp_path):
    leave_backlog(app, backend, 3, spool=tmp_path)
    shutil.move(tmp_path / "v1", tmp_path / "v2")
    before = {path: path.read_bytes() for path in data_files(tmp_path)}
    one = app(backend.destination(), spool=tmp_path, max_spool_bytes=1)
    one.end("new")
    one.shutdown()
    assert backend.names == ["new"]
    assert {path: path.read_bytes() for path in data_files(tmp_path)} == before


def flip(path, marker):
    data = bytearray(path.read_bytes())
    data[data.index(marker) + 1] ^= 0x10
    path.write_bytes(data)


def test_damage_to_a_batch_costs_one_frame_and_is_set_aside_and_reported(app, backend, tmp_path, caplog):
    names = leave_backlog(app, backend, 300, size=1000, spool=tmp_path)
    (path,) = data_files(tmp_path)
    flip(path, b"\x08span-150")
    successor = app(backend.destination(), spool=tmp_path)
    successor.end("successor")
    flush_with_recovered(successor.flush)
    lost = set(names) - set(backend.names)
    assert "span-150" in lost and len(lost) <= 64
    assert set(backend.names) - set(names) == {"successor"}
    assert successor.stats().dropped == {"damaged": len(lost)}
    assert [file.name for file in tmp_path.glob("v1/*/damaged/*")] == [path.name]
    eventually(lambda: f"dropped {len(lost)} spans" in caplog.text and "set aside" in caplog.text)


@pytest.mark.parametrize(
    ("marker", "most_lost"), [(b"\x08span-150", 1), (b"service.name", 64), (b"batchproc", 0)]
)
@pytest.mark.mapped
def test_damage_to_a_ring_costs_only_what_depends_on_it(app, backend, tmp_path, caplog, marker, most_lost):
    run(backend, "app.burst(200, size=1000); os._exit(0)", spool=str(tmp_path))
    flip(data_files(tmp_path)[-1], marker)
    successor = app(backend.destination(), spool=tmp_path)
    successor.end("successor")
    successor.flush()
    backend.wait_for(201 - most_lost)  # a flush waits only briefly for what was recovered
    eventually(lambda: not successor.stats().pending)
    assert set(backend.names) <= {"successor", *(f"span-{n}" for n in range(200))}
    assert min(most_lost, 1) <= 201 - len(backend.names) <= most_lost
    assert list(tmp_path.glob("v1/*/damaged/*"))
    eventually(lambda: "damaged" in caplog.text)


@pytest.mark.parametrize("content", [b"", b"junk" * 1000, bytes(4096)], ids=["empty", "junk", "zeros"])
def test_a_ruined_file_or_a_stray_one_never_stops_a_start(app, backend, tmp_path, content):
    leave_backlog(app, backend, 3, spool=tmp_path)
    (path,) = data_files(tmp_path)
    path.write_bytes(content)
    (path.parent / "1-0-0-0-4096-00000000.ring").write_bytes(content)
    for folder in (path.parent, path.parent.parent, tmp_path / "v1"):
        (folder / "notes.txt").write_bytes(content)
    successor = app(backend.destination(), spool=tmp_path)
    successor.end("successor")
    flush_with_recovered(successor.flush)
    assert (backend.names, successor.stats().dropped) == (["successor"], {"damaged": 3})


def mutate(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at, length = chance.randrange(len(data) + 1), chance.choice([1, 4, 8, 64, 512])
        source = chance.randrange(len(data) + 1)
        match chance.randrange(5):
            case 0:
                data[at : at + length] = chance.randbytes(length)
            case 1:
                data[at : at + length] = chance.choice([b"\0", b"\xff"]) * length
            case 2:
                data[at : at + length] = data[source : source + length]
            case 3:
                del data[at : at + length]
            case 4:
                del data[at:]
    return bytes(data)


@pytest.mark.parametrize("fixture", sorted(FIXTURES.iterdir()), ids=lambda path: path.suffix)
def test_the_reader_never_invents_a_span_from_a_mangled_file(tmp_path, fixture):
    def names(path):
        return [name for batch in formats.read(Signal.TRACES, str(path)).batches for name in names_in(batch)]

    chance, original = random.Random(1), fixture.read_bytes().rstrip(b"\0") + bytes(32)
    known, mangled = {*names(fixture), "ring-delivered"}, tmp_path / "mangled"
    for _ in range(ROUNDS):
        mangled.write_bytes(mutate(chance, original))
        found = names(mangled)
        assert set(found) <= known and len(found) == len(set(found))


def test_the_reader_survives_sound_frames_with_nonsense_in_them(tmp_path):
    chance = random.Random(2)
    for _ in range(ROUNDS):
        bodies = [b"", b"7", b"[1]", chance.randbytes(20), b"\n\4\x12\2\x12\0"]
        frames = tuple(
            (chance.randrange(9), chance.randrange(4), chance.choice(bodies))
            for _ in range(chance.randrange(6))
        )
        (tmp_path / "file").write_bytes(_native.write_frames(frames))
        contents = formats.read(Signal.TRACES, str(tmp_path / "file"))
        assert isinstance(contents.about, dict)
        assert sum(batch.count for batch in contents.batches) <= len(frames)
