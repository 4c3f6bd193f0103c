import json
from pathlib import Path

import pytest
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame, Opcode

from ratatoskr import open_recording
from ratatoskr.core.records import Sent
from ratatoskr.core.wire.websocket import close_message, data_message
from ratatoskr.recording.reader import RecordingReader
from tests.server.proxy.rig import GET, body, ending, notes, relay, stored
from tests.sockets import response

HEADERS = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
UPGRADE = GET[:-2] + HEADERS + b"\r\n"
ACCEPTED = b"HTTP/1.1 101 \r\n%bSec-WebSocket-Extensions: permessage-deflate\r\n\r\n" % HEADERS
KEY = "sk-Qw7Zr9Lm2Kp4Vb8Nc6Hd3Jf5Tg1"


@pytest.fixture
def pair(proxy, sockets):
    client, server = sockets.open(proxy.url, UPGRADE)
    relay(server, client, ACCEPTED)
    return client, server


def talk(pair, messages):
    """Each message goes deflated, in two fragments with a ping between them, and split across reads."""
    deflate = {way: [PerMessageDeflate(False, False, 15, 15)] for way in "<>"}
    for way, value in messages:
        text = json.dumps(value, indent=1).encode()
        frames = [Frame(Opcode.TEXT, text[:9], fin=False), Frame(Opcode.PING, b""), Frame(Opcode.CONT, text[9:])]
        data = b"".join(frame.serialize(mask=way == ">", extensions=deflate[way]) for frame in frames)
        for part in (data[:3], data[3:]):
            relay(*(pair if way == ">" else pair[::-1]), part)


def read(path):
    with open_recording(path) as recording:
        return [(t.text, t.status) for t in recording.turns()], [each.code for each in recording.findings()]


def test_both_sides_are_stored_inflated_before_they_are_relayed(proxy, pair):
    talk(pair, messages := response("A tree?", "Oak.", metadata={"api_key": KEY}))
    assert body(proxy.path, 1) == b"".join(json.dumps(value, indent=1).encode() for _, value in messages[1:])
    assert json.loads(stored(proxy.path, Sent)[0].data)["metadata"] == {"api_key": "[masked-1]"}
    pair[0].close()
    ending(proxy.path)
    proxy.close()
    assert read(proxy.path) == ([("Oak.", "done")], []) and KEY not in str(stored(proxy.path, object))


@pytest.mark.parametrize(
    ("last", "codes", "unread", "reasons"),
    [
        (b"\x81\x05ab", ["connection-lost"], b"\x81\x05ab", []),
        (close_message(1011, "Overloaded").encoded(), ["socket-closed", "connection-lost"], b"", ["Overloaded"]),
    ],
)
def test_a_socket_that_ends_in_a_turn_cuts_it(proxy, pair, last, codes, unread, reasons):
    talk(pair, response("A tree?", "Oak.")[:-1])
    relay(*pair[::-1], last)
    pair[1].close()
    ending(proxy.path)
    assert read(proxy.path) == ([("Oak.", "cut")], codes)
    assert (body(proxy.path), notes(proxy.path, "socket-closed")) == (unread, reasons)


@pytest.mark.parametrize(("status", "found"), [(401, ([("", "error")], ["http-error"])), (426, ([], []))])
def test_a_refused_upgrade_is_an_error_unless_it_only_asks_for_http(proxy, sockets, status, found):
    relay(*sockets.open(proxy.url, UPGRADE)[::-1], b"HTTP/1.1 %d \r\nContent-Length: 0\r\n\r\n" % status)
    assert read(proxy.path) == found


def test_a_real_file_of_format_1_1_opens():
    # `run` wrote it, from the OpenAI Agents SDK on WebSockets and an MCP server on stdio. Never make it again.
    path = Path(__file__).parents[2] / "recording" / "version-1.1-sockets.sse.zst"
    with RecordingReader.open(path) as reader, open_recording(path) as recording:
        assert reader.version == (1, 1) and recording.findings() == []
        assert {(t.dialect, t.status) for t in recording.turns()} == {("openai-responses", "done"), ("mcp", "done")}


def test_a_fault_cuts_a_socket_after_a_message(start, sockets):
    client, server = pair = sockets.open((proxy := start(faults=["cut@1"])).url, UPGRADE)
    relay(server, client, ACCEPTED)
    request, *events = response("A tree?", "Oak.")
    talk(pair, [request])
    frames = [data_message(json.dumps(value).encode(), False).encoded() for _, value in events]
    server.send(b"".join(frames))
    assert client.rest() == b"".join(frames[:2])
    ending(proxy.path)
    with open_recording(proxy.path) as recording:
        assert [(each.code, "on purpose" in each.cause) for each in recording.findings()] == [("connection-lost", True)]
