import json
from itertools import pairwise

import pytest
import typer

from ratatoskr.analysis.check.answer import as_one_answer
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.diagnostics import diagnostics
from ratatoskr.cli.analysis import check_command
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.printing import Terminal, terminal
from tests.support import chat, chat_reply, exchange, run, saved, sse, timeline_of

WARNED = chat_reply("<think>", "hm", "</think>", "Six.")


def printed(records, **out):
    with timeline_of(records) as timeline:
        answer = as_one_answer(timeline, Checker(timeline).reports(timeline.last))
        return "\n".join(diagnostics(timeline, answer, Terminal(**out)))


def test_the_layout():
    assert printed(exchange(WARNED) + exchange(WARNED, stream=1, start=100_000), width=80) == (
        """\
In turn 0, reasoning tags are in the answer: the text has <think> at character
0.

warning[think-tags]: reasoning tags are in the answer
  --> test, turn 0, event 1, at 0.030s
 1 | data: {"id": "c…, "delta": {"content": "<think>"}, "finish_reason": null}]}
   |                                         ^^^^^^^
   = seen:  the text has <think> at character 0
   = count: 2 times, in turns 0, 1; this is the first
   = cause: The server's reasoning parser is off or does not match the model's
            template.
   = try:   Set `--reasoning-parser` (vLLM, SGLang), `--reasoning-format`
            (llama-server) or `"think": true` (Ollama).
   = see:   ratatoskr show test --turn 0

For what a code means, with an example: ratatoskr check --explain think-tags
1 warning in 2 turns and 14 events; 2 read as openai-chat"""
    )


@pytest.mark.parametrize(
    ("event", "marked"),
    [
        (b'data: {"choices": [}\n\n', "}"),
        (b"data: " + chat(content="a"), "data:"),
        (chat(content="a@").replace(b"@", b"\xff"), "\\xff"),
        (chat(content="a@").replace(b"@", b"\\ud83c"), "\\ud83c"),
        (chat(content="a")[:-1] + chat(content="b"), "data:"),
        (chat(content="a@rest").replace(b"@", b"\n\n"), 'rest"}, "finish_reason": null}]}'),
        (sse({"error": {"message": "no worker"}}), '"no worker"'),
    ],
)
def test_the_offending_bytes_are_underlined(event, marked):
    role, *rest = chat_reply("a")
    lines = printed(exchange([role, event, *rest])).splitlines()
    underlined = [above[line.index("^") : line.rindex("^") + 1] for above, line in pairwise(lines) if "^" in line]
    assert marked in underlined


def test_nothing_from_the_server_acts_on_the_terminal_and_no_key_is_shown():
    key = "sk-proj-9fQ2xLm7Vb3NcR8tYw1ZkP5d"
    text = printed(exchange([b"\x1b[2Jstray\n", sse({"error": {"message": f"\x1b]0;title\x07 {key}"}})]))
    assert "␛[2Jstray" in text
    assert "\x1b" not in text
    assert key[8:] not in text


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_colour_is_for_a_terminal_without_no_color(monkeypatch, capsys, no_color, has_colour):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    assert not terminal().has_colour
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert ("\x1b[" in printed(exchange(WARNED), has_colour=terminal().has_colour)) == has_colour


@pytest.mark.parametrize(
    ("chunks", "options", "fails"),
    [
        (chat_reply("a"), {"strict": True}, False),
        (WARNED, {}, False),
        (WARNED, {"strict": True}, True),
        (WARNED, {"strict": True, "ignore": ["stall,think-tags"]}, False),
        (chat_reply("a")[:2], {}, True),
        (chat_reply("a")[:-1], {"strict": True}, False),
    ],
)
def test_the_exit_code(tmp_path, chunks, options, fails):
    try:
        check_command(str(saved(tmp_path / "f.sse.zst", exchange(chunks))), **options)
        code = 0
    except typer.Exit as exit:
        code = exit.exit_code
    assert code == fails


def test_an_unknown_code_is_refused():
    with pytest.raises(RatatoskrError, match="no code 'think-tag'; did you mean think-tags"):
        check_command("absent", ignore=["think-tag"])


def test_json_from_stdin():
    done = run("check", "-", "--json", stdin=b"".join(chat_reply("a")[:2]))
    (finding,) = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert finding.items() >= {"code": "no-terminal-event", "severity": "error", "stream": 0, "event": 1}.items()
    assert finding["message"] == "the stream ends without its final event: the body ends after 2 events"
