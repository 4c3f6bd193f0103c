"""`serve` through the real command line."""

import json
import subprocess
import sys
import uuid

import pytest

from ratatoskr.core.records import Chunk, Close, Request, Response
from tests.server.stub.clients import CHAT, client_of
from tests.support import saved


def exchanges(*questions):
    for stream, question in enumerate(questions):
        yield Request(0, stream, "POST", CHAT, body=json.dumps({"q": question}).encode())
        yield from (Response(0, stream, 200), Chunk(0, stream, question[:3].encode()), Close(0, stream, "complete"))


@pytest.mark.parametrize(
    ("match", "answers"),
    [("path", ["oak", "elm", 410]), ("body", ["elm", 404, 404]), ("content", ["elm", "oak", 410])],
)
def test_match_chooses_how_a_request_finds_its_reply(tmp_path, match, answers):
    path = saved(tmp_path / "chat.sse.zst", exchanges(f"oak in run {uuid.uuid4()}", "elm"))
    command = [sys.executable, "-m", "ratatoskr", "serve", path, "--match", match, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            with client_of(process.stdout.readline().strip()) as client:
                replies = [client.post(CHAT, json={"q": q}) for q in ("elm", f"oak in run {uuid.uuid4()}", "elm")]
        finally:
            process.terminate()
    assert [reply.text if reply.is_success else reply.status_code for reply in replies] == answers
