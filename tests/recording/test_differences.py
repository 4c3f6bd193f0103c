import errno
import json
import random

import pytest

from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Gap, Request, RequestChunk
from ratatoskr.recording import differences, frames, writer
from ratatoskr.recording.exchanges import read_exchanges
from ratatoskr.recording.packing import pack, save
from ratatoskr.recording.reader import RecordingReader
from tests.recording.support import LIVE, read, spans_of_blocks, written
from tests.recording.test_history import agents
from tests.recording.test_reader import raw_block, raw_header
from tests.support import exchange


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(differences, "_STORED_WHOLE_FIRST", 0)


def growing(turns, first=5000):
    """Bodies that each add 200 random characters, and have a clock in a long text outside their list."""
    rng = random.Random(1)
    rules, history = rng.randbytes(2000).hex(), [{"content": rng.randbytes(first // 2).hex()}]
    for number in range(turns):
        history.append({"content": rng.randbytes(100).hex()})
        yield json.dumps({"instructions": f"{rules} {number} {rules}", "input": history}).encode()


def requests_of(bodies):
    return [Request(number, number, "POST", body=body) for number, body in enumerate(bodies)]


def bodies_in(path):
    return {record.stream: record.body for record in read(path)[0] if isinstance(record, Request) and not record.more}


@pytest.mark.parametrize("seed", range(4))
def test_requests_read_back_the_same_in_any_order(tmp_path, at_once, seed):
    requests = list(agents(seed))
    records = [part for r in requests for part in [r, *exchange([b"data: up\n\n"], stream=r.stream)[1:]]]
    save(path := tmp_path / "f", LIVE, records)
    with RecordingReader.open(path) as reader:
        index = read_exchanges(reader)
        assert (reader.version, reader.damaged, reader.progress) == ((2, 2), False, 1)
        for request in random.Random(seed).sample(requests, len(requests)):
            found = index.by_stream[request.stream]
            assert (found.request_body(), found.body()) == (request.body, b"data: up\n\n")
        assert list(reader.records_again()) == read(path)[0]


def test_only_a_long_run_gets_the_version_that_the_first_release_refuses(tmp_path):
    bodies = list(growing(6, first=MIB + 5000))
    assert read(written(tmp_path / "short", requests_of(bodies[:3])))[1].version == (1, 2)
    path = written(tmp_path / "long", requests_of(bodies))
    live, reader = read(path)
    pack(path)
    assert (reader.version, read(path)[1].version, read(path)[0]) == ((2, 2), (2, 2), live)
    assert b"".join(frames.body_of(r) for r in live if isinstance(r, Request | RequestChunk)) == b"".join(bodies)


def test_a_live_file_grows_with_what_is_new(tmp_path, at_once):
    sizes = [written(tmp_path / str(turns), requests_of(growing(turns))).stat().st_size for turns in (1, 61)]
    assert sizes[1] - sizes[0] < 60 * 500


def test_damage_takes_only_the_rest_of_one_chain(tmp_path, at_once, monkeypatch):
    monkeypatch.setattr(writer, "_LONGEST_CHAIN", 4)
    bodies = list(growing(12))
    data = bytearray((path := written(tmp_path / "f", requests_of(bodies))).read_bytes())
    data[spans_of_blocks(data)[2][1] - 10] ^= 1
    path.write_bytes(data)
    assert bodies_in(path) == {number: body for number, body in enumerate(bodies) if number not in (2, 3, 4)}
    assert sum("repeats a damaged part" in r.reason for r in read(path)[0] if isinstance(r, Gap)) == 2


def test_a_reader_forgets_the_last_body_of_a_chain_that_has_ended(tmp_path, at_once, monkeypatch):
    monkeypatch.setattr(writer, "_LONGEST_CHAIN", 4)
    with RecordingReader.open(written(tmp_path / "f", requests_of(growing(30)))) as reader:
        assert sum(isinstance(record, Request) for record in reader.records()) == 30
        assert len(reader._differences._recent.by_number) == 1


def test_a_body_that_a_full_disk_refused_is_never_a_base(tmp_path, at_once, monkeypatch):
    def refuse(file, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    bodies = list(growing(5))
    with writer.Writer(tmp_path / "f", LIVE) as recorder:
        for request in requests_of(bodies):
            with monkeypatch.context() as patched:
                if request.stream == 2:
                    patched.setattr(writer, "write_all", refuse)
                recorder.append(request)
    assert bodies_in(tmp_path / "f") == dict(enumerate(bodies)) | {2: b""}


@pytest.mark.parametrize(
    ("second", "body"),
    [
        ({"parts": [[0, 2], b"!", [4, 2]]}, b"oa!lm"),
        ({"parts": [[4, 3]]}, None),
        ({"parts": [[0, 6], [0, 6]]}, None),
        ({"parts": [[0, 2]], "base": 1}, None),
        ({"parts": [b"ash"], "number": 0}, None),
    ],
    ids=["sound", "past the end", "copied twice", "its own base", "a number in use"],
)
def test_a_difference_as_the_format_page_lays_it_out(tmp_path, second, body):
    def difference(number, **fields):
        return {"k": "difference", "record": {"k": "request", "t": 0, "stream": number}, "number": number, **fields}

    table = [difference(0, parts=[b"oakelm"]), difference(1, base=0) | second, {"k": "end", "t": 1}]
    (path := tmp_path / "f").write_bytes(raw_header(2, 2) + raw_block(table))
    assert (bodies_in(path).get(1), read(path)[1].damaged) == (body, body is None)
