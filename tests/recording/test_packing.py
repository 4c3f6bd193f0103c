import io
import random
import shutil
import subprocess

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Close, Log, Note, Request, RequestChunk, Trailer
from ratatoskr.recording import packing
from ratatoskr.recording.packing import DIED, in_temporary_file, pack, save, sibling
from ratatoskr.recording.writer import Writer
from tests.recording.support import LIVE, body, flattened, read, spans_of_blocks, written
from tests.support import exchange


@st.composite
def chunks(draw):
    pieces, stream = draw(st.lists(st.binary(min_size=1, max_size=9), min_size=1, max_size=3)), draw(st.integers(0, 2))
    t, many = draw(st.none() | st.integers(0, 50)), len(pieces) > 1
    return Chunk(
        t,
        stream,
        b"".join(pieces),
        sizes=[len(piece) for piece in pieces] if many else [],
        delays=[0, *(draw(st.integers(0, 5)) for _ in pieces[1:])] if many and t is not None else [],
        partial=sorted(draw(st.sets(st.integers(0, len(pieces) - 1)))),
        side=stream == 2,
        undecoded=draw(st.booleans()) and stream == 1,
    )


def plain_zstd(path):
    return zstandard.ZstdDecompressor().stream_reader(io.BytesIO(path.read_bytes()), read_across_frames=True).readall()


@settings(max_examples=40)
@given(st.lists(chunks() | st.just(Log(3, "a line")), max_size=20))
def test_packing_keeps_bytes_boundaries_and_times(tmp_path_factory, records):
    path = written(tmp_path_factory.mktemp("pack") / "f", records)
    before, _ = read(path)
    for stream in range(3):  # a reply that waits to be masked may fall behind the others
        given, stored = ([r for r in side if isinstance(r, Chunk) and r.stream == stream] for side in (records, before))
        assert flattened(stored) == flattened(given)
    assert plain_zstd(path) == body(before)
    pack(path)
    assert flattened(read(path)[0]) == flattened(before)
    assert plain_zstd(path) == body(before)
    assert len(spans_of_blocks(path.read_bytes())) == 1


@pytest.mark.skipif(not shutil.which("zstd"), reason="needs the zstd program")
@pytest.mark.parametrize("repack", [False, True])
def test_the_zstd_program_prints_the_bodies_and_nothing_else(tmp_path, repack):
    pieces = [b"data: up\r\n\r\n", random.Random(1).randbytes(3 * MIB), b"\0"]
    records = [*exchange(pieces, body={"ask": 1}), *exchange([b"[]"], stream=1, role="tools")]
    path = written(tmp_path / "f.sse.zst", records, repack)
    assert subprocess.run(["zstd", "-dc", path], capture_output=True, check=True).stdout == b"".join(pieces)


def test_bodies_larger_than_a_block_keep_their_bytes_and_their_one_boundary(tmp_path):
    large = b"0123456789" * (17 * MIB // 10)
    path = written(tmp_path / "f", [Request(0, 0, body=large), Chunk(5, 0, large)])
    pack(path)
    records, _ = read(path)
    assert records[0].body + b"".join(part.data for part in records if isinstance(part, RequestChunk)) == large
    assert body(records) == large
    marks = [piece.ends_http_chunk for chunk in records if isinstance(chunk, Chunk) for piece in chunk.pieces()]
    assert marks == [False] * (len(marks) - 1) + [True]


def test_large_records_are_spread_over_blocks_or_refused():
    with in_temporary_file(LIVE, [Note(1, "n", "x" * 9 * MIB)] * 2, "f") as reader:
        assert [type(record) for record in reader.records()] == [Note, Note, Trailer]
    with pytest.raises(RatatoskrError, match="larger than the 16 MiB"):
        in_temporary_file(LIVE, [Note(1, "n", "x" * 17 * MIB)], "f")


def test_a_resent_history_is_stored_about_once(tmp_path):
    history = random.Random(1).randbytes(100_000)
    save(tmp_path / "f", LIVE, [Request(turn, turn, body=history + bytes(turn)) for turn in range(60)])
    assert (tmp_path / "f").stat().st_size < 1.2 * len(history)


def test_packing_ends_what_a_dead_writer_left_open(tmp_path):
    path = written(tmp_path / "f", exchange([b"data: up\n\n"], how=None))
    data = path.read_bytes()
    path.write_bytes(data[: spans_of_blocks(data)[-1][0]])
    modified = path.stat().st_mtime_ns
    assert pack(path)[1] == path.stat().st_size
    assert read(path)[0][-2:] == [Close(None, 0, "died", DIED), Trailer(None, DIED)]
    assert (path.stat().st_mtime_ns, path.stat().st_mode & 0o777) == (modified, 0o600)


def test_a_live_recording_is_not_packed(tmp_path):
    with Writer(tmp_path / "f", LIVE), pytest.raises(RatatoskrError, match="still being recorded"):
        pack(tmp_path / "f")


def test_a_damaged_recording_is_left_alone(tmp_path):
    path = written(tmp_path / "f", exchange([b"data: up\n\n"]))
    path.write_bytes(damaged := path.read_bytes().replace(b"data: up", b"data: uq"))
    with pytest.raises(RatatoskrError, match="damaged"):
        pack(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (damaged, [path])


def test_a_copy_that_reads_back_differently_does_not_replace_the_original(tmp_path, monkeypatch):
    path = written(tmp_path / "f", exchange([b"data: up\n\n", b"data: down\n\n"]))
    before, merged = path.read_bytes(), packing._JoinedChunks.chunk
    monkeypatch.setattr(packing._JoinedChunks, "chunk", lambda run: packing.replace(merged(run), delays=[]))
    with pytest.raises(RatatoskrError, match="did not read back the same"):
        pack(path)
    assert path.read_bytes() == before


def test_a_file_that_was_replaced_meanwhile_is_not_overwritten(tmp_path):
    path, other = written(tmp_path / "f", []), written(tmp_path / "other", [Log(1, "newer")])
    with pytest.raises(RatatoskrError, match="changed while"):
        pack(path, lambda fraction: other.exists() and other.replace(path))
    assert read(path)[0][0] == Log(1, "newer")


def test_what_a_killed_pack_left_is_removed_by_the_next(tmp_path):
    path = written(tmp_path / "f", [])
    with sibling(path) as (in_use, _):
        (tmp_path / ".ratatoskr-abcd1234.tmp").write_bytes(b"half")
        pack(path)
        assert set(tmp_path.iterdir()) == {path, in_use}


def test_a_failed_save_leaves_the_old_file(tmp_path):
    def failing():
        yield Log(1)
        raise RatatoskrError("no more")

    (path := tmp_path / "f").write_bytes(b"old")
    with pytest.raises(RatatoskrError, match="--force"):
        save(path, LIVE, [])
    with pytest.raises(RatatoskrError, match="no more"):
        save(path, LIVE, failing(), force=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])
