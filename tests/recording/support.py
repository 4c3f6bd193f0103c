from io import FileIO

from ratatoskr.core.records import Chunk, Header
from ratatoskr.recording import frames
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer

LIVE = Header(origin="live")
FILE_ID = b"12345678"


def written(path, records, repack=False):
    """A recording made as a live one is, a block for each record."""
    writer = Writer(path, LIVE)
    for record in records:
        writer.append(record)
    writer.close(repack=repack)
    return path


def read(path):
    with RecordingReader.open(path) as reader:
        return list(reader.records()), reader


def body(records, stream=None):
    chunks = (record for record in records if isinstance(record, Chunk))
    return b"".join(chunk.data for chunk in chunks if chunk.stream == stream or (stream is None and not chunk.side))


def flattened(records):
    """What a recording says, however its pieces are grouped into chunk records."""
    return [
        item
        for record in records
        for item in (
            [(record.stream, record.side, record.undecoded, piece) for piece in record.pieces()]
            if isinstance(record, Chunk)
            else [record]
        )
    ]


def spans_of_blocks(data):
    at, spans = int.from_bytes(data[4:8], "little") + 8, []
    while at < len(data):
        spans.append((at, at := at + frames.read_preamble(data[at:]).size))
    return spans


def append_bytes(path, data):
    with FileIO(path, "a") as file:
        file.write(data)
