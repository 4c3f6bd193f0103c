"""What the commands do with an agent's log."""

import json
from pathlib import Path

import pytest

from tests.dialects.logs.samples import ANSWER, LOGS, claude, result, text, use
from tests.dialects.logs.support import Opened, lines, timeline_of
from tests.recording.importers.support import Imported
from tests.support import run

KEY = "sk-ant-api03-" + "Zq7Lm2Xv9Rt4Kp8Wn3Bc6Hd1Jf5Gs0Ya" * 2


@pytest.fixture
def session(tmp_path):
    (path := tmp_path / "session.jsonl").write_text(lines(LOGS["claude code"]))
    return path


def test_the_recording_grows_as_the_log_does():
    def size(replies):
        messages = [{"role": role, "content": f"{n:04}"} for n in range(replies) for role in ("user", "assistant")]
        return sum(len(request.body) for request in Imported(messages).requests)

    assert size(200) < 2.1 * size(100)


def test_secrets_are_hidden_wherever_they_are():
    log = [
        claude(0, "user", text(f"Use {KEY}")),
        claude(1, "assistant", text(f"With {KEY}"), use(arguments={"key": KEY})),
        claude(2, "user", result(content=f"ANTHROPIC_API_KEY={KEY}")),
    ]
    with timeline_of(log, None) as timeline:
        stream = timeline.turns[0].first_stream
        shown = f"{timeline.view()} {stream.request_body()} {stream.body(0, stream.size)}"
    assert ("[masked]" in shown, KEY[20:40] in shown) == (True, False)


@pytest.mark.parametrize(
    "command",
    [
        "resend FILE --turn 0 --to http://127.0.0.1:9",
        "serve FILE --port 0",
        "rerun FILE -- true",
        "export FILE --format curl",
    ],
)
def test_what_needs_the_traffic_says_so(session, command):
    done = run(*(session if word == "FILE" else word for word in command.split()))
    assert (done.returncode, b"is a Claude Code session. It has the conversation but" in done.stderr) == (2, True)


@pytest.mark.parametrize("options", [["--format", "otlp", "--content"], ["--format", "recording"]])
def test_an_export_opens_again(session, options):
    run("export", session, *options, "-o", copy := session.with_name("copy"))
    before, after = Opened(session), Opened(Path(copy))
    for field in ("text", "prompt", "tokens", "duration", "parent", "model"):
        assert after.column(field) == before.column(field)
    assert (after.calls, after.serious, bool(after.log)) == (before.calls, [], True)


def test_a_profile_does_not_change_how_a_log_is_read(session):
    assert json.loads(run("show", session, "--profile", "claude-code", "--json").stdout)["turns"][1]["text"] == ANSWER


def test_find_searches_a_folder_of_logs(session):
    (match,) = json.loads(run("find", "At 14:10", "--in", session.parent, "--json").stdout)["matches"]
    assert match["turn"] == 1
