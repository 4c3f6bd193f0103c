import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Close, Gap, Header, Log, Note, Request, Trailer
from ratatoskr.recording import locks, store
from ratatoskr.recording import writer as writer_module
from ratatoskr.recording.writer import Writer
from tests.recording.support import LIVE, body, read, written
from tests.support import PATIENCE, exchange, wait_for


class Disk:
    """It takes `room` more bytes, and then fails as a full one does: after writing part."""

    room = None
    error = OSError(errno.ENOSPC, "No space left on device")

    def write_all(self, file, data):
        file.write(data[: self.room])
        if self.room is not None and len(data) > self.room:
            raise self.error


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(writer_module, "write_all", (disk := Disk()).write_all)
    return disk


def test_closing_ends_open_streams_and_leaves_only_a_private_file(tmp_path):
    with Writer(tmp_path / "f", LIVE) as writer:
        writer.append(Request(1, 0))
    writer.append(Log(2, "too late"))
    (_, close, end), reader = read(writer.path)
    assert (close.how, type(end), reader.state) == ("client-closed", Trailer, "closed")
    assert (writer.path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o600, [writer.path])


def test_a_full_disk_is_reported_once_and_marked_by_a_gap(tmp_path, disk):
    troubles = []
    with Writer(tmp_path / "f", LIVE, on_trouble=troubles.append) as writer:
        writer.append(Request(1, 0), Chunk(2, 0, b"before"))
        disk.room = 30
        writer.append(Chunk(3, 0, b"lost"))
        writer.append(Chunk(4, 0, b"too"), Note(5, "kept"))
        assert troubles == [writer.trouble]
        assert "No space left" in writer.trouble
        disk.room = None
        writer.append(Chunk(6, 0, b"after"))
        assert (writer.trouble, writer.lost_bytes) == (None, 7)
    records, reader = read(writer.path)
    assert records[2:5] == [Gap(3, 0, 7, "No space left on device"), Note(5, "kept"), Chunk(6, 0, b"after", offset=13)]
    assert not reader.damaged


def test_a_file_still_ends_when_what_was_kept_back_does_not_fit(tmp_path, disk):
    with Writer(tmp_path / "f", LIVE) as writer:
        disk.room = 0
        writer.append(Chunk(1, 0, b"lost"))
        writer.append(*(Log(2, os.urandom(20).hex()) for _ in range(1100)))
        disk.room = 1000
    records, reader = read(writer.path)
    assert (records[0], reader.state) == (Gap(1, 0, 4, "No space left on device"), "closed")


def test_a_warning_that_cannot_be_printed_does_not_reach_the_stream(tmp_path, disk):
    def warn(trouble):
        raise disk.error

    with Writer(tmp_path / "f", LIVE, on_trouble=warn) as writer:
        disk.room = 0
        writer.append(Chunk(1, 0, b"lost"))
    assert writer.lost_bytes == 4


def test_ctrl_c_during_a_write_leaves_no_partial_block(tmp_path, disk):
    with Writer(tmp_path / "f", LIVE) as writer:
        disk.room, disk.error = 50, KeyboardInterrupt()
        with pytest.raises(KeyboardInterrupt):
            writer.append(Chunk(1, 0, b"never shown"))
        disk.room = None
    records, reader = read(writer.path)
    assert ([type(record) for record in records], reader.damaged) == ([Close, Trailer], False)


def test_a_record_that_cannot_be_stored_costs_only_itself(tmp_path):
    with Writer(tmp_path / "f", LIVE) as writer:
        writer.append(Log(1, "up"), Note(2, "odd", data=[2**70, object()]), Log(3, "half \ud83d"))
    assert read(writer.path)[0][:3] == [
        Log(1, "up"),
        Gap(2, reason="a note record could not be stored"),
        Log(3, "half ?"),
    ]


def test_replacing_the_file_under_a_writer_is_reported_and_the_new_one_kept(tmp_path):
    troubles = []
    with Writer(tmp_path / "f", LIVE, on_trouble=troubles.append) as writer:
        written(tmp_path / "other", [Log(1, "newer")]).replace(writer.path)
        newer = writer.path.read_bytes()
    assert troubles == [f"{writer.path} was deleted or replaced, so this recording will not be kept"]
    assert writer.path.read_bytes() == newer


def test_threads_can_share_a_writer(tmp_path):
    def record(_):
        stream = writer.next_stream()
        for number in range(100):
            writer.append(Chunk(writer.now(), stream, bytes([number])))

    with Writer(tmp_path / "f", LIVE) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(record, range(4)))
    records, _ = read(writer.path)
    assert [body(records, stream) for stream in range(4)] == [bytes(range(100))] * 4


def test_a_file_is_replaced_only_with_force_and_never_while_it_is_recorded(tmp_path):
    with Writer(tmp_path / "f", LIVE), pytest.raises(RatatoskrError, match="being recorded"):
        Writer(tmp_path / "f", LIVE, force=True)
    with pytest.raises(RatatoskrError, match="pass --force"):
        Writer(tmp_path / "f", LIVE)
    with pytest.raises(RatatoskrError, match="not a regular file"):
        Writer(tmp_path, LIVE, force=True)
    with pytest.raises(RatatoskrError, match="No such file"):
        Writer(tmp_path / "missing" / "f", LIVE)
    Writer(tmp_path / "f", LIVE, force=True).close("the second")
    assert read(tmp_path / "f")[0][0].reason == "the second"


def test_of_writers_that_race_for_one_path_exactly_one_gets_it(tmp_path, monkeypatch):
    """The first writer to check the path is held there until each of the others has been kept out, or has got in."""
    kept_out, got_in = set(), set()

    def watched_lock(*arguments, lock=locks._flock, **options):
        if not (is_taken := lock(*arguments, **options)):
            kept_out.add(threading.get_ident())
        return is_taken

    def held_check(path, force, check=store.check_free):
        found = check(path, force=force)
        got_in.add(threading.get_ident())
        wait_for(lambda: len(kept_out | got_in) == 3)
        return found

    (path := tmp_path / "f").write_bytes(b"old")
    monkeypatch.setattr(locks, "_flock", watched_lock)
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(store, "check_free", held_check)
    with ThreadPoolExecutor(3) as pool:
        attempts = [pool.submit(store.create, path, force=True) for _ in range(3)]
    files = [attempt.result() for attempt in attempts if not attempt.exception()]
    for file in files:
        file.close()
    refusals = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert (len(files), len(got_in)) == (1, 1)
    assert all("being recorded" in refusal for refusal in refusals)


def test_unnamed_recordings_get_distinct_names_in_the_directory():
    with Writer(None, LIVE, label="../a host") as first, Writer(None, LIVE, label="../a host") as second:
        assert first.path != second.path
    assert {path.parent for path in store.known()} == {store.directory()}


def test_last_is_the_newest_wherever_it_is_and_whatever_the_clock_did(tmp_path):
    with pytest.raises(RatatoskrError, match="no last recording"):
        store.last()
    with Writer(None, LIVE) as earlier:
        pass
    store.remember_as_last(elsewhere := written(tmp_path / "elsewhere", []))
    for shift in (-60, 3600):
        os.utime(earlier.path, (time.time() + shift,) * 2)
        assert store.last() == elsewhere
    elsewhere.unlink()
    assert store.last() == earlier.path


@pytest.mark.parametrize(
    ("command", "note", "counts"),
    [
        ("run -- true", "tunnelled", True),
        ("eval basic", "tunnelled", True),
        ("resend last", "tunnelled", False),
        ("conform URL", "tunnelled", False),
        ("rerun last", "replayed", False),
        ("rerun last --live", "replayed", False),
        ("rerun last --live-from=2", "live", True),
    ],
)
def test_last_is_the_users_own_run_even_if_it_sent_nothing(tmp_path, command, note, counts):
    store.remember_as_last(chat := written(tmp_path / "chat", exchange([b"data: oak\n\n"])))
    with Writer(None, Header(origin="proxy", command=["ratatoskr", *command.split()])) as newer:
        newer.append(Note(0, note, ""))
    chat.touch()
    assert store.last() == (newer.path if counts else chat)


def test_every_recording_made_elsewhere_is_known_until_it_is_deleted(tmp_path):
    paths = [written(tmp_path / f"{number}\nb.sse.zst", []) for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.remember_as_last, [*paths, *paths]))
    paths.pop().unlink()
    assert sorted(store.known()) == sorted(paths)
