"""What holds for every dialect."""

import json
import runpy
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ratatoskr.dialects
from ratatoskr.dialects import builtin
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.openai_chat import reader as chat_reader
from ratatoskr.dialects.reader import UNREADABLE
from tests.dialects.samples import (
    DOCUMENTS,
    ODD_VALUES,
    OSLO,
    STREAMS,
    calls_of,
    event,
    framed,
    item_of,
    meaning,
    places,
    read,
    read_document,
    replaced,
    rpc,
)


def test_a_module_that_defines_a_dialect_is_built_in(tmp_path, monkeypatch):
    (tmp_path / "acorn.py").write_text(
        "from ratatoskr.plugins import Dialect, ReplyReader\nDIALECT = Dialect('acorn', bool, ReplyReader)"
    )
    monkeypatch.setattr(ratatoskr.dialects, "__path__", [*ratatoskr.dialects.__path__, str(tmp_path)])
    found = runpy.run_path(builtin.__file__, run_name=builtin.__name__)["DIALECTS"]
    del sys.modules["ratatoskr.dialects.acorn"]
    assert set(found) == {*DIALECTS, "acorn"}
    assert list(found)[-1] == "openai-chat"


@pytest.mark.parametrize("dialect", STREAMS)
def test_a_healthy_stream_is_assembled_with_no_finding(dialect):
    view, findings = read(dialect, STREAMS[dialect])
    assert (view.dialect, view.status, view.text, findings) == (dialect, "done", "It is cold.", [])
    if dialect not in ("mcp", "a2a"):
        assert (view.thinking, calls_of(view.tool_calls)) == ("Check it.", [("weather", OSLO)])
        assert (view.usage.input_tokens, view.usage.output_tokens) == (7, 5)


@pytest.mark.parametrize("dialect", DOCUMENTS)
def test_a_reply_that_did_not_stream_equals_its_streamed_twin(dialect):
    whole, findings = read_document(DOCUMENTS[dialect])
    assert meaning(whole) == meaning(read(dialect, STREAMS[dialect])[0])
    assert (whole.events, findings) == (0, [])


@pytest.mark.parametrize("dialect", STREAMS)
def test_a_stream_is_detected_from_wherever_it_starts(dialect):
    events = STREAMS[dialect]
    for start in range(max(len(events) - 1, 1)):
        assert read(dialect, events[start:])[0].dialect == dialect


@pytest.mark.parametrize("dialect", STREAMS)
def test_no_event_is_claimed_by_another_dialect(dialect):
    for each in [*STREAMS[dialect], DOCUMENTS.get(dialect)]:
        if isinstance(each, dict):
            assert {name for name, other in DIALECTS.items() if other.detects("", each)} <= {dialect}


@pytest.mark.parametrize("dialect", STREAMS)
def test_a_stream_that_stops_early_is_cut(dialect):
    assert read(dialect, STREAMS[dialect][:2])[0].status == "cut"


ERRORS = {
    "bedrock": {"throttlingException": {"message": "Boom"}},
    "gemini-interactions": {"event_type": "error", "error": {"code": "internal", "message": "Boom"}},
    "openai-chat": {"error": {"message": "Boom", "type": "server_error", "param": None, "code": None}},
    "anthropic": event("error", error=event("overloaded_error", message="Boom")),
    "openai-responses": event("error", code="server_error", message="Boom", sequence_number=2),
    "ollama": {"error": "Boom"},
    "gemini": {"error": {"code": 503, "message": "Boom", "status": "UNAVAILABLE"}},
    "ag-ui": event("RUN_ERROR", message="Boom"),
    "vercel-ai": event("error", errorText="Boom"),
    "mcp": rpc(error={"code": -32603, "message": "Boom"}),
    "a2a": rpc(error={"code": -32603, "message": "Boom"}),
}


@pytest.mark.parametrize("dialect", STREAMS)
@pytest.mark.parametrize("before", [0, 2])
def test_an_error_after_200_is_the_turns_error(dialect, before):
    view, findings = read(dialect, [*STREAMS[dialect][:before], ERRORS[dialect]])
    assert (view.status, view.error.message.removeprefix("throttlingException: "), findings) == ("error", "Boom", [])
    if before or dialect not in ("ollama", "gemini", "a2a"):  # their errors look like anyone's
        assert view.dialect == dialect


@pytest.mark.parametrize(
    "value",
    [
        {"question": "Tea?", "choices": ["yes", "no"]},
        {"choices": [{"text": "yes", "index": 0, "votes": 3}]},
        {"choices": []},
        {"candidates": [{"name": "Ash", "content": "a manifesto"}]},
        {"message": "copied", "done": False},
        {"response": "ok", "done": True},
        {"status": {"state": "running"}},
        {"kind": "task", "status": {"state": "open"}},
        {"message": {"text": "hello"}},
        {"result": {"status": {"state": "ok"}}},
        event("message", content="hello"),
        event("message_start", message={"text": "hello"}),
        event("message_delta", delta="hello"),
        event("start"),
        event("finish"),
        event("ping"),
        event("text-delta", textDelta="hello"),
        event("response.sent", to="a"),
        event("RUN_STARTED", job=3),
        {"jsonrpc": "2.0", "method": "eth_subscription", "params": {}},
        rpc("0x1b4"),
        rpc({"height": 3}),
    ],
    ids=json.dumps,
)
def test_other_peoples_streams_stay_generic(value):
    view, findings = read("", [value, value])
    assert (view.dialect, view.status, findings) == ("generic", "done", [])


@pytest.mark.parametrize("dialect", [name for name in STREAMS if name != "mcp"])
def test_a_surrogate_pair_split_across_deltas_is_rejoined(dialect):
    def split(each):
        text = json.dumps(each).replace("It is cold.", r"It is\ud83d\ude00")
        return json.loads(text.replace('"It is"', r'"It is\ud83d"').replace('" cold."', r'"\ude00"'))

    view, findings = read(dialect, map(split, STREAMS[dialect]))
    assert (view.text, findings) == ("It is😀", ["split-surrogate"])


def check_all_is_read(dialect, items, documents=()):
    """The guard is for plug-ins and bugs: our own readers never need it."""
    reader = DIALECTS[dialect].reader(None)
    facts = [fact for item in items for fact in reader.read(item)] + reader.close(True)
    facts += [fact for each in documents for fact in DIALECTS[dialect].reader(None).read_document(each)]
    assert [fact for fact in facts if UNREADABLE in getattr(fact, "evidence", "")] == []


@pytest.mark.parametrize("dialect", STREAMS)
def test_any_one_field_may_hold_anything(dialect):
    events = STREAMS[dialect]
    items = [item_of(dialect, each) for each in events]
    for at, each in enumerate(events):
        for path in places(each):
            for new in ODD_VALUES:
                changed = item_of(dialect, replaced(each, path, new))
                check_all_is_read(dialect, [*items[:at], changed, *items[at + 1 :]])


def test_the_shortcut_for_plain_chat_deltas_changes_nothing(monkeypatch):
    def facts_of(events):
        reader = DIALECTS["openai-chat"].reader(None)
        return [fact for each in events for fact in reader.read(item_of("openai-chat", each))] + reader.close(True)

    events = STREAMS["openai-chat"]
    variants = [events] + [
        [*events[:at], replaced(each, path, new), *events[at + 1 :]]
        for at, each in enumerate(events)
        for path in places(each)
        for new in ODD_VALUES
    ]
    assert chat_reader._plain_delta(events[3]) and chat_reader._plain_delta(events[5])
    with_the_shortcut = list(map(facts_of, variants))
    monkeypatch.setattr(chat_reader, "_plain_delta", lambda chunk: None)
    assert list(map(facts_of, variants)) == with_the_shortcut


def vocabulary(value):
    """The samples' own keys and strings, so that made-up JSON reaches deep into the readers."""
    if isinstance(value, dict):
        return {*value, *vocabulary(list(value.values()))}
    if isinstance(value, list):
        return {word for inner in value for word in vocabulary(inner)}
    return {value} if isinstance(value, str) else set()


WORDS = st.sampled_from(sorted(vocabulary([STREAMS, DOCUMENTS, ERRORS])))
ANY_JSON = st.recursive(
    st.sampled_from(ODD_VALUES[1:]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(ANY_JSON, min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_shuffled_and_mutated_events_never_raise(values, random):
    for name, sample in STREAMS.items():
        dialect, pool = DIALECTS[name], [*sample, ERRORS[name], DOCUMENTS.get(name, {})]
        events = [*sample[: random.randrange(len(sample))], *random.choices(pool, k=12)]
        for value in values:
            at = random.randrange(len(events))
            events[at] = replaced(events[at], random.choice(list(places(events[at]))), value)
        objects = [each for each in events if isinstance(each, dict)]
        for reader in [name, *DIALECTS.keys() - STREAMS.keys()]:  # a dialect with no sample gets everyone else's
            check_all_is_read(reader, [item_of(name, each) for each in events], objects)
        for each in objects:
            assert all(isinstance(other.detects("", each), bool) for other in DIALECTS.values())
        if dialect.history:
            json.dumps(dialect.history.reply_messages(objects))


@pytest.mark.parametrize("dialect", STREAMS)
def test_invalid_utf8_is_found_in_a_field_that_is_not_read(dialect):
    sent = [
        each.replace(b"{", b'{"z":"\xff",', 1) if b'" cold."' in each else each
        for each in framed(dialect, STREAMS[dialect])
    ]
    view, findings = read(dialect, sent)
    assert (view.text, findings) == ("It is cold.", ["invalid-utf8"])
