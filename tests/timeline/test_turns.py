import json

import pytest

from ratatoskr.analysis.timing.markers import markers
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Close, Gap, Request
from ratatoskr.timeline.describe import turn_summary
from ratatoskr.timeline.places import resolve
from tests.support import chat, chat_reply, exchange, sse, timeline_of, view_of

PARTIAL = chat_reply("Oak", " and elm")[:-2]


def numbered(*pairs):
    return [f"id: {number}\n".encode() + chat(content=word) for number, word in pairs]


def codes(timeline):
    return [observed.finding.code for observed in timeline.observed if observed.finding.code != "missing-role"]


@pytest.mark.parametrize(
    ("chunks", "options", "status"),
    [
        (chat_reply("hi"), {}, "done"),
        (chat_reply("hi"), {"how": "cut"}, "done"),
        (chat_reply("hi"), {"status": 500}, "error"),
        ([*PARTIAL, sse({"error": {"message": "no"}}), sse("[DONE]")], {}, "error"),
        (PARTIAL, {}, "cut"),
        ([b"".join(chat_reply("hi")).rstrip()], {"how": "unknown"}, "done"),
        (PARTIAL, {"how": "timeout"}, "cut"),
        (PARTIAL, {"how": "client-closed"}, "cancelled"),
        ([sse("tick")], {}, "done"),
        ([sse("tick")], {"how": "cut"}, "cut"),
        ([sse("tick"), b"data: to"], {"how": "unknown"}, "cut"),
        ([], {}, "done"),
        ([b'{"ok": true}'], {"content_type": "application/json"}, "done"),
        ([b'{"ok": tr'], {"content_type": "application/json", "how": "cut"}, "cut"),
    ],
)
def test_status(chunks, options, status):
    assert view_of(chunks, **options).status == status


def test_a_turn_streams_until_its_terminal_event():
    with timeline_of(exchange(chat_reply("hi"))) as timeline:
        statuses = [timeline.view(at)[0].status for at in range(len(timeline))]
    assert statuses == ["streaming"] * 5 + ["done"] * 2


def test_a_refused_request_shows_its_body():
    body = {"error": {"message": "Incorrect API key"}}
    turn = view_of([json.dumps(body).encode()], status=401, content_type="application/json")
    assert (turn.error.message, turn.error.raw, turn.events) == ("HTTP 401: Incorrect API key", body, 0)


def test_a_request_that_reached_nobody_says_why():
    records = [Request(0, 0, "GET", "http://127.0.0.1:9/"), Close(5, 0, "error", "connection refused")]
    with timeline_of(records) as timeline:
        assert timeline.view()[0].error.message == "connection refused"


def test_a_malformed_event_is_counted_reported_and_skipped():
    chunks = chat_reply("a", "b")
    with timeline_of(exchange([*chunks[:2], b"data: {oops\n\n", *chunks[2:]])) as timeline:
        assert (timeline.view()[0].text, timeline.view()[0].events, codes(timeline)) == ("ab", 6, ["invalid-json"])


def test_an_unterminated_event_is_shown_but_gets_no_number_and_no_facts():
    with timeline_of(exchange([*PARTIAL, chat(content="!").rstrip()])) as timeline:
        entry = timeline.entry(timeline.last - 1)
        assert (entry.n, b'"!"' in entry.item.data) == (None, True)
        assert (timeline.view()[0].text, codes(timeline)) == ("Oak and elm", ["unterminated-event"])


def test_only_an_event_whose_own_id_and_data_both_repeat_is_left_out():
    chunks = [*numbered((1, "a"), (2, "b"), (2, "b"), (2, "c"), ("z", "d"), (1, "a")), chat(content="e") * 2]
    turn = view_of(chunks)
    assert (turn.text, turn.repeated_events, turn.events) == ("abcdee", 2, 8)


@pytest.mark.parametrize(("ids", "found"), [((1, 2, 3, 5), ["id-gap"]), ((10, 20, 30, 50), []), ((8, 9, 10, 11), [])])
def test_a_gap_counts_only_in_ids_that_were_consecutive(ids, found):
    with timeline_of(exchange(numbered(*((number, "x") for number in ids)))) as timeline:
        assert codes(timeline) == found


@pytest.mark.parametrize("link", [{"continues": 0}, {"headers": [("Last-Event-ID", "2")]}])
def test_a_resume_continues_its_turn(link):
    first = exchange([*numbered((1, "a"), (2, "b")), b'id: 3\ndata: {"ch'], how="cut")
    second = exchange([*numbered((2, "b"), (3, "c")), sse("[DONE]")], stream=1, start=10**6, **link)
    with timeline_of(first + second) as timeline:
        (turn,) = timeline.view()
        assert (turn.streams, turn.text, turn.status) == ([0, 1], "abc", "done")
        assert timeline.view(timeline.streams[0].close_position)[0].status == "cut"


def test_a_resume_that_first_fails_can_still_finish_the_turn():
    records = [
        *exchange(numbered((1, "a")), how="cut"),
        *exchange([b"busy"], stream=1, status=503, content_type="text/plain", continues=0),
        *exchange([*numbered((2, "b")), sse("[DONE]")], stream=2, continues=1),
    ]
    with timeline_of(records) as timeline:
        assert timeline.view(timeline.streams[1].close_position)[0].error.message == "HTTP 503: busy"
        assert [(turn.text, turn.status, turn.error) for turn in timeline.view()] == [("ab", "done", None)]


def test_an_id_from_another_session_starts_its_own_turn():
    first = exchange(numbered((1, "a")), headers=[("mcp-session-id", "one")], how="cut")
    second = exchange([], stream=1, headers=[("mcp-session-id", "two"), ("last-event-id", "1")])
    with timeline_of(first + second) as timeline:
        assert len(timeline.turns) == 2


def test_bytes_on_either_side_of_a_gap_are_never_joined():
    one, two = chat(content="one"), chat(content="two")
    head, close = exchange(PARTIAL, how=None), Close(10**6, 0, "complete")
    torn = [Chunk(1, 0, one[:40]), Gap(2, 0, len(one), "disk full"), Chunk(3, 0, two[40:] + chat(content="!"))]
    with timeline_of([*head, *torn, close]) as timeline:
        assert timeline.view()[0].text == "Oak and elm!"
        assert timeline.entry(timeline.events[-1]).item.data in chat(content="!")


def test_an_event_arrives_with_its_last_byte():
    event = sse("x")
    with timeline_of(exchange([event[:3], event[3:] + event, event])) as timeline:
        assert [timeline.time(at) for at in timeline.events] == [30_000, 30_000, 40_000]
        assert timeline.streams[0].splits(0, len(event)) == [(3, 30_000)]


def test_side_channels_are_numbered_with_the_events_but_are_no_turns():
    with timeline_of(exchange([sse("up")], role="admin") + exchange(chat_reply("hi"), stream=1)) as timeline:
        assert (len(timeline.turns), len(timeline.events), list(timeline.channels["admin"])) == (1, 5, [2])


def test_an_agent_that_resends_its_history_shows_only_what_is_new():
    call = {"id": "call_1", "type": "function", "function": {"name": "dig", "arguments": "{}"}}
    first = [{"role": "user", "content": "Find a nut"}]
    second = [
        *first,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "acorn"},
    ]
    records = [
        *exchange(
            [chat(role="assistant", tool_calls=[{"index": 0, **call}]), chat("tool_calls")], body={"messages": first}
        ),
        *exchange(chat_reply("Got it"), stream=1, start=500_000, body={"messages": second}),
        *exchange(chat_reply("Again"), stream=2, start=900_000, body={"messages": second}),
    ]
    with timeline_of(records) as timeline:
        assert [
            ([message.role for message in turn.request.new_messages], bool(turn.repeats)) for turn in timeline.turns
        ] == [
            (["user"], False),
            (["tool"], False),
            (["tool"], True),
        ]
        assert timeline.view()[0].tool_calls[0].result == "acorn"
        assert timeline.view(timeline.turns[1].position - 1)[0].tool_calls[0].result is None
        assert timeline.duration(timeline.turns[0].calls()[0], timeline.last) == 480_000


@pytest.mark.parametrize(
    ("place", "texts"),
    [("1", ["a"]), ("0.045s", ["ab"]), ("35ms", ["a"]), ("turn:0", ["ab"]), ("TURN 1", ["ab", "c"]), ("start", [""])],
)
def test_places(place, texts):
    with timeline_of(exchange(chat_reply("a", "b")) + exchange(chat_reply("c"), stream=1, start=10**6)) as timeline:
        assert [turn.text for turn in timeline.view(resolve(timeline, place))] == texts


@pytest.mark.parametrize(
    ("place", "words"),
    [("9", "events run from 0 to 0"), ("turn:1", "no turn 1"), ("soon", "is not a place"), ("1s", "not recorded")],
)
def test_a_place_that_is_not_there_says_what_is(place, words):
    records = [Request(None, 0), Chunk(None, 0, sse("x")), Close(None, 0, "unknown")]
    with timeline_of(records) as timeline, pytest.raises(RatatoskrError, match=words):
        resolve(timeline, place)


def test_a_resume_does_not_change_what_was_said_at_the_cut():
    events = [sse({"phase": "Streaming"}, "worker_phase"), sse({"content": "a"}, "text")]
    cut = list(exchange(events, how="cut"))
    resume = list(exchange([sse({}, "done")], stream=1, start=10**6, continues=0))
    said = []
    for records in (cut, cut + resume):
        with timeline_of(records) as timeline:
            turn = timeline.turns[0]
            at = turn.first_stream.close_position
            said.append((turn_summary(timeline, turn, at), markers(timeline, turn, at).phases))
    assert said[0][0][0] == "cut off"
    assert len(said[0][1]) == 1
    assert said[1] == said[0]
