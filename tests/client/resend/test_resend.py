import io
import json
import shlex
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mcp.shared.inbound import encode_header_value

from ratatoskr import RatatoskrError, open_recording
from ratatoskr.cli import build_app
from ratatoskr.cli.console import ProgressLine
from ratatoskr.client.resend.sending import RecordedRequest, SendOptions
from ratatoskr.recording import store
from tests.agents import Agent, one_by_one
from tests.client.peer import Peer, document
from tests.share.export.support import command
from tests.support import chat_reply, exchange, run, saved, timeline_of

KEY = "sk-" + "a1b2" * 10


class Strict(BaseHTTPRequestHandler):
    """Refuses the word "nettle", and a history whose calls and results do not pair up."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers, body))
        messages = body["messages"]
        calls = {call["id"] for each in messages for call in each.get("tool_calls", [])}
        guilty = [at for at, each in enumerate(messages) if "nettle" in str(each.get("content"))]
        fault = guilty and f"messages[{guilty[0]}] stings"
        if calls != {each["tool_call_id"] for each in messages if each["role"] == "tool"}:
            fault = "A tool call has no result, or a tool result no call."
        self.send_response(400 if fault else 200)
        self.send_header("content-type", "application/json" if fault else "text/event-stream")
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": fault}}).encode() if fault else b"".join(chat_reply("Fine.")))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Strict) as running:
        running.seen, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def stung(tmp_path):
    return saved(
        tmp_path / "stung.sse.zst", one_by_one(Agent().say("Pick a nettle.").refuse(400, "messages[1] stings"))
    )


def test_a_changed_request_is_sent_and_its_reply_compared(server, stung):
    edits = ["--set", '/messages/1/content="Pick a rose."', "--drop", "/messages/0", "--drop", "/tools"]
    done = command("resend", stung, "--turn", 0, "--to", server.url, "--times", 2, *edits)
    expected = {"model": "elm", "stream": True, "messages": [{"role": "user", "content": "Pick a rose."}]}
    assert [(path, body) for path, _, body in server.seen] == [("/v1/chat/completions", expected)] * 2
    assert done.exit_code == 0
    assert '+ "Fine."' in done.stdout
    assert "http-error did not come back in 2 tries" in done.stdout
    assert done.stderr.startswith("sending 2 requests")


def test_a_finding_s_advice_tests_its_repair(server, tmp_path):
    agent = Agent().say("Look.").reply(calls=[("look", "a")])
    del agent.history[1]
    source = saved(tmp_path / "run.sse.zst", one_by_one(agent.refuse(400, "A tool result has no call.")))
    with open_recording(source) as recording:
        line = shlex.split(recording.findings()[0].advice.splitlines()[-1])
    for flags in (line[1:], ["resend", source, "--turn", 1, "--repair"]):
        assert "try 1:    done" in command(*flags, "--to", server.url).stdout


def test_the_editor_changes_the_request(server, stung, monkeypatch):
    program = (
        "import sys, pathlib; p = pathlib.Path(sys.argv[1]); p.write_text(p.read_text().replace('nettle', 'rose'))"
    )
    monkeypatch.setenv("VISUAL", shlex.join([sys.executable, "-c", program]))
    command("resend", stung, "--turn", 0, "--to", server.url, "--edit")
    assert server.seen[0][2]["messages"][1]["content"] == "Pick a rose."


@pytest.mark.parametrize(
    ("flags", "body", "headers", "why"),
    [
        (["--drop", "/messages/7"], {}, [], "/messages/7 is not in the request: /messages has items 0 to 0"),
        (["--set", "/model=elm"], {}, [], "takes POINTER=JSON"),
        ([], {}, [("x-tree-token", "[masked-1]")], "pass -H 'x-tree-token: VALUE'"),
        ([], {"password": "[masked-1]"}, [], "/password held a credential"),
        (["--repair"], {}, [], "knows a repair"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(server, tmp_path, flags, body, headers, why):
    records = exchange(chat_reply("a"), body={"messages": [{"role": "user", "content": "?"}]} | body, headers=headers)
    with pytest.raises(RatatoskrError, match=why):
        command("resend", saved(tmp_path / "in.sse.zst", records), "--turn", 0, "--to", server.url, *flags)
    assert (server.seen, store.known()) == ([], [])


def test_last_is_still_the_run_after_a_resend_of_it(server, tmp_path):
    agent = Agent().say("One?").reply("A.").say("Two?").reply("B.")
    store.remember_as_last(source := saved(tmp_path / "in.sse.zst", one_by_one(agent)))
    for _ in range(2):
        assert run("resend", "last", "--turn", 1, "--to", server.url).returncode == 0
    assert store.last() == source and len(store.known()) == 3


def test_an_id_that_one_server_holds_is_not_sent_to_another(server, tmp_path):
    body = {"model": "elm", "input": "?", "previous_response_id": "resp_1"}
    source = saved(tmp_path / "in.sse.zst", exchange([], url="http://127.0.0.1:1/v1/responses", body=body))
    with pytest.raises(RatatoskrError, match="/previous_response_id names resp_1"):
        command("resend", source, "--turn", 0, "--to", server.url)


def test_a_stranger_s_url_needs_to_and_a_vendor_s_key_follows_only_its_base_url(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    body, headers = {"messages": [{"role": "user", "content": "?"}]}, [("Authorization", "Bearer [masked-1]")]
    records = exchange([], url=f"{server.url}/v1/chat/completions", body=body, headers=headers)
    source = saved(tmp_path / "in.sse.zst", records, origin="live")
    with pytest.raises(RatatoskrError, match="not made here"):
        command("resend", source, "--turn", 0)
    assert "set $API_KEY, or pass -H" in command("resend", source, "--turn", 0, "--to", server.url).stderr
    monkeypatch.setenv("API_KEY", "for-any-server")
    command("resend", source, "--turn", 0, "--to", server.url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    command("resend", source, "--turn", 0)
    command("resend", source, "--turn", 0, "-H", "Authorization:")
    sent = [headers["authorization"] for _, headers, _ in server.seen]
    assert sent == [None, "Bearer for-any-server", f"Bearer {KEY}", None]


def test_a_signed_bedrock_request_is_sent_with_the_bearer_token(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", server.url)
    headers = [("Authorization", "AWS4-HMAC-SHA256 [masked-1]"), ("X-Amz-Date", "20260101T000000Z")]
    body = {"messages": [{"role": "user", "content": [{"text": "?"}]}]}
    records = exchange([], url=f"{server.url}/model/m/converse", body=body, headers=headers)
    command("resend", saved(tmp_path / "in.sse.zst", records), "--turn", 0)
    ((_, sent, _),) = server.seen
    assert (sent["authorization"], sent["x-amz-date"]) == (f"Bearer {KEY}", None)


def test_the_headers_that_repeat_an_mcp_request_follow_its_edits(tmp_path):
    arguments = {"origin": "north", "region": "north", "depth": 2}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "dig", "arguments": arguments}}
    headers = {"Mcp-Method": "tools/call", "Mcp-Name": "dig", "Mcp-Param-Region": "north", "Mcp-Param-Depth": "2"}
    source = saved(tmp_path / "in.sse.zst", exchange([], url="http://a/mcp", body=body, headers=[*headers.items()]))
    edits = ['--set=/params/name="climb"', '--set=/params/arguments/region="süd"', "--drop=/params/arguments/depth"]
    with Peer({"/mcp": [document({"jsonrpc": "2.0", "id": 1, "result": {"content": []}})]}) as peer:
        command("resend", source, "--turn", 0, "--to", peer.url, *edits)
    sent = peer.requests[0].headers
    assert [sent.get(name.lower()) for name in headers] == ["tools/call", "climb", encode_header_value("süd"), None]


@pytest.mark.parametrize(
    ("recorded", "to", "expected"),
    [
        ("https://api.openai.com/v1/chat/completions", None, "https://api.openai.com/v1/chat/completions"),
        ("http://api.openai.com/v1/chat/completions", None, None),
        ("https://api.openai.com/v1/assistants", None, None),
        ("https://mine.openai.azure.com/v1/chat/completions", None, None),
        ("https://api.groq.com/openai/v1/chat/completions", "127.0.0.1:1", "http://127.0.0.1:1/v1/chat/completions"),
        ("http://a/v1/chat/completions?x=1", "http://b/api/v2/", "http://b/api/v2/chat/completions?x=1"),
        ("http://a/v1/chat/completions", "http://b/p/chat/completions", "http://b/p/chat/completions"),
        ("http://a/api/chat", "http://b/v1", "http://b/api/chat"),
        ("http://a/api/chat", "http://[", None),
    ],
)
def test_where_a_request_would_go(recorded, to, expected):
    with timeline_of(exchange([], url=recorded, body={"messages": [{"role": "user", "content": "?"}]})) as timeline:
        try:
            url = str(RecordedRequest(timeline, timeline.turns[0], SendOptions(to)).url)
        except RatatoskrError:
            url = None
    assert url == expected


@pytest.mark.parametrize("guilty", [0, 31, 49])
def test_one_guilty_message_among_200_with_40_tools_takes_at_most_60_requests(server, tmp_path, guilty):
    agent = Agent(tools=[f"tool_{number}" for number in range(40)])
    agent.extra = {"temperature": 1, "seed": 2}
    for number in range(50):
        result = f"{'Grass and more. ' * 40}{'A nettle. ' * (number == guilty)}{'Yet more grass. ' * 40}"
        call = {"id": f"c{number}", "type": "function", "function": {"name": "tool_1", "arguments": "{}"}}
        agent.say(f"What is in field {number}?").history += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{number}", "content": result},
            {"role": "assistant", "content": "Grass."},
        ]
    source = saved(tmp_path / "in.sse.zst", one_by_one(agent.refuse(400, "messages[3] stings")))
    done = command("shrink", source, "--turn", 0, "--to", server.url, "-o", tmp_path / "small.sse.zst")
    body = json.loads(shlex.split(done.stdout.replace("\\\n", ""))[-1])
    assert (list(body), [each.get("content") for each in body["messages"]]) == (
        ["model", "stream", "messages"],
        [None, " nettle."],
    )
    assert len(server.seen) <= 60
    with open_recording(tmp_path / "small.sse.zst") as recording:
        assert [turn.error.message for turn in recording.turns()] == ["HTTP 400 Bad Request: messages[1] stings"]


def test_shrink_keeps_to_its_budget_and_says_when_the_failure_is_gone(server, stung, tmp_path):
    done = command("shrink", stung, "--turn", 0, "--to", server.url, "--budget", 2, "-o", tmp_path / "small.sse.zst")
    assert (len(server.seen), "the budget of 2 requests was used up" in done.stderr) == (2, True)
    with pytest.raises(RatatoskrError, match=r"it gives HTTP 400.*and not text-loop"):
        command("shrink", stung, "--turn", 0, "--to", server.url, "--until", "text-loop", "-o", tmp_path / "x.sse.zst")


def test_shrink_does_not_run_a_tool_again_and_again(server, tmp_path):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "order", "arguments": {"count": 2}}}
    reply = b'data: {"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": "too many"}}\n\n'
    path = saved(tmp_path / "call.sse.zst", exchange([reply], url="http://127.0.0.1/mcp", body=call))
    with pytest.raises(RatatoskrError, match="calls a tool"):
        command("shrink", path, "--turn", 0, "--to", server.url, "-o", tmp_path / "small.sse.zst")
    assert server.seen == []


def test_the_progress_line_is_gone_before_the_outcome_is_printed(server, stung, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("ratatoskr.cli.console.ProgressLine", lambda after: ProgressLine(0))
    with redirect_stdout(terminal), redirect_stderr(terminal), pytest.raises(SystemExit):
        build_app("resend")(["resend", str(stung), "--turn", "0", "--to", server.url])
    before = terminal.getvalue().partition("recorded:")[0]
    assert "request " in before and "request " not in before.rpartition("\r")[2]


def test_insert_goes_before_an_item_of_the_recorded_request_or_at_its_end(server, tmp_path):
    def user(text):
        return {"role": "user", "content": text}

    source = saved(tmp_path / "in.sse.zst", exchange(chat_reply("a"), body={"messages": [user("A"), user("B")]}))
    inserts = {"0": "first", "1": "between", "-": "last"}
    flags = [f"--insert=/messages/{place}={json.dumps(user(text))}" for place, text in inserts.items()]
    assert run("resend", source, "--turn", 0, "--to", server.url, *flags).returncode == 0
    ((_, _, body),) = server.seen
    assert [message["content"] for message in body["messages"]] == ["first", "A", "between", "B", "last"]
