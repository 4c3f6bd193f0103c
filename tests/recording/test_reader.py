import random
import struct
import zlib
from pathlib import Path

import msgspec
import pytest
import zstandard

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Close, Gap, Log, Note, Piece, Request, Response, Trailer
from ratatoskr.recording import frames
from ratatoskr.recording.locks import hold_for_writing
from ratatoskr.recording.packing import pack
from ratatoskr.recording.reader import NotARecording, RecordingReader
from ratatoskr.recording.writer import Writer
from tests.recording.support import FILE_ID, LIVE, append_bytes, body, flattened, read, spans_of_blocks, written
from tests.support import exchange

EVENTS = [b"data: acorn\n\n", b"data: bark\n\n", b"data: cone\n\n"]
HEADER = frames.encode_header(LIVE, FILE_ID)


@pytest.fixture
def live(tmp_path):
    return written(tmp_path / "live.sse.zst", exchange(EVENTS))


def raw_block(table, sequence=0, claimed_size=None):
    """A block laid out by hand from docs/maintainers/format.md."""
    packed = msgspec.msgpack.encode(table)
    frame = zstandard.ZstdCompressor(write_checksum=True).compress(packed)
    sizes = struct.pack("<4I", sequence, claimed_size or len(packed), 0, 0)
    fields = struct.pack("<II", 0x184D2A5A, 32 + len(frame)) + b"RTSB" + FILE_ID + sizes
    return fields + struct.pack("<I", zlib.crc32(fields)) + frame


def raw_header(major, minor, text=b'{"origin":"live","mood":"merry"}'):
    fields = struct.pack("<II4sHH", 0x184D2A5A, 20 + len(text), b"RTSH", major, minor) + FILE_ID
    return fields + struct.pack("<I", zlib.crc32(fields + text)) + text


def test_a_file_cut_at_any_byte_opens_as_a_prefix(live, tmp_path):
    data, (records, _), cut = live.read_bytes(), read(live), tmp_path / "cut"
    spans = spans_of_blocks(data)
    for size in range(len(data)):
        cut.write_bytes(data[:size])
        if size < spans[0][0]:
            with pytest.raises(RatatoskrError, match=r"empty|cut short"):
                read(cut)
            continue
        found, reader = read(cut)
        whole = sum(end <= size for _, end in spans)
        assert found[:whole] == records[:whole]
        assert [type(record) for record in found[whole:]] == ([] if size == spans[whole][0] else [Gap])
        assert (reader.state, reader.damaged) == ("died", False)


def test_a_flipped_bit_loses_at_most_its_block_and_is_reported(live, tmp_path):
    data, (records, _), flipped = live.read_bytes(), read(live), tmp_path / "flipped"
    spans, chance = spans_of_blocks(data), random.Random(1)
    for at in range(len(data)):
        flipped.write_bytes(data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :])
        found, reader = read(flipped)
        if found == records and at >= spans[0][0]:  # zstd has a few bits that mean nothing
            continue
        kept = [record for record in found if not isinstance(record, Gap)]
        assert kept == [record for record, (start, end) in zip(records, spans, strict=True) if not start <= at < end]
        assert reader.damaged
        assert len(found) > len(kept)


def test_a_lost_block_is_counted_in_its_streams_bytes(live):
    data = live.read_bytes()
    start, end = spans_of_blocks(data)[3]
    live.write_bytes(data[:start] + bytes(end - start) + data[end:])
    records, _ = read(live)
    assert [(gap.stream, gap.size) for gap in records if isinstance(gap, Gap)] == [(None, 0), (0, len(EVENTS[1]))]
    assert body(records) == EVENTS[0] + EVENTS[2]


def test_blocks_are_found_behind_a_wiped_header(live):
    data = live.read_bytes()
    live.write_bytes(bytes(150) + data[150:])
    records, reader = read(live)
    assert (body(records), reader.damaged) == (b"".join(EVENTS), True)


def test_a_notes_data_always_reads_as_json(tmp_path):
    odd = [[float("nan"), b"up"], {(1, 2): 3}, msgspec.msgpack.Ext(1, b"")]
    (tmp_path / "f").write_bytes(HEADER + raw_block([{"k": "note", "t": 1, "kind": "n", "data": data} for data in odd]))
    assert [note.data for note in read(tmp_path / "f")[0]] == [[None, "dXA="], None, None]


def test_a_recording_inside_a_body_is_not_taken_for_blocks(live, tmp_path):
    noise = random.Random(1).randbytes(100_000)  # so that zstd stores the body as it is
    outer = written(tmp_path / "outer", exchange([noise + live.read_bytes(), b"after"]))
    data = bytearray(outer.read_bytes())
    data[spans_of_blocks(data)[2][0] + 9] ^= 1
    outer.write_bytes(data)
    assert body(read(outer)[0]) == b"after"


def test_following_a_writer(tmp_path):
    with Writer(tmp_path / "f", LIVE) as writer, RecordingReader.open(writer.path) as reader:
        assert (list(reader.records()), reader.state, reader.has_writer) == ([], "open", True)
        for event in EVENTS:
            writer.append(Chunk(1, 0, event))
            assert body(reader.records()) == event
        writer.close()  # which packs it, under the reader
        writer.path.unlink()
        assert [type(record) for record in reader.records()] == [Close, Trailer]
        assert (reader.state, body(reader.block(0))) == ("closed", EVENTS[0])


def test_a_partial_tail_means_wait_until_the_lock_is_free(tmp_path):
    path, block = tmp_path / "f", raw_block([{"k": "log", "t": 1, "text": "up"}])
    path.write_bytes(HEADER)
    with path.open("rb") as lock, RecordingReader.open(path) as reader:
        hold_for_writing(lock.fileno())
        for byte in block:
            assert (list(reader.records()), reader.state) == ([], "open")
            append_bytes(path, bytes([byte]))
        assert list(reader.records()) == [Log(1, "up")]
        lock.close()
        assert (list(reader.records()), reader.state) == ([], "died")


def test_a_partial_block_that_the_writer_takes_back_is_not_damage(tmp_path):
    path, first = tmp_path / "f", HEADER + raw_block([{"k": "log", "t": 1}])
    path.write_bytes(first + raw_block([{"k": "log", "t": 2, "text": "failed"}], 1)[:50])
    with RecordingReader.open(path) as reader:
        assert reader.next_block().records == [Log(1)]
        path.write_bytes(first + raw_block([{"k": "log", "t": 3, "text": "a rather longer line"}], 1))
        assert list(reader.records()) == [Log(3, "a rather longer line")]


def test_unknown_kinds_and_fields_are_skipped_and_never_packed_away(tmp_path):
    path = tmp_path / "f"
    table = [{"k": "omen", "t": 1}, {"k": "log", "t": 2, "text": "up", "colour": "red"}, {"k": "end", "t": 3}]
    path.write_bytes(raw_header(1, 7) + raw_block(table))
    records, reader = read(path)
    assert (records, reader.version, reader.damaged) == ([Log(2, "up"), Trailer(3)], (1, 7), False)
    with pytest.raises(RatatoskrError, match="newer Ratatoskr"):
        pack(path)


@pytest.mark.parametrize(
    "block",
    [
        raw_block([{"k": "log", "t": 1, "text": "x" * 10**6}], claimed_size=100),
        raw_block([{"k": "chunk", "t": 1, "stream": 0, "data": b"ab", "side": True, "sizes": [1, 5]}]),
        raw_block([{"k": "chunk", "t": 1, "stream": 0, "data": b"ab", "side": True, "partial": [1]}]),
        raw_block({"not": "a list"}),
    ],
    ids=["larger than it says", "sizes", "partial", "no list"],
)
def test_a_block_that_contradicts_itself_is_damage(tmp_path, block):
    (tmp_path / "f").write_bytes(HEADER + block + raw_block([{"k": "end", "t": 3}], 1))
    records, reader = read(tmp_path / "f")
    assert ([type(record) for record in records], reader.damaged) == ([Gap, Trailer], True)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (raw_header(3, 0), RatatoskrError, r"newer format \(version 3;"),
        (raw_header(3, 0)[:24] + b"laid out otherwise", RatatoskrError, "newer format"),
        (raw_header(1, 0, b"[]"), RatatoskrError, "header that cannot be read"),
        (b"data: up\n\n", NotARecording, "not a recording"),
        (zstandard.compress(b"data: up\n\n"), NotARecording, "not a recording"),
    ],
    ids=range(5),
)
def test_refusals(tmp_path, data, error, message):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(error, match=message):
        read(tmp_path / "f")


@pytest.mark.parametrize("name", ["version-1-live.sse.zst", "version-1-packed.sse.zst"])
def test_files_written_by_version_1_still_read(name):
    """These two files are never to be made again."""
    records, reader = read(Path(__file__).with_name(name))
    assert (reader.version, reader.state, reader.header.origin) == ((1, 0), "closed", "synthetic")
    assert flattened(records)[:-1] == [
        Request(10, 0, "POST", "http://127.0.0.1:8000/s", [("Authorization", "Bearer [masked-1]")], b'{"ask":1}'),
        Response(20, 0, 200, "OK", [("content-type", "text/event-stream")]),
        (0, False, False, Piece(30, b"data: ac", ends_http_chunk=False)),
        (0, False, False, Piece(45, b"orn\n\n")),
        (0, False, False, Piece(45, b"data: bark\n\n")),
        Request(50, 1, "GET", "http://127.0.0.1:8000/tools", role="tools"),
        (1, True, False, Piece(60, b"[]")),
        Close(70, 1, "complete"),
        Note(80, "choice", "elm", data={"n": 1}),
        Log(90, "a line"),
        Gap(95, 0, 7, "No space left on device"),
        Close(100, 0, "cut", "reset"),
    ]
