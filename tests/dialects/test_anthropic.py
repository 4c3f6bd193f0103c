import pytest

from ratatoskr.dialects.anthropic import unchained


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def continuing(previous, text):
    thread = {"type": "continue", "previous_message_id": previous}
    return {"model": "m", "thread": thread, "messages": [said("user", text)]}


FIRST = {"thread": {"type": "create"}, "system": "Be brief.", "tools": [], "messages": [said("user", "A tree?")]}
STREAMED = [
    {"type": "message_start", "message": {"id": "msg_2", "content": []}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Elm."}},
    {"type": "content_block_stop", "index": 0},
]
EARLIER = [
    (continuing("msg_1", "Another?"), STREAMED),
    (FIRST, [{"type": "message", "id": "msg_1", **said("assistant", "Oak.")}]),
]


def test_a_request_that_continues_replayed_turns_starts_a_new_thread_with_their_history():
    history = [said("assistant", "Oak."), said("user", "Another?"), said("assistant", "Elm."), said("user", "More?")]
    expected = FIRST | {"model": "m", "messages": FIRST["messages"] + history}
    assert unchained(continuing("msg_2", "More?"), EARLIER) == expected


@pytest.mark.parametrize("sent", [FIRST, continuing("msg_of_a_live_turn", "More?")])
def test_any_other_request_is_left_as_it_is(sent):
    assert unchained(sent, EARLIER) is sent
