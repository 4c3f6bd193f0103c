import json
import subprocess
import sys

import httpx
import msgspec
import pytest

import ratatoskr
from ratatoskr.core.records import Gap
from tests.support import chat_reply, exchange, run, saved


@pytest.fixture
def chat_file(tmp_path):
    asked = {"messages": [{"role": "user", "content": "trees?"}]}
    first = exchange(chat_reply("oak", " elm"), body=asked)
    return saved(tmp_path / "chat.sse.zst", [*first, *exchange(chat_reply("yew"), stream=1, start=1_000_000)])


def test_the_public_names():
    def public(name):
        return " ".join(member for member in dir(getattr(ratatoskr, name)) if not member.startswith("_"))

    assert {name: public(name) for name in ratatoskr.__all__ if name[0].isupper() and name != "RatatoskrError"} == {
        "ContextView": "changed_parameters dropped elements history kept_by_server parent shared_prefix turn",
        "FindingView": "advice cause caused_by code count event evidence message origin pointer severity source "
        "stream title turn turns versions",
        "ThreadView": "cost duration models parent prompt started thread tokens tool turns unpriced",
        "Event": "data event id n stream t",
        "ProgramView": "exception exit signal",
        "Proxy": "close path url",
        "ReceivedRequest": "body header headers json method path query",
        "Recording": "body close context events findings losses output program threads turns",
        "Stub": "close hold problems release requests unused url url_for wait_for_hold warnings",
        "ToolCallView": "arguments arguments_raw failed id name result",
        "TurnView": "caller citations cost dialect duration error events finish_reason forwarded inbound model "
        "other_choices parent phases plain_http prompt refusal repeated_events site started status "
        "streams test text thinking thread tokens tool_calls turn url usage vendor_tool_calls why_unpriced",
    }
    others = [name for name in ratatoskr.__all__ if not name[0].isupper() and getattr(ratatoskr, name)]
    assert others == ["__version__", "open_recording", "start_proxy", "start_stub"]
    assert not hasattr(ratatoskr, "Indexer")


def test_only_what_is_used_is_imported():
    script = (
        "import sys, ratatoskr; print([name for name in sys.modules if name.startswith('ratatoskr.')]);"
        "ratatoskr.open_recording; print(sorted({'asyncio', 'httpx', 'textual', 'typer', 'pytest'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"[]\n[]\n"


def test_turns_at_a_position(chat_file):
    with ratatoskr.open_recording(str(chat_file)) as recording:
        views = {
            at: [(turn.text, turn.status) for turn in recording.turns(at)] for at in (None, 0, 1, "45ms", "turn:0")
        }
        assert recording.turns()[0].prompt == "trees?"
        assert (recording.body(1), recording.losses) == (b"".join(chat_reply("yew")), [])
        with pytest.raises(ratatoskr.RatatoskrError, match="there is no event 99"):
            recording.turns(99)
        with pytest.raises(ratatoskr.RatatoskrError, match="no stream 2"):
            recording.body(2)
    assert views == {
        None: [("oak elm", "done"), ("yew", "done")],
        0: [("", "streaming")],
        1: [("oak", "streaming")],
        "45ms": [("oak elm", "streaming")],
        "turn:0": [("oak elm", "done")],
    }


def test_events_of_a_saved_body_are_those_that_the_command_prints(tmp_path):
    path = tmp_path / "body.txt"
    path.write_bytes(
        b"\xef\xbb\xbfid: 7\nevent: leaf\ndata: a\r\ndata: b\n\n: hi\n\ndata: \xff\n\nid: 9\n\ndata\n\ndata: cut"
    )
    printed = [json.loads(line) for line in run("events", path).stdout.splitlines()]
    with ratatoskr.open_recording(path) as recording:
        path.unlink()
        pairs = list(zip(recording.events(), recording.events(), strict=True))
    assert [msgspec.to_builtins(pair) for pair in pairs] == [(event, event) for event in printed]
    assert [event.id for event, _ in pairs] == ["7", "7", "9"]


def test_losses_and_unreadable_files_are_told(tmp_path):
    path = saved(tmp_path / "gap.sse.zst", [*exchange([b"data: 1\n\n"], how=None), Gap(1, 0, 5, "the disk was full")])
    with ratatoskr.open_recording(path) as recording:
        assert recording.losses == ["5 bytes of stream 0 are lost: the disk was full"]
    with pytest.raises(ratatoskr.RatatoskrError, match="No such file"):
        ratatoskr.open_recording(tmp_path / "missing")
    with pytest.raises(ratatoskr.RatatoskrError, match="elvish"):
        ratatoskr.open_recording(path, dialect="elvish")


def test_a_proxy_records_what_a_stub_plays(chat_file, tmp_path):
    with (
        ratatoskr.start_stub(chat_file, speed=0) as stub,
        ratatoskr.start_proxy(f"{stub.url}/v1", tmp_path / "again.sse.zst", faults="drop@1,request=0") as proxy,
        httpx.Client(base_url=proxy.url) as client,
    ):
        statuses = [client.post("/chat/completions?a=1", json={"n": n}).status_code for n in range(3)]
    assert (statuses[:2], statuses[2] >= 400, len(stub.problems)) == ([200, 200], True, 1)
    request = stub.requests[1]
    assert (request.method, request.path, request.query) == ("POST", "/v1/chat/completions", "a=1")
    assert (request.json, request.header("Content-Type")) == ({"n": 1}, "application/json")
    with ratatoskr.open_recording(proxy.path) as recording:
        assert [turn.text for turn in recording.turns()] == [" elm", "yew", ""]
