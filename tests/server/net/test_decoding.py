import gzip
import random
import zlib

import brotli
import pytest
import zstandard

from ratatoskr.core.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.core.records import Chunk, Note
from ratatoskr.server.net.decoding import BodyDecoder

TEXT = b"".join(b"data: acorn %d\n\n" % n for n in range(200))
ENCODERS = [
    ("gzip", gzip.compress),
    ("X-Gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", lambda data: brotli.compress(data, quality=2)),
    ("zstd", zstandard.compress),
    ("gzip, identity, br", lambda data: brotli.compress(gzip.compress(data), quality=2)),
]


def decoded(coding, pieces, complete=True):
    """The decoded bytes, the bytes kept as they came, and the notes."""
    decoder = BodyDecoder([("Content-Encoding", coding)])
    records = [record for t, piece in enumerate(pieces) for record in decoder.decode(Chunk(t, 0, piece))]
    records += decoder.finish(len(pieces), complete=complete)
    chunks = [record for record in records if isinstance(record, Chunk)]
    plain, kept = (b"".join(chunk.data for chunk in chunks if chunk.undecoded == flag) for flag in (False, True))
    return plain, kept, [record.text for record in records if isinstance(record, Note)]


def split(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize("size", [1, 7, MIB])
@pytest.mark.parametrize(("coding", "encode"), ENCODERS)
def test_any_split_decodes_the_same(coding, encode, size):
    assert decoded(coding, split(encode(TEXT), size)) == (TEXT, b"", [])


@pytest.mark.parametrize(("coding", "encode"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_members_follow_each_other_wherever_the_chunks_end(coding, encode):
    members = [encode(b"oak "), encode(b""), encode(b"elm")]
    for pieces in (members, [b"".join(members)], split(b"".join(members), 1)):
        assert decoded(coding, pieces) == (b"oak elm", b"", [])


@pytest.mark.parametrize(("coding", "encode"), ENCODERS)
def test_truncation_is_noticed(coding, encode):
    plain, _, notes = decoded(coding, [encode(TEXT)[:-9]])
    assert TEXT.startswith(plain)
    assert len(notes) == 1
    assert "ends before its encoding does" in notes[0]


def test_a_stream_left_between_flushes_needs_no_note():
    packer = zlib.compressobj(wbits=31)
    flushed = packer.compress(TEXT) + packer.flush(zlib.Z_SYNC_FLUSH)
    assert decoded("gzip", [flushed], complete=False) == (TEXT, b"", [])


@pytest.mark.parametrize("size", [1, MIB])
@pytest.mark.parametrize("coding", ["gzip", "zstd", "compress", "gzip,gzip,gzip,gzip,gzip"])
def test_a_wrong_or_unknown_label_keeps_every_byte(coding, size):
    plain, kept, notes = decoded(coding, split(TEXT, size))
    assert (plain, kept, len(notes)) == (b"", TEXT, 1)
    assert "stored as it came" in notes[0]


@pytest.mark.parametrize(("coding", "encode"), ENCODERS)
def test_rubbish_after_the_end_is_kept(coding, encode):
    plain, kept, notes = decoded(coding, [encode(TEXT), b"\xff rubbish", b" and more"])
    assert (plain, kept, len(notes)) == (TEXT, b"\xff rubbish and more", 1)


def test_an_empty_or_plain_body_passes():
    assert decoded("gzip", [b""]) == (b"", b"", [])
    assert decoded("identity", [TEXT]) == (TEXT, b"", [])


def test_http_chunk_boundaries_follow_the_decoded_bytes():
    packer = zlib.compressobj(wbits=31)
    pieces = [packer.compress(word) + packer.flush(zlib.Z_SYNC_FLUSH) for word in (b"oak", b"rowan", b"yew!")]
    came = Chunk(5, 3, b"".join(pieces), sizes=[len(piece) for piece in pieces], partial=[2])
    (chunk,) = BodyDecoder([("content-encoding", "gzip")]).decode(came)
    assert chunk == Chunk(5, 3, b"oakrowanyew!", sizes=[3, 5, 4], partial=[2])


@pytest.mark.parametrize(("coding", "encode"), ENCODERS)
def test_a_large_body_comes_in_bounded_steps(coding, encode):
    body = random.Random(0).randbytes(1000) + bytes(9 * MIB)
    chunks = list(BodyDecoder([("content-encoding", coding)]).decode(Chunk(0, 0, encode(body))))
    assert b"".join(chunk.data for chunk in chunks) == body
    assert max(len(chunk.data) for chunk in chunks) <= 5 * MIB


def test_a_bomb_is_stored_as_it_came():
    bomb, size, kept = zstandard.compress(bytes(8 * MIB)) * 1000, 0, b""
    for record in BodyDecoder([("content-encoding", "zstd")]).decode(Chunk(0, 0, bomb)):
        if isinstance(record, Chunk) and record.undecoded:
            kept += record.data
        elif isinstance(record, Chunk):
            size += len(record.data)
    assert kept == bomb
    assert size < 2 * MAX_EVENT_BYTES
