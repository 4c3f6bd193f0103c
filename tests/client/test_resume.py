import ast
import asyncio
import json
from contextlib import aclosing
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.client import resume, turn
from ratatoskr.client.backend import Backend
from ratatoskr.client.resume import _WORTH_RETRYING, CannotResume, ResumingEvents
from ratatoskr.core.wire.statuses import TEMPORARY
from tests.client.peer import CUT, HANG, NO_CONTENT, Peer, document, profile_from, said, stream, talk
from tests.support import SSE, sse

PROFILE = """
version = 1
turn = { route = "POST /turn", body = { q = "{prompt}" } }
resume = { route = "GET /again", attempts = 3 }
events.text = { event = "text", text = "/t" }
events.error = { event = "error" }
events.done = { event = "done" }
"""
QUICK = b"retry: 1\n\n"
DONE = sse({}, "done", "end")


def word(number, text=None):
    return sse({"t": text or f"w{number} "}, "text", number)


def resumed(tmp_path, first, *again):
    with Peer({"/turn": [first], "/again": again}) as peer:
        seen = talk(tmp_path, peer.url, PROFILE, ["hello"])
    assert len(peer.asked("/turn")) == 1
    (seen.turn,) = seen.turns
    seen.ids = [request.headers["last-event-id"] for request in peer.asked("/again")]
    seen.warnings = [note.text for note in seen.notes if note.level != "info"]
    return seen


@pytest.mark.parametrize("ending", [[CUT], []], ids=["cut", "closed-early"])
def test_a_broken_stream_continues_its_turn(tmp_path, ending):
    seen = resumed(tmp_path, stream(QUICK, word(1), word(2), *ending), stream(word(3), DONE))
    assert (seen.turn.status, seen.turn.text, seen.turn.streams) == ("done", "w1 w2 w3 ", [0, 1])
    assert seen.ids == ["2"]
    assert seen.streams[1].request.continues == 0
    assert "resuming after id 2" in said(seen, "reconnect")[0]


def test_an_event_cut_in_the_middle_is_asked_for_again(tmp_path):
    seen = resumed(tmp_path, stream(QUICK, word(1), word(2)[:-1], CUT), stream(word(2), DONE))
    assert (seen.ids, seen.turn.text, seen.result[0].events) == (["1"], "w1 w2 ", 3)
    assert seen.findings == ["unterminated-event"]


def test_a_server_that_starts_again_doubles_nothing(tmp_path):
    seen = resumed(
        tmp_path, stream(QUICK, word(1), word(2), CUT), stream(word(1), CUT), stream(word(1), word(2), word(3), DONE)
    )
    assert seen.ids == ["2", "2"]
    assert (seen.turn.text, seen.turn.repeated_events, seen.result[0].events) == ("w1 w2 w3 ", 3, 4)


def test_a_server_that_skips_events_is_reported(tmp_path):
    seen = resumed(tmp_path, stream(QUICK, word(1), word(2), word(3), CUT), stream(word(6), DONE))
    assert (seen.turn.text, seen.findings) == ("w1 w2 w3 w6 ", ["resume-misplaced"])


@pytest.mark.parametrize(
    ("reply", "status", "why"),
    [
        (document({"detail": "too old"}, 410), "error", "too old"),
        (NO_CONTENT, "cut", "no more"),
        (stream(b"<html>", content_type="text/html"), "cut", "not an event stream"),
    ],
)
def test_a_refusal_is_final(tmp_path, reply, status, why):
    seen = resumed(tmp_path, stream(QUICK, word(1), CUT), reply)
    assert (seen.ids, seen.turn.status, seen.turn.text) == (["1"], status, "w1 ")
    assert why in seen.warnings[0]


def test_a_server_that_is_restarting_is_tried_again(tmp_path):
    seen = resumed(tmp_path, stream(QUICK, word(1), CUT), document({}, 503), [CUT], stream(word(2), DONE))
    assert (seen.turn.status, seen.turn.text, seen.turn.error) == ("done", "w1 w2 ", None)


def test_reconnects_that_bring_nothing_are_bounded(tmp_path):
    seen = resumed(tmp_path, stream(QUICK, word(1), CUT), stream(word(1), b": ping\n\n"))
    assert (seen.ids, seen.turn.status) == (["1"] * 3, "cut")
    assert "gave up after 3" in seen.warnings[0]


def test_progress_renews_the_attempts(tmp_path):
    seen = resumed(tmp_path, stream(QUICK, word(1), CUT), *(stream(word(n), CUT) for n in range(2, 7)), stream(DONE))
    assert (seen.ids, seen.turn.status) == (list("123456"), "done")


def test_without_an_id_nothing_is_sent_again(tmp_path):
    seen = resumed(tmp_path, stream(word(None, "a"), CUT), stream(DONE))
    assert (seen.ids, seen.turn.status) == ([], "cut")
    assert "no event id" in seen.warnings[0]


@pytest.mark.parametrize("last", [DONE, sse({"message": "no"}, "error", 2)])
def test_a_turn_that_is_over_is_not_resumed(tmp_path, last):
    assert resumed(tmp_path, stream(QUICK, word(1), last, CUT), stream(DONE)).ids == []


def test_a_clean_close_is_the_end_where_no_event_is(tmp_path):
    with Peer({"/turn": [stream(QUICK, word(1), CUT)], "/again": [stream(word(2))]}) as peer:
        seen = talk(tmp_path, peer.url, PROFILE.replace('events.done = { event = "done" }', ""), ["hello"])
    assert (seen.turns[0].status, seen.turns[0].text, len(peer.asked("/again"))) == ("done", "w1 w2 ", 1)


def test_a_feed_that_stays_open_does_not_hold_the_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(turn, "LINGER_SECONDS", 0.01)
    seen = resumed(tmp_path, stream(QUICK, word(1), CUT), stream(DONE, HANG))
    assert (seen.turn.status, seen.streams[1].close.how) == ("done", "client-closed")


def test_an_id_may_be_any_text(tmp_path):
    seen = resumed(tmp_path, stream(QUICK, word("é 1/二"), CUT), stream(DONE))
    assert seen.ids[0].encode("latin-1").decode() == "é 1/二"


def test_no_timeout_kills_a_quiet_stream_unless_asked(tmp_path):
    assert Backend("http://127.0.0.1", profile_from(PROFILE)).client(None).timeout.read is None
    with Peer({"/turn": [stream(QUICK, word(1), HANG)], "/again": [stream(DONE)]}) as peer:
        seen = talk(tmp_path, peer.url, PROFILE, ["hello"], quiet=1)
    assert (seen.streams[0].close.how, seen.turns[0].status) == ("timeout", "done")


# The client on its own, with no sockets.


class Body(httpx.AsyncByteStream):
    def __init__(self, *pieces):
        self.pieces = pieces

    async def __aiter__(self):
        for piece in self.pieces:
            yield piece
        raise httpx.ReadError("cut")


def events_from(answer, delays=None, **options):
    """The data of each event up to `done`. `answer` takes a Last-Event-ID and gives a response."""

    async def reconnect(last_event_id):
        return answer(last_event_id)

    async def run():
        found = []
        client = ResumingEvents(
            reconnect, on_break=lambda why, delay: delays is None or delays.append(delay), **options
        )
        async with aclosing(client.read()) as events:
            async for event in events:
                if event.event == "done":
                    return found
                found.append(event.data)
        return None

    return asyncio.run(run())


def reply(*pieces, content_type=SSE):
    return httpx.Response(200, headers={"content-type": content_type}, stream=Body(*pieces))


@pytest.fixture
def no_waiting(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(resume.asyncio, "sleep", lambda seconds: sleep(0))


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", "é\u2028"]), st.booleans(), st.booleans()), max_size=8),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3)), max_size=4),
    st.sampled_from([b"\n", b"\r\n"]),
)
def test_any_cuts_and_replays_give_each_event_once(script, breaks, newline):
    frames = [b"retry: 0\nid: 0\n\n"]
    for number, (data, has_id, pings) in enumerate(script, 1):
        frames.append(sse(data, id=number if has_id else None) + b": ping\n\n" * pings)
    frames = [frame.replace(b"\n", newline) for frame in [*frames, DONE]]
    breaks = list(breaks)

    def answer(last_event_id):
        if not last_event_id:
            return reply(frames[0])
        fraction, replayed = breaks.pop() if breaks else (1, 0)
        start = max(int(last_event_id) + 1 - replayed, 0)
        while replayed and b"id:" not in frames[start]:
            start -= 1
        body = b"".join(frames[start:])
        return reply(body[: round(len(body) * fraction)])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resume, "_SHORTEST_BACK_OFF", 0)
        assert events_from(answer) == [data for data, _, _ in script]


@pytest.mark.parametrize(
    ("retry", "expected"),
    [
        (b"", [0.5, 1, 2, 4]),
        (b"retry: 2000\n\n", [2, 4, 8, 16]),
        (b"retry: 0\n\n", [0, 0.1, 0.2, 0.4]),
        (b"retry: -5\n\n", [0.5, 1, 2, 4]),
        (b"retry: " + b"9" * 400 + b"\n\n", [30] * 4),
    ],
    ids=["default", "server's", "zero", "negative", "huge"],
)
def test_the_back_off_starts_from_retry_and_is_capped(no_waiting, retry, expected):
    delays = []
    with pytest.raises(CannotResume, match="gave up"):
        events_from(lambda last: reply(retry, word(1)), delays, attempts=4)
    assert delays == expected


def test_retry_after_is_honoured(no_waiting):
    replies, delays = [reply(word(1)), httpx.Response(429, headers={"retry-after": "7"}), reply(DONE)], []
    events_from(lambda last: replies.pop(0), delays)
    assert delays == [0.5, 7]


def test_a_bom_a_charset_and_capitals_change_nothing():
    body = b"\xef\xbb\xbfdata: \xc3\xa9\n\n" + DONE
    assert events_from(lambda last: reply(body, content_type="Text/Event-Stream; charset=latin-1")) == ["é"]


def test_one_id_for_every_event_hides_none():
    found = events_from(lambda last: reply(word("turn", "la"), word("turn", "la"), DONE))
    assert [json.loads(data)["t"] for data in found] == ["la", "la"]


def test_the_file_can_be_copied_alone():
    tree = ast.parse(Path(resume.__file__).read_text())
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "ratatoskr" in node.module]


def test_it_retries_the_same_statuses_as_the_rest_of_the_client():
    """It cannot import them, because it is meant to be copied."""
    assert _WORTH_RETRYING == TEMPORARY
