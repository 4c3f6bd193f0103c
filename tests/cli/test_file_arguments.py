import sys

import pytest

from ratatoskr import open_recording
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from tests.client.peer import closed_port
from tests.share.export.support import asking, command, user
from tests.support import chat_reply, exchange, saved

ASK = asking(user("Who runs?"))


@pytest.fixture
def url():
    with closed_port() as root:
        yield f"{root}/v1/chat/completions"


@pytest.fixture
def recording(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    store.remember_as_last(
        path := saved(tmp_path / "a.sse.zst", exchange(chat_reply("A squirrel."), url=url, body=ASK))
    )
    return path


@pytest.mark.parametrize(
    "line", ["show last", "diff last last", "stats last", "pack last", "export last -o a.har", "redact last -o b"]
)
def test_a_command_says_once_which_file_last_is(recording, line):
    done = command(*line.split())
    assert (done.exit_code, done.stderr.count(f"last is {recording}\n")) == (0, 1)


@pytest.mark.parametrize(
    "line",
    ["resend last --turn 0", "profile new --from last", "conform {} --against a.sse.zst", "record {} -d @a.sse.zst"],
)
def test_output_never_replaces_an_input(recording, url, line):
    before = recording.read_bytes()
    with pytest.raises(RatatoskrError, match="the file being read"):
        command(*line.format(url).split(), "-o", recording, "--force")
    assert recording.read_bytes() == before


@pytest.mark.parametrize(("asks", "status", "is_replaced"), [(True, 0, True), (True, 3, False), (False, 0, False)])
def test_a_rerun_replaces_its_recording_only_if_it_passes(recording, url, asks, status, is_replaced):
    before = recording.read_bytes()
    request = f"u.urlopen({url!r}, json.dumps({ASK}).encode()).read()" if asks else "pass"
    program = f"import json, urllib.request as u; {request}; raise SystemExit({status})"
    done = command("rerun", "last", "-o", recording, "--force", "--", sys.executable, "-c", program)
    assert (recording.read_bytes() != before, "left as it was" not in done.stderr) == (is_replaced, is_replaced)
    with open_recording(recording) as kept:
        assert [turn.text for turn in kept.turns()] == ["A squirrel."]


def test_web_settles_which_file_last_is_before_any_page_loads(recording, monkeypatch):
    served = []
    monkeypatch.setattr("ratatoskr.ui.web.server.DashboardServer", lambda arguments, *rest: served.append(arguments))
    monkeypatch.setattr("ratatoskr.ui.web.server.serve", lambda *arguments: None)
    command("web", "replay", "last")
    assert served == [["replay", str(recording)]]
