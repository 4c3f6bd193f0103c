import os

import pytest

from ratatoskr.client.channels import ServerLog
from ratatoskr.core.records import Header
from ratatoskr.recording.writer import Writer
from tests.client.peer import read_back, said


@pytest.fixture
def path(tmp_path):
    return tmp_path / "server.log"


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def follow(path, *steps):
    with Writer(path.with_name("log.sse.zst"), Header(origin="live")) as writer:
        log = ServerLog(writer, path)
        for step in steps:
            step()
            while log.poll():
                pass
        log.close()
    return read_back(writer.path)


def test_only_new_lines_are_kept_and_none_is_split(path):
    path.write_bytes(b"old\n")
    seen = follow(path, lambda: append(path, b"one\r\ntw"), lambda: append(path, b"o \xff\nunfinished"))
    assert seen.log == ["one", "two \ufffd", "unfinished"]


def test_rotation_loses_nothing_from_either_file(path):
    path.touch()
    old = path.with_suffix(".1")
    steps = [lambda: path.rename(old), path.touch, lambda: append(old, b"late\n"), lambda: append(path, b"new\n")]
    assert follow(path, lambda: append(path, b"first\n"), *steps).log == ["first", "late", "new"]


@pytest.mark.parametrize("after", ["short", "a line that is longer than the old file was"])
def test_truncation_starts_again_at_the_top(path, after):
    path.write_bytes(b"some old lines\n")
    seen = follow(path, lambda: path.write_text(f"{after}\n"))
    assert seen.log == [after]
    assert "truncated" in said(seen, "channel", "log")[1]


def test_a_missing_file_is_reported_and_waited_for(path):
    seen = follow(path, lambda: None, lambda: append(path, b"born\n"))
    assert seen.log == ["born"]
    assert [note.level for note in seen.notes] == ["warning", "info"]


def test_a_named_pipe_is_followed(path):
    os.mkfifo(path)
    assert follow(path, lambda: None, lambda: append(path, b"piped\n")).log == ["piped"]


def test_a_key_in_the_log_is_masked(path):
    path.touch()
    assert follow(path, lambda: append(path, b"Authorization: Bearer abc123def\n")).log == [
        "Authorization: Bearer [masked-1]"
    ]
