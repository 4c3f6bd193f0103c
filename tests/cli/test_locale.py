"""Commands give the same bytes under an ASCII locale as under a UTF-8 one."""

import io
import json
import os
import sys
from contextlib import suppress

import pytest

from ratatoskr import cli
from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.recording import store
from tests.client.peer import Peer, stream
from tests.support import chat_reply, exchange, run, saved

TEXT = "Grüße, 世界 🌳"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def printed(monkeypatch, encoding, arguments):
    """The bytes of stdout and stderr, set up as Python does for a locale with this encoding."""
    streams = [io.TextIOWrapper(io.BytesIO(), encoding, errors) for errors in ("surrogateescape", "backslashreplace")]
    with monkeypatch.context() as patch, suppress(SystemExit):
        patch.setattr(sys, "argv", ["ratatoskr", *arguments])
        patch.setattr(sys, "stdout", streams[0])
        patch.setattr(sys, "stderr", streams[1])
        cli.main()
    return [output.detach().getvalue() for output in streams]


@pytest.mark.parametrize(
    "line",
    [
        *("show last", "show last --json", "events last", "replay last", "check last", "ls", "ls --json"),
        *("stats last", "stats last --json", "stats last --csv --turns", "diff last b", "diff last b --json"),
        *("export last --format markdown", "profile show mine.toml", "show é"),
    ],
)
def test_output_does_not_depend_on_the_locale(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events = [event.replace(b"elm", "élan".encode()) for event in chat_reply(TEXT)[:-2]]
    ask = {"messages": [{"role": "user", "content": TEXT}]}
    store.remember_as_last(saved(tmp_path / "a", exchange([*events, f"data: {TEXT}\n\n".encode()], body=ask)))
    saved(tmp_path / "b", exchange(chat_reply("other")))
    (tmp_path / "mine.toml").write_text(f"# {TEXT}\n{builtin_profile('ollama').source}", "utf-8")
    expected = printed(monkeypatch, "utf-8", line.split())
    assert not b"".join(expected).isascii()
    assert printed(monkeypatch, "ascii", line.split()) == expected


def test_a_prompt_is_sent_and_printed_exactly_under_an_ascii_locale(tmp_path):
    path, environment = tmp_path / "é.sse.zst", os.environ | ASCII
    with Peer({"/v1/chat/completions": [stream(*chat_reply(TEXT))]}) as peer:
        flags = ["--profile", "openai-chat", "--model", "élan", "--say", TEXT, "-o", path]
        recorded = run("record", peer.url, *flags, env=environment)
    assert (recorded.returncode, "done · openai-chat".encode() in recorded.stderr) == (0, True)
    (request,) = peer.asked("/v1/chat/completions")  # the models are listed at the same time, and may come last
    sent = json.loads(request.body)
    assert (sent["model"], sent["messages"][0]["content"]) == ("élan", TEXT)
    (turn,) = json.loads(run("show", path, "--json", env=environment).stdout)["turns"]
    assert (turn["prompt"], turn["text"]) == (TEXT, TEXT)
