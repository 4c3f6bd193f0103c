"""A secret is often stored before anything shows that it is one."""

import json
import sys

import pytest

import ratatoskr
from ratatoskr.core.records import Header, Note, Output
from ratatoskr.recording.writer import Writer
from tests.recording.support import read
from tests.recording.test_secrets_stay_in import JSON, KEY, all_stored, spelled
from tests.share.export.support import command
from tests.support import chat_reply, exchange, run, saved

SECRET = "Hq72LmZx91PwKd45"
ASKED = {"role": "user", "content": f"Log in with {SECRET}."}
NAMED = {"role": "user", "content": f"PGPASSWORD={SECRET} psql"}


def recorded(path, *earlier):
    with Writer(path, Header(origin="proxy", command=["agent", SECRET])) as writer:
        for record in [*earlier, *exchange(chat_reply("Done."), stream=1, start=10**6, body={"messages": [NAMED]})]:
            writer.append(record)
    return path


def test_earlier_requests_output_and_the_command_are_masked_with_the_same_label(tmp_path):
    first = exchange(chat_reply("Yes."), body={"messages": [ASKED]}, headers=[("X-Note", SECRET)])
    path = recorded(tmp_path / "run.sse.zst", Output(0, "stdout", f"connecting with {SECRET}\n"), *first)
    stored = all_stored(path)
    assert (SECRET in stored, stored.count("[masked-1]")) == (False, 4)
    assert read(path)[1].header.command == ["agent", "[masked-1]"]


@pytest.mark.parametrize(
    "reply",
    [
        {"chunks": chat_reply("Use ", SECRET[:5], SECRET[5:], ".")},
        {"chunks": [json.dumps({"content": f"Use {SECRET}."}).encode()], "content_type": JSON},
    ],
    ids=["a stream", "a document"],
)
def test_an_earlier_reply_keeps_its_bytes_but_its_copy_has_no_secret(tmp_path, reply):
    path = recorded(tmp_path / "run.sse.zst", *exchange(**reply))
    with ratatoskr.open_recording(path) as recording:
        assert recording.body(0) == b"".join(reply["chunks"])
    command("export", path, "-o", copy := tmp_path / "copy.sse.zst")
    assert SECRET in spelled(path) and SECRET not in spelled(copy) + all_stored(copy)


def test_a_secret_that_was_noted_as_it_came_is_not_noted_again(tmp_path):
    records, _ = read(recorded(tmp_path / "run.sse.zst", *exchange(chat_reply("Use ", KEY[:9], KEY[9:], "."))))
    assert [record.kind for record in records if isinstance(record, Note)] == ["key-echoed"]


def test_an_imported_conversation_is_searched_again_too(tmp_path):
    said = {"role": "assistant", "content": "Yes."}
    (log := tmp_path / "log.json").write_text(json.dumps([ASKED, said, NAMED, said]))
    shown = command("show", log).stdout
    assert "Log in with [masked-1]." in shown and SECRET not in shown


AGENT = """
import json, sys, urllib.request
for message in json.loads(sys.stdin.read()):
    body = json.dumps({"model": "elm", "stream": True, "messages": [message]}).encode()
    urllib.request.urlopen(sys.argv[1] + "/v1/chat/completions", body).read()
"""


def test_the_summary_of_a_run_hides_it_too(tmp_path):
    replies = saved(
        tmp_path / "replies.sse.zst", [*exchange(chat_reply("Yes.")), *exchange(chat_reply("No."), stream=1)]
    )
    with ratatoskr.start_stub(replies) as server:
        agent = [sys.executable, "-c", AGENT, server.url]
        ended = run("run", "--", *agent, stdin=json.dumps([ASKED, NAMED]).encode(), cwd=tmp_path)
    assert "Log in with [masked-" in ended.stderr.decode() and SECRET not in ended.stderr.decode()
