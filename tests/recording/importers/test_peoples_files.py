"""Each way in which people keep a reply gives the same reply."""

import base64
import gzip
import io
import json

import pytest
import yaml
from anthropic._models import construct_type
from anthropic.types import RawMessageStreamEvent

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording.importers.sources import open_bytes, open_source
from ratatoskr.timeline.indexer import index
from tests.dialects.samples import DONE, OSLO, STREAMS, calls_of, chunk, event, framed

REQUEST = {"model": "elm", "stream": True, "messages": [{"role": "user", "content": "Cold in Bodø?"}]}
CHAT = [chunk(role="assistant"), chunk(content="Bodø is {cold}"), chunk(content=" – 木"), chunk("stop"), DONE]
TEXT = "Bodø is {cold} – 木"
BODY = "".join(f"data: {each if each == DONE else json.dumps(each, ensure_ascii=False)}\n\n" for each in CHAT)
SSE_TYPE = {"content-type": "text/event-stream"}
STAMP = "2026-03-01 09:00:01,100 DEBUG app:"


def opened(source):
    """The turns, the codes of errors and warnings, and the import's notes."""
    source = source.encode() if isinstance(source, str) else source
    with open_bytes(io.BytesIO(source), "file") if isinstance(source, bytes) else open_source(source) as reader:
        timeline = index(reader)
        serious = [each.code for each in Checker(timeline).reports(timeline.last) if each.severity != "note"]
        return timeline.view(), serious, " ".join(note.text for _, note in timeline.notes)


def tnetstring(value):
    if isinstance(value, dict):
        data, kind = b"".join(tnetstring(each) for pair in value.items() for each in pair), b"}"
    elif isinstance(value, list):
        data, kind = b"".join(map(tnetstring, value)), b"]"
    else:
        kind = {bytes: b",", str: b";", int: b"#", float: b"^", type(None): b"~"}[type(value)]
        data = value if isinstance(value, bytes) else b"" if value is None else str(value).encode()
    return b"%d:%b%b" % (len(data), data, kind)


def har(creator, **content):
    headers = [{"name": "content-type", "value": "text/event-stream"}]
    posted = {"mimeType": "application/json", "text": json.dumps(REQUEST)}
    request = {"method": "POST", "url": "http://host/v1/chat/completions", "postData": posted}
    entry = {"request": request, "response": {"status": 200, "headers": headers, "content": content}}
    return {"log": {"creator": {"name": creator}, "entries": [entry]}}


FLOW = tnetstring(
    {
        "request": {"method": b"POST", "scheme": b"https", "host": "host", "port": 443, "path": b"/v1/chat/completions"}
        | {"content": json.dumps(REQUEST).encode(), "timestamp_start": 1.0},
        "response": {"status_code": 200, "content": gzip.compress(BODY.encode())}
        | {"headers": [[b"content-type", b"text/event-stream"]], "timestamp_start": 1.5, "timestamp_end": 3.0},
        "error": None,
    }
)
NOCK = {"scope": "https://host:443", "method": "POST", "path": "/v1/chat/completions", "body": REQUEST, "status": 200}
ZIPPED = ["content-type", "text/event-stream", "content-encoding", "gzip"]
WIREMOCK = {
    "request": {"url": "/v1/chat/completions", "method": "POST", "bodyPatterns": [{"equalToJson": REQUEST}]},
    "response": {"status": 200, "base64Body": base64.b64encode(BODY.encode()).decode(), "headers": SSE_TYPE},
}
CHARLES = {"method": "POST", "scheme": "https", "host": "host", "path": "/v1/chat/completions"} | {
    "request": {"body": {"text": json.dumps(REQUEST)}},
    "response": {"status": 200, "body": {"text": BODY}},
}
RECORDED = {
    "flows": FLOW,
    "mitmproxy's HAR": json.dumps(har("mitmproxy", text=BODY.encode().decode("latin-1"))),
    "HAR as YAML": yaml.safe_dump(har("Polly.JS", text=BODY)),
    "nock": json.dumps([NOCK | {"response": BODY, "rawHeaders": SSE_TYPE}]),
    "nock, compressed": json.dumps([NOCK | {"response": [gzip.compress(BODY.encode()).hex()], "rawHeaders": ZIPPED}]),
    "WireMock": json.dumps({"mappings": [WIREMOCK]}),
    "Charles": json.dumps([CHARLES]),
    "SDK's log": f"{STAMP} Request options: { ({'url': '/x', 'json_data': REQUEST}) }\n{STAMP} {BODY.encode()}\n",
}


@pytest.mark.parametrize("name", RECORDED)
def test_another_recorders_file(name):
    (turn,), serious, _ = opened(RECORDED[name])
    assert (turn.prompt, turn.text, turn.status, serious) == ("Cold in Bodø?", TEXT, "done", [])


def test_flows_have_times_and_may_be_cut_short():
    (turn,), _, notes = opened(FLOW + FLOW[:-9])
    assert (turn.duration, turn.url) == (2, "https://host/v1/chat/completions")
    assert "only the first 1 of its flows" in notes


@pytest.mark.parametrize(("name", "text"), [("a.dat", TEXT), ("../b.dat", ""), ("link.dat", ""), (".env", "")])
def test_a_hars_attachment_is_read_only_from_its_own_folder(tmp_path, name, text):
    (folder := tmp_path / "run").mkdir()
    for path in (folder / "a.dat", folder / ".env", tmp_path / "b.dat"):
        path.write_text(BODY)
    (folder / "link.dat").symlink_to(tmp_path / "b.dat")
    (folder / "run.har").write_text(json.dumps(har("Playwright", _file=name)))
    (turn,), _, notes = opened(folder / "run.har")
    assert (turn.text, "beside the HAR" in notes) == (text, not text)


def test_a_pages_server_components_are_no_turn():
    page = har("Chrome", text='0:{"b":"build"}\n1:"text"\n')
    page["log"]["entries"][0]["response"]["headers"][0]["value"] = "text/x-component"
    assert opened(json.dumps(page))[0] == []


def lines_of(dialect):
    return b"".join(framed(dialect, STREAMS[dialect])).decode().splitlines()


def objects_of(dialect):
    return [each for each in STREAMS[dialect] if each != DONE]


LOGGERS = {
    "prefix": lambda dialect: [
        f"{STAMP} {line} id=7" if "{" in line else f"{STAMP} {line}" for line in lines_of(dialect)
    ],
    "colour": lambda dialect: [f"\x1b[36mweb-1 |\x1b[0m {line}" for line in lines_of(dialect)],
    "indented": lambda dialect: ["See:", *(f"    {line}" for line in lines_of(dialect))],
    "message of lines": lambda dialect: [f"{STAMP} {each.decode()}" for each in framed(dialect, STREAMS[dialect])],
    "docker": lambda dialect: [json.dumps({"log": f"data: {json.dumps(each)}\n"}) for each in objects_of(dialect)],
    "bytes": lambda dialect: [repr(each) for each in framed(dialect, STREAMS[dialect])],
    "packets": lambda dialect: [
        f"[09:00:01][INFO] Packet: {json.dumps(each, indent=2)}" for each in objects_of(dialect)
    ],
    "jq": lambda dialect: [json.dumps(each, indent=2) for each in objects_of(dialect)],
    "dicts": lambda dialect: map(repr, objects_of(dialect)),
}


@pytest.mark.parametrize("logger", LOGGERS)
@pytest.mark.parametrize("dialect", ["openai-chat", "anthropic", "openai-responses", "gemini", "ollama"])
def test_two_replies_in_a_log(dialect, logger):
    log = "\n".join(LOGGERS[logger](dialect)) + "\n"
    turns, serious, notes = opened(log + log.replace("c1", "c2").replace("g1", "g2"))
    read = [(turn.dialect, turn.status, turn.text, calls_of(turn.tool_calls)) for turn in turns]
    assert (read, serious) == ([(dialect, "done", "It is cold.", [("weather", OSLO)])] * 2, [])
    assert "ratatoskr run" in notes


def test_an_sdks_objects_printed_or_dumped():
    events = [construct_type(type_=RawMessageStreamEvent, value=each) for each in STREAMS["anthropic"]]
    for write in (repr, lambda each: each.model_dump_json(warnings=False)):
        (turn,), serious, _ = opened("".join(f"{write(each)}\n" for each in events))
        assert (turn.text, turn.status, serious) == ("It is cold.", "done", [])


def test_a_reply_that_goes_on_after_a_finish_stays_one_turn():
    events = [*CHAT[:-1], chunk(index=1, content="Or not"), chunk("stop", index=1), DONE]
    (turn,), _, _ = opened("".join(f"{STAMP} {each.decode()}" for each in framed("openai-chat", events)))
    assert (turn.text, turn.other_choices) == (TEXT, ["Or not"])


def test_an_event_that_a_logger_cut_short_is_named():
    lines = [f"{STAMP} chunk {json.dumps(each)}" for each in CHAT[:-1]]
    (turn,), _, notes = opened("\n".join([lines[0], lines[1][:-40], *lines[2:]]))
    assert (turn.text, "left out 1 value" in notes) == (" – 木", True)


def test_a_recording_with_broken_json_is_not_taken_for_a_reply():
    with pytest.raises(RatatoskrError, match="its JSON cannot be read"):
        opened(RECORDED["nock"][:-2])


def test_googles_sdk_dumps_in_snake_case():
    call = {"text": None, "function_call": {"name": "weather", "args": {"the_city": "Oslo"}}}
    last = {"candidates": [{"content": {"role": "model", "parts": [call]}, "finish_reason": "STOP"}]}
    first = {"candidates": [{"content": {"role": "model", "parts": [{"text": "Hm"}]}}]}
    (turn,), _, _ = opened("".join(json.dumps(each | {"usage_metadata": None}) + "\n" for each in (first, last)))
    assert (turn.status, calls_of(turn.tool_calls)) == ("done", [("weather", {"the_city": "Oslo"})])


@pytest.mark.parametrize(
    ("text", "words"),
    [("{\n  id: 'c1',\n  choices: [ [Object] ]\n}\n", "as a program printed them"), (f"{STAMP} started\n", "no event")],
)
def test_a_refusal_says_how_to_record_the_stream(text, words):
    with pytest.raises(RatatoskrError, match=f"{words}.*ratatoskr run"):
        opened(text)


def test_a_paste_without_blank_lines_is_read_and_reported():
    joined = BODY.replace("\n\n", "\n")
    (turn,), serious, _ = opened(joined)
    assert (turn.text, turn.status, serious) == (TEXT, "done", ["missing-blank-line"])
    (turn,), serious, _ = opened(f"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n{joined}")
    assert (turn.text, "missing-blank-line" in serious) == ("", True)


def test_ndjson_with_cr_line_ends():
    (turn,), serious, notes = opened("\r".join(lines_of("ollama")) + "\r")
    assert (turn.text, serious, "CR alone" in notes) == ("It is cold.", [], True)


def codex(kind, wrapper="response_item", **fields):
    return event(wrapper, payload=event(kind, **fields))


def claude(kind, *content, **fields):
    message = {"id": f"m{len(str(content))}", "role": kind, "content": list(content), **fields}
    return event(kind, sessionId="s", uuid=str(content), message=message)


COUNTS = {"input_tokens": 7, "output_tokens": 5}
COMMAND = event("mcp_tool_call", id="k", tool="weather", arguments=OSLO)
RELAYED = {
    "claude-code": [
        event("file-history-snapshot"),
        claude("user", event("text", text="Cold?")),
        claude("assistant", event("tool_use", id="k", name="weather", input=OSLO)),
        claude("user", event("tool_result", tool_use_id="k", content="4 °C")),
        event("stream_event", event=event("content_block_delta", delta=event("text_delta", text="It is"))),
        claude("assistant", event("text", text="It is cold."), usage=COUNTS),
    ],
    "codex-exec": [
        event("thread.started", thread_id="t"),
        event("item.started", item=COMMAND),
        event("item.completed", item=COMMAND | {"result": "4 °C"}),
        event("item.completed", item=event("agent_message", id="m", text="It is cold.")),
        event("turn.completed", usage=COUNTS),
    ],
    "codex-session": [
        codex("message", role="user", content=[event("input_text", text="<environment_context>")]),
        codex("user_message", "event_msg", message="Cold?"),
        codex("function_call", call_id="k", name="weather", arguments=json.dumps(OSLO)),
        codex("function_call_output", call_id="k", output="4 °C"),
        codex("agent_message", "event_msg", message="It is cold."),
        codex("message", role="assistant", content=[event("output_text", text="It is cold.")]),
        *[codex("token_count", "event_msg", info={"total_token_usage": COUNTS})] * 2,
    ],
}


@pytest.mark.parametrize("name", RELAYED)
def test_an_agents_events_that_a_server_relays(name):
    (turn,), serious, _ = opened("".join(f"data: {json.dumps(each)}\n\n" for each in RELAYED[name]))
    assert (turn.dialect, turn.status, turn.text, serious) == (name, "done", "It is cold.", [])
    assert [(call.name, call.arguments, call.result) for call in turn.tool_calls] == [("weather", OSLO, "4 °C")]
    assert (turn.prompt, turn.tokens.input, turn.tokens.output) == (None if "exec" in name else "Cold?", 7, 5)
