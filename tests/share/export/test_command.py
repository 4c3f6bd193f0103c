import stat
from importlib import import_module

import httpx
import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Close, Gap, Header, Log, Note, Request
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.share.export.formats import FORMATS
from ratatoskr.timeline.indexer import index
from tests.server.stub.clients import serving
from tests.share.export.support import command, tool_conversation
from tests.support import chat_reply, exchange, saved, sse


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "chat.sse.zst", tool_conversation(), started="2026-01-02T03:04:05+00:00")


def read(path):
    with RecordingReader.open(path) as reader:
        return reader.header, list(reader.records())


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.md", b"# "), ("a.html", b"<!doctype"), ("a.har", b"{"), ("a.yaml", b"interactions"), ("a.sh", b"# turn 0")],
)
def test_the_suffix_picks_the_format_and_the_file_is_private(source, tmp_path, name, start):
    command("export", source, "-o", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_every_format_has_its_module_and_suffixes_of_its_own():
    assert all(callable(import_module(f"ratatoskr.share.export.{row.module}").export) for row in FORMATS)
    suffixes = [suffix for row in FORMATS for suffix in row.suffixes]
    assert len(suffixes) == len(set(suffixes))


def test_only_force_replaces_a_file_and_nothing_replaces_the_source(source, tmp_path):
    out = tmp_path / "a.md"
    out.write_text("mine")
    with pytest.raises(RatatoskrError, match="--force"):
        command("export", source, "-o", out)
    with pytest.raises(RatatoskrError, match="no turn 7"):
        command("export", source, "-o", out, "--force", "--turn", 7)
    assert out.read_text() == "mine"
    command("export", source, "-o", out, "--force")
    assert "Oslo" in out.read_text()
    (tmp_path / "link.zst").symlink_to(source)
    for name in ("export", "redact"):
        with pytest.raises(RatatoskrError, match="the file being read"):
            command(name, source, "-o", tmp_path / "link.zst", "--force")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "pass --format"), (["--format", "recording"], "pass -o"), (["--format", "har", "--content"], "otlp")],
)
def test_wrong_usage_is_named(source, arguments, message):
    with pytest.raises(RatatoskrError, match=message):
        command("export", source, *arguments)


def test_a_saved_body_becomes_a_recording(tmp_path):
    body = b"".join(chat_reply("oak"))
    (tmp_path / "body.txt").write_bytes(body)
    command("export", tmp_path / "body.txt", "-o", tmp_path / "out.sse.zst")
    header, records = read(tmp_path / "out.sse.zst")
    assert header.origin == "import"
    assert b"".join(record.data for record in records if isinstance(record, Chunk)) == body


def test_one_turn_is_cut_out_with_its_resume_cancel_and_log(tmp_path):
    records = [
        *exchange([sse("before")]),
        Log(90_000, "too early"),
        *exchange([sse("a", id=1)], stream=1, start=2_000_000, how="cut"),
        Log(2_100_000, "in time"),
        Note(2_100_000, "reconnect", "again", stream=1),
        *exchange([b"{}"], stream=2, start=2_200_000, role="persona"),
        *exchange([b"{}"], stream=3, start=2_300_000, role="cancel"),
        *exchange([sse("b", id=2)], stream=4, start=2_400_000, continues=1),
    ]
    source = saved(tmp_path / "in.sse.zst", records, started="2026-01-02T03:04:05+00:00")
    command("export", source, "--turn", 1, "-o", tmp_path / "out.sse.zst")
    header, cut = read(tmp_path / "out.sse.zst")
    assert header.started == "2026-01-02T03:04:07+00:00"
    requests = [(r.t, r.stream, r.role, r.continues) for r in cut if isinstance(r, Request)]
    assert requests == [(0, 0, "turn", None), (300_000, 1, "cancel", None), (400_000, 2, "turn", 0)]
    assert [r.text for r in cut if isinstance(r, Log | Note)] == ["in time", "again"]


def test_one_turn_of_a_proxy_is_served_at_the_path_that_its_client_used(tmp_path):
    records = [
        Note(0, "upstream", "http://127.0.0.1:9/v1"),
        Note(0, "choice", "oak"),
        Note(1, "choice", "elm"),
        Request(10, 0, "POST", "http://127.0.0.1:9/v1/chat"),
        *exchange([sse("first")], start=10)[1:],
        Request(2_000_000, 1, "POST", "http://127.0.0.1:9/v1/chat"),
        *exchange([sse("second")], stream=1, start=2_000_000)[1:],
    ]
    command("export", saved(tmp_path / "in.sse.zst", records), "--turn", 1, "-o", tmp_path / "out.sse.zst")
    _, cut = read(tmp_path / "out.sse.zst")
    assert [note.text for note in cut if isinstance(note, Note)] == ["http://127.0.0.1:9/v1", "elm"]
    with serving(cut) as (stub, _):
        assert httpx.post(f"{stub.url}/chat", trust_env=False).content == sse("second")


def test_what_is_readable_of_a_damaged_file_is_rescued(tmp_path):
    with Writer(tmp_path / "live.sse.zst", Header(origin="live")) as writer:
        for record in exchange([sse(word * 50) for word in ("oak", "elm", "ash")], how=None):
            writer.append(record)
            if isinstance(record, Chunk) and b"oak" in record.data:
                middle = writer.path.stat().st_size
        live = bytearray(writer.path.read_bytes())
    live[middle : middle + 20] = bytes(20)
    (tmp_path / "damaged.sse.zst").write_bytes(live)
    result = command("export", tmp_path / "damaged.sse.zst", "-o", tmp_path / "out.sse.zst")
    assert "158 bytes of stream 0 are lost" in result.stderr
    with RecordingReader.open(tmp_path / "out.sse.zst") as reader:
        assert index(reader).streams[0].body() == sse("oak" * 50) + sse("ash" * 50)
        assert (reader.damaged, reader.state) == (False, "closed")
    _, records = read(tmp_path / "out.sse.zst")
    assert any(isinstance(record, Gap) for record in records)
    assert [record.how for record in records if isinstance(record, Close)] == ["died"]


@pytest.mark.parametrize("arguments", [["export", "--format", "markdown"], ["redact"]])
def test_nothing_replaces_a_source_given_by_its_bare_name(source, monkeypatch, arguments):
    monkeypatch.setenv("RATATOSKR_DIR", str(source.parent))
    before = source.read_bytes()
    with pytest.raises(RatatoskrError, match="the file being read"):
        command(arguments[0], source.name, *arguments[1:], "-o", source, "--force")
    assert source.read_bytes() == before
