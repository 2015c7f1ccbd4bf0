"""The spool folder: privacy, identity and limits."""

import os
import shutil
import signal
import stat
import subprocess

import pytest

from tests.support.app import Recorder, eventually, flush_with_recovered
from tests.support.backend import Backend, Reply, refusing
from tests.support.platforms import WINDOWS
from tests.support.spools import data_files, leave_backlog, run, size_of, start

pytestmark = pytest.mark.native

as_root = pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="needs root")


@pytest.mark.mapped
def test_the_default_folder_is_private_and_holds_no_secret(app, backend, default_spool):
    umask = os.umask(0)
    try:
        destination = backend.destination(headers={"authorization": "Bearer hunter2"})
        leave_backlog(app, backend, 3, destination=destination)
        backend.reply = lambda request: Reply.unauthorized("Bearer hunter2 is not valid")
        one = app(destination, max_attempts=1)
        one.end()
        assert not one.flush()
        eventually(lambda: one.stats().pending == 0)
    finally:
        os.umask(umask)
    assert data_files(default_spool, "ring") and data_files(default_spool, "batch")
    for path in [default_spool, *default_spool.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert "hunter2" not in str(path) and (path.is_dir() or b"hunter2" not in path.read_bytes())


def test_nothing_touches_the_disk_before_the_first_span_or_after_a_clean_exit(backend, default_spool):
    run(backend, "")
    assert not default_spool.exists()
    run(backend, "app.burst(2000, size=1000); app.shutdown()")
    assert len(backend.spans) == 2000
    assert {path.name for path in default_spool.rglob("*")} == {"v1", "salt", "usage"}


@pytest.mark.parametrize("word", ["off", "OFF", " Off\r\n", "false", "0"])
def test_the_spool_can_be_turned_off(app, backend, isolated, monkeypatch, tmp_path, word):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHPROC_SPOOL", word)
    one = app(backend.destination())
    one.end()
    assert (one.stats().spool, os.listdir(isolated), os.listdir(tmp_path)) == (None, [], [])


def test_another_exporter_has_no_spool(app, tmp_path):
    app(Recorder(), spool=tmp_path).end()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("difference", ["none", "header", "service", "endpoint"])
def test_only_the_same_tenant_recovers_a_backlog(app, backend, difference):
    leave_backlog(app, backend, 3, destination=backend.destination(headers={"x-key": "one"}))
    with Backend() as elsewhere:
        server = elsewhere if difference == "endpoint" else backend
        headers = {"X-Key": "two" if difference == "header" else "one"}
        successor = app(
            server.destination(headers=headers), service="other" if difference == "service" else "test"
        )
        successor.end()
        flush_with_recovered(successor.flush)
        assert len(server.spans) == (4 if difference == "none" else 1)


def test_a_header_function_spools_only_into_a_named_folder(app, backend, default_spool, tmp_path):
    destination = backend.destination(headers=lambda: {"x-key": "fresh"})
    leave_backlog(app, backend, 3, destination=destination)
    assert not default_spool.exists()
    leave_backlog(app, backend, 3, destination=destination, spool=tmp_path)
    app(destination, spool=tmp_path).end()
    assert backend.wait_for(3)


@pytest.mark.mapped
def test_with_no_usable_folder_it_carries_on_warns_once_and_recovers(app, backend, tmp_path, caplog):
    (tmp_path / "in-the-way").touch()
    one = app(backend.destination(), spool=tmp_path / "in-the-way" / "spool")
    for _ in range(3):
        one.burst(10)
        assert one.flush()
    assert one.stats().spool is None
    (tmp_path / "in-the-way").unlink()
    eventually(lambda: (one.end(), one.flush(), data_files(tmp_path, "ring"))[2])
    assert caplog.text.count("cannot use the spool") == 1


@as_root
@pytest.mark.parametrize("trap", ["folder", "version", "link"])
def test_a_folder_that_is_not_ours_is_not_used(app, backend, tmp_path, caplog, trap):
    spool, theirs = tmp_path / "spool", tmp_path / "theirs"
    spool.mkdir(), theirs.mkdir()
    (spool / "v1").symlink_to(theirs) if trap == "link" else (spool / "v1").mkdir()
    os.chown({"folder": spool, "version": spool / "v1", "link": theirs}[trap], 12345, 12345)
    one = app(backend.destination(), spool=spool)
    one.end()
    assert one.flush()
    assert os.listdir(spool / "v1") == []
    eventually(lambda: "another user" in caplog.text)


def test_the_size_limit_sheds_old_ordinary_spans_and_counts_them(app, backend, tmp_path):
    backend.stop()
    one = app(backend.destination(), spool=tmp_path, max_spool_bytes=2 << 20)
    one.end("first")
    one.flush(0)
    eventually(lambda: one.stats().retried)
    for number in range(1000):
        one.end(str(number), size=10_000, error=number % 100 == 0)
    one.shutdown()
    stats = one.stats()
    assert 1 << 20 < size_of(tmp_path) <= 2 << 20
    assert stats.dropped == {"spool_full": 1001 - stats.handed_over}
    backend.start()
    app(backend.destination(), spool=tmp_path, schedule_delay_millis=3_600_000).end()
    backend.wait_for(stats.handed_over)
    assert {*map(str, range(0, 1000, 100)), "999"} <= set(backend.names)


def test_a_span_larger_than_the_spool_costs_no_other(app, backend, tmp_path):
    backend.stop()
    one = app(backend.destination(), spool=tmp_path, max_spool_bytes=4 << 20, schedule_delay_millis=0)
    one.burst(100)
    eventually(lambda: data_files(tmp_path, "batch"))
    one.end("giant", size=5 << 20)
    one.burst(100)
    one.shutdown()
    assert (one.stats().handed_over, one.stats().dropped) == (200, {"abandoned": 1})


def test_live_data_displaces_dead_letters_and_then_abandoned_destinations(app, backend, tmp_path):
    options = {"spool": tmp_path, "max_spool_bytes": 4 << 20}
    leave_backlog(app, backend, 200, size=10_000, service="abandoned", **options)
    backend.reply = refusing(*(f"span-{number}" for number in range(20)))
    one = app(backend.destination(), **options)
    one.end("fine"), one.burst(20, size=10_000)
    assert not one.flush()
    eventually(lambda: one.stats().dead_lettered == 20)
    backend.stop()
    one.burst(250, size=10_000)
    one.shutdown()
    stats = one.stats()
    assert size_of(tmp_path) <= 4 << 20
    assert (stats.handed_over, stats.dead_letters_discarded) == (250, 20)
    assert stats.dropped == {"spool_full": stats.recovered} and stats.recovered > 100


@pytest.mark.signals
def test_live_data_does_not_displace_what_a_living_process_is_to_recover(app, backend, tmp_path):
    options = {"spool": str(tmp_path), "max_spool_bytes": 4 << 20}
    with start(
        backend, "app.end('successor'); app.flush(); print(flush=True); input()", **options
    ) as successor:
        successor.stdout.readline()
        successor.send_signal(signal.SIGSTOP)
        try:
            leave_backlog(app, backend, 20, size=10_000, **options)
            backend.stop()
            other = app(backend.destination(), service="other", **options)
            before = len(data_files(tmp_path, "batch"))
            other.end()
            other.flush(0)
            eventually(lambda: len(data_files(tmp_path, "batch")) > before)  # so it has surveyed the folder
            other.burst(400, size=10_000)
            other.shutdown()
        finally:
            successor.kill()
    assert other.stats().dropped["spool_full"] and other.stats().recovered == 0
    backend.start()
    app(backend.destination(), **options).end()
    eventually(lambda: "span-19" in backend.names)


def test_dead_letters_keep_their_reason_and_give_way_only_when_the_folder_is_full(
    app, backend, tmp_path, caplog
):
    backend.reply = refusing("bad", reply=Reply.bad_request("no such tenant"))
    one = app(backend.destination(), spool=tmp_path, max_spool_bytes=1 << 20)
    while not one.stats().dead_letters_discarded:
        one.end("fine"), one.end("bad", size=20_000)
        assert not one.flush()
    eventually(lambda: "their room was needed" in caplog.text)
    one.shutdown()
    letters = list(tmp_path.glob("v1/*/dead/*"))
    assert len(letters) * 20_000 > 700_000 and all(b"no such tenant" in path.read_bytes() for path in letters)
    assert size_of(tmp_path) <= 1 << 20


@pytest.mark.parametrize("service", ["test", "abandoned"])
@pytest.mark.mapped
def test_the_age_limit_holds_over_the_whole_folder(app, backend, tmp_path, service):
    leave_backlog(app, backend, 3, service=service, spool=tmp_path)
    run(backend, "app.burst(4); os._exit(0)", service="crashed", spool=str(tmp_path))
    for path in data_files(tmp_path):
        os.utime(path, (1, 1))
        path.rename(path.with_name("1-" + path.name.partition("-")[2]))
    one = app(backend.destination(), spool=tmp_path)
    one.end("new")
    eventually(lambda: one.stats().dropped == {"expired": 7})
    one.shutdown()
    assert (backend.names, data_files(tmp_path)) == (["new"], [])


@pytest.mark.mapped
def test_a_ring_that_is_in_use_does_not_age(app, backend, tmp_path):
    one = app(backend.destination(), spool=tmp_path, max_age_millis=8000)
    one.end()
    assert one.flush()
    (ring,) = data_files(tmp_path, "ring")
    os.utime(ring, (1, 1))
    eventually(lambda: ring.stat().st_mtime > 1, 15)


@pytest.fixture
def mount(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()

    def mount(*arguments):
        if subprocess.run(["mount", *arguments, folder], capture_output=True).returncode:
            pytest.skip("cannot mount a filesystem")
        return folder

    yield mount
    subprocess.run(["umount", "--lazy", folder], capture_output=True)


@as_root
def test_a_really_full_disk_costs_nothing_and_the_spool_resumes(app, backend, mount, caplog):
    folder = mount("-t", "tmpfs", "-o", "size=8m", "tmpfs")
    backend.stop()
    one = app(backend.destination(), spool=folder, schedule_delay_millis=0)
    names = one.burst(10, "before", size=10_000)
    eventually(lambda: data_files(folder, "batch"))
    with open(folder / "ballast", "wb", buffering=0) as ballast, pytest.raises(OSError, match="No space"):
        while True:
            ballast.write(bytes(4096))
    names += one.burst(300, "during", size=10_000)
    eventually(lambda: "cannot use the spool" in caplog.text)
    backend.start()
    eventually(one.flush)
    assert sorted(backend.names) == sorted(names)
    eventually(lambda: data_files(folder, "batch") == [])
    backend.stop()
    (folder / "ballast").unlink()
    one.burst(1000, "after", size=10_000)
    eventually(lambda: size_of(folder, "batch") > 2 << 20)
    one.shutdown()
    usage = shutil.disk_usage(folder)
    assert usage.free >= usage.total // 20
    assert caplog.text.count("cannot use the spool") == 1


@as_root
@pytest.mark.mapped
def test_a_filesystem_that_cannot_reserve_room_is_never_mapped(app, backend, mount, caplog):
    folder = mount("-t", "ramfs", "ramfs")
    backend.hold()
    one = app(backend.destination(), spool=folder, schedule_delay_millis=3_600_000)
    one.end()
    assert data_files(folder, "ring") == []
    eventually(lambda: "cannot hold a mapped queue" in caplog.text)
    assert eventually(lambda: data_files(folder, "batch"))


@as_root
@pytest.mark.mapped
def test_a_container_s_overlay_filesystem_is_mapped(app, backend, mount, tmp_path):
    for name in ("lower", "upper", "work"):
        (tmp_path / name).mkdir()
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    folder = mount("-t", "overlay", "-o", layers, "overlay")
    run(backend, "app.burst(3); os._exit(0)", spool=str(folder))
    app(backend.destination(), spool=folder).end()
    assert backend.wait_for(3)
