import json
import sys

import pytest
import typer

from ratatoskr.cli.files import cat_command, ls_command, pack_command
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from ratatoskr.recording.writer import Writer
from tests.recording.support import LIVE, spans_of_blocks, written
from tests.support import chat_reply, exchange, run, saved

FIRST, SECOND = [b"data: \xff\x1b[2J\r\n\r\n", b"data: oak\n\n"], [b"data: elm\n\n"]


@pytest.fixture
def recording(tmp_path):
    first, second = exchange(FIRST, body={"ask": 1}), exchange(SECOND, stream=1, body={"ask": 2})
    side = exchange([b"[]"], stream=2, role="tools", body={"side": 1})
    return written(tmp_path / "f.sse.zst", [*first[:3], *second, *side, *first[3:]])


@pytest.mark.parametrize(
    ("options", "printed"),
    [
        ({}, FIRST[0] + SECOND[0] + FIRST[1]),
        ({"stream": 0}, b"".join(FIRST)),
        ({"stream": 2}, b"[]"),
        ({"stream": 1, "request": True}, b'{"ask": 2}'),
        ({"request": True}, b'{"ask": 1}{"ask": 2}'),
    ],
)
def test_cat_prints_exact_bytes(recording, capsysbinary, options, printed):
    cat_command(str(recording), **options)
    assert tuple(capsysbinary.readouterr()) == (printed, b"")


def test_cat_reads_a_recording_on_stdin(recording):
    done = run("cat", "-", "--stream", 0, stdin=recording.read_bytes())
    assert (done.returncode, done.stdout, done.stderr) == (0, b"".join(FIRST), b"")


def test_cat_sanitises_for_a_terminal(recording, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    cat_command(str(recording), stream=0)
    assert capsys.readouterr().out == "data: \ufffd␛[2J␍\n␍\ndata: oak\n\n"


def test_cat_says_what_a_damaged_file_lost(recording, capsysbinary):
    recording.write_bytes(recording.read_bytes().replace(b"[2J", b"[2K"))
    cat_command(str(recording), stream=0)
    printed, warned = capsysbinary.readouterr()
    assert printed == FIRST[1]
    assert b"15 bytes of stream 0 are lost" in warned


def test_cat_of_a_live_file_gives_what_is_there(tmp_path, capsysbinary):
    with Writer(tmp_path / "f", LIVE) as writer:
        writer.append(*exchange(SECOND, how=None))
        cat_command(str(writer.path))
    printed, warned = capsysbinary.readouterr()
    assert (printed, b"still being recorded" in warned) == (SECOND[0], True)


def test_cat_names_the_streams_that_there_are(recording):
    with pytest.raises(RatatoskrError, match="no stream 3: its streams are 0 to 2"):
        cat_command(str(recording), stream=3)


def test_ls_says_what_each_recording_is(capsys):
    (folder := store.directory()).mkdir()
    ask = {"messages": [{"role": "user", "content": "Climb\n\x1b[2J up"}]}
    saved(folder / "a.sse.zst", exchange(chat_reply("up"), body=ask))
    saved(folder / "b.sse.zst", [*exchange(chat_reply("up")), *exchange([b"{}"], stream=1, status=500)])
    data = written(folder / "c.sse.zst", exchange(SECOND)).read_bytes()
    (folder / "c.sse.zst").write_bytes(data[: spans_of_blocks(data)[-1][0]])
    (folder / "d.sse.zst").touch()
    saved(folder / "e.sse.zst", exchange([SECOND[0] * 5000] * 20))
    with Writer(folder / "f.sse.zst", LIVE):
        ls_command(as_json=True)
        rows = json.loads(capsys.readouterr().out)["recordings"]
        ls_command()
    assert [(row["status"], row["turns"], row["partial"]) for row in rows] == [
        ("done", 1, False),
        ("error", 2, False),
        ("unclosed", 1, False),
        ("unreadable", 0, False),
        (None, 1, True),
        ("recording", 0, False),
    ]
    first = capsys.readouterr().out.splitlines()[1]
    assert (first.split()[0], first.split("done")[1].strip()) == ("a.sse.zst", "Climb ␛[2J up")


def test_ls_with_nothing_recorded_is_valid_json_and_a_hint(capsys):
    ls_command(as_json=True)
    printed, said = capsys.readouterr()
    assert (json.loads(printed), "ratatoskr run" in said) == ({"recordings": []}, True)


def test_pack_goes_on_past_a_file_that_it_cannot_pack(recording, tmp_path, capsys):
    with pytest.raises(typer.Exit) as stopped:
        pack_command([str(tmp_path / "missing"), str(recording)])
    assert (stopped.value.exit_code, "No such file" in capsys.readouterr().err) == (2, True)
    assert len(spans_of_blocks(recording.read_bytes())) == 1


def test_pack_takes_the_bare_name_that_ls_shows(recording, monkeypatch):
    monkeypatch.setenv("RATATOSKR_DIR", str(recording.parent))
    pack_command([recording.name])
    assert len(spans_of_blocks(recording.read_bytes())) == 1
