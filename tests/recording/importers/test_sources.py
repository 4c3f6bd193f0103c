import gzip
import os
import random
import tracemalloc

import pytest
import zstandard

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MIB
from ratatoskr.recording import store
from ratatoskr.recording.importers import conversion
from ratatoskr.recording.importers.sources import open_source
from tests.recording.importers.support import STREAM, Imported
from tests.recording.support import body
from tests.support import exchange, saved


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_compressed_files_of_one_member_or_several(compress):
    assert Imported(compress(STREAM)).body == STREAM
    assert Imported(compress(STREAM[:9]) + compress(STREAM[9:])).body == STREAM
    assert "was left out" in Imported(compress(STREAM) + b"junk").warning


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_cut_compressed_file_gives_what_it_holds(compress):
    whole = b"data: " + random.Random(1).randbytes(200_000).hex().encode()
    imported = Imported(compress(whole)[:-1000])
    assert whole.startswith(imported.body)
    assert f"cut short; its first {len(imported.body):,} bytes" in imported.warning


def test_a_failed_checksum_is_reported():
    long = STREAM * 50_000
    assert "gzip data is damaged" in Imported(gzip.compress(long)[:-8] + bytes(8)).warning


@pytest.mark.parametrize("start", [b"data: ", b'{"log": {"entries": [', b"interactions:\n"])
def test_a_decompression_bomb_is_refused_in_little_memory(start, monkeypatch):
    monkeypatch.setattr(conversion, "MAX_CONTAINER_BYTES", 40 * MIB)
    bomb = gzip.compress(start) + gzip.compress(b" " * MIB) * 5000
    tracemalloc.start()
    with pytest.raises(RatatoskrError, match="decompresses to more than the limit"):
        Imported(bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * MIB


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (b"", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"\n \n", "only blank lines"),
        (b"PK\x03\x04\x14\0", "a zip archive"),
        (b"\0\1\2\3\xff", "binary data that begins 00 01 02 03 ff"),
        (b"<!DOCTYPE html><p>502", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"[section]\nname = 1\n", "expected a recording, .* but found text or a log with no"),
        (b"id: 5\nname: oak\n", "found text"),
        (b"$ curl http://h\ncurl: (7) Failed to connect\n", "found text"),
    ],
    ids=range(10),
)
def test_anything_else_gets_one_line(content, found):
    with pytest.raises(RatatoskrError, match=found) as refusal:
        Imported(content)
    assert "\n" not in str(refusal.value)


def test_paths_that_are_not_files(tmp_path):
    (tmp_path / "recording.har").touch()
    for source, message in [
        (tmp_path, "holds recording.har"),
        (tmp_path / "x", "No such"),
        ("http://h/", "record URL"),
    ]:
        with pytest.raises(RatatoskrError, match=message):
            open_source(source)


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_a_recording_through_a_pipe_keeps_its_times(tmp_path, wrap):
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(wrap(saved(tmp_path / "f", exchange([STREAM])).read_bytes()))
        with open_source(f"/dev/fd/{reading}") as reader:
            assert list(reader.records())[:-1] == exchange([STREAM])


def test_a_name_from_ls_opens_from_any_folder():
    store.directory().mkdir()
    saved(store.directory() / "old.sse.zst", exchange([STREAM]))
    with open_source("old.sse.zst") as reader:
        assert body(reader.records()) == STREAM


def test_a_big_body_shows_progress_and_is_never_held_whole(tmp_path):
    (tmp_path / "f").write_bytes(STREAM * (30 * MIB // len(STREAM)))
    fractions = []
    tracemalloc.start()
    open_source(tmp_path / "f", fractions.append).close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(fractions), fractions[-1], peak < 15 * MIB) == (30, 1, True)
