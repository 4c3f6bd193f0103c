import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest

from ratatoskr import cli
from ratatoskr.core.records import Chunk, Close, Request
from ratatoskr.core.version import __version__
from tests.support import COMMAND, chat, chat_reply, exchange, run, saved, sse

ASK = {"messages": [{"role": "user", "content": "Who runs?"}]}


@pytest.fixture
def call(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["ratatoskr", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer installs its own
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def recording(tmp_path):
    return saved(tmp_path / "chat.sse.zst", exchange(chat_reply("The ", "squirrel\x1b[2J"), body=ASK))


def test_show_prints_the_conversation_as_text(call, recording):
    assert call("show", recording) == (
        0,
        "turn 0 · openai-chat · elm · POST http://127.0.0.1:8000/v1/chat/completions\n"
        "  user: Who runs?\n"
        "  assistant: The squirrel␛[2J\n"
        "done · stop · 5 events · 70 ms\n",
        "",
    )


def test_replay_with_no_terminal_prints_what_show_prints(call, recording):
    assert call("replay", recording, "--at", "1") == call("show", recording, "--at", "1")


def test_show_json_has_the_promised_keys_at_any_place(call, recording):
    (turn,) = json.loads(call("show", recording, "--json", "--at", "1")[1])["turns"]
    promised = {"turn": 0, "streams": [0], "dialect": "openai-chat", "status": "streaming", "prompt": "Who runs?"}
    promised |= {"text": "The ", "thinking": "", "events": 2, "tool_calls": []}
    assert turn.items() >= (promised | dict.fromkeys(("finish_reason", "usage", "error"))).items()


def test_a_generic_stream_shows_its_events(call, tmp_path):
    path = saved(tmp_path / "ticks.sse.zst", exchange([sse("one", "tick"), sse({"n": 2})]))
    assert '  tick: one\n  event: {"n": 2}\ndone' in call("show", path)[1]


def test_events_carry_the_last_event_id_and_never_invent_a_time(call, tmp_path):
    body = b"id: 7\n\n" + sse("a", "tick") + sse("b\nc") + b"data: cut"
    path = saved(tmp_path / "bare.sse.zst", [Request(None, 0), Chunk(None, 0, body), Close(None, 0, "unknown")])
    _, out, err = call("events", path)
    assert list(map(json.loads, out.splitlines())) == [
        {"n": 0, "t": None, "stream": 0, "event": "tick", "id": "7", "data": "a"},
        {"n": 1, "t": None, "stream": 0, "event": "message", "id": "7", "data": "b\nc"},
    ]
    assert "stops in the middle" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "missing.sse.zst"], "No such file"),
        (["show", "last"], "no last recording"),
        (["show", "{}", "--at", "99"], "events run from 0 to 4"),
        (["show", "{}", "--dialect", "klingon"], "openai-chat"),
        (["replay"], "needs a FILE"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(call, recording, arguments, words):
    code, out, err = call(*(argument.format(recording) for argument in arguments))
    assert (code, out, err.count("\n"), words in err) == (2, "", 1, True)


def test_a_crash_exits_70_and_quotes_nothing(call, recording, monkeypatch):
    key = "sk-" + "a1" * 15
    monkeypatch.setattr("ratatoskr.share.export.terminal.transcript", lambda *arguments, **options: {}[key])
    code, _, err = call("show", recording)
    assert (code, "KeyError" in err, key in err) == (70, True, False)


def test_version(call):
    assert call("--version") == (0, f"ratatoskr {__version__}\n", "")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_help_has_an_example(call, command):
    code, out, _ = call(command, "--help")
    assert (code, f"ratatoskr {command}" in out.partition("Examples:")[2]) == (0, True)


def test_the_shell_can_complete_a_command():
    words = {"_RATATOSKR_COMPLETE": "complete_bash", "COMP_WORDS": "ratatoskr rep", "COMP_CWORD": "1"}
    assert run(env=os.environ | words).stdout.split() == [b"replay"]


def test_a_closed_pipe_is_no_error_to_read_about(tmp_path):
    path = saved(tmp_path / "long.sse.zst", exchange([chat(content="x")] * 5000))
    with subprocess.Popen([*COMMAND, "events", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_show_loads_neither_textual_nor_an_http_client(recording):
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "show", recording], capture_output=True)
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.decode().splitlines()}
    assert ("msgspec" in loaded, loaded & {"textual", "httpx", "rich", "yaml", "asyncio"}) == (True, set())


def test_a_dashboard_crash_restores_the_terminal_prints_no_key_and_exits_70(recording):
    program = (
        "from ratatoskr import cli; from ratatoskr.ui.dashboard import bars; key = 'sk-' + 'a1' * 15;"
        "bars.Hints.draw = lambda *arguments: {}[key]; cli.main()"
    )
    master, slave = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", program, "replay", recording], stdin=slave, stdout=slave, stderr=slave
    ) as process:
        os.close(slave)
        drawn = b""
        with open(master, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while more := terminal.read(65536):
                drawn += more
    after = drawn.rpartition(b"\x1b[?1049l")[2]
    assert (process.returncode, b"KeyError" in after, b"a1a1" in drawn) == (70, True, False)
