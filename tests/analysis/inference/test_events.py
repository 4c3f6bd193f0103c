"""What `profile new` makes of replies alone."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.analysis.inference.drafting import UNSURE, draft_profile
from ratatoskr.analysis.inference.events import infer_events
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects import facts
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.profiles.loading import parse_profile
from tests.share.export.support import command
from tests.support import exchange, saved, sse, timeline_of

WORDS = ["The ", "root ", "goes ", "deep."]
TEXT = "".join(WORDS)
SAID = [("crumb", {"bit": word}) for word in WORDS]


def rules_for(*replies, cancels=()):
    rules = {}
    for guess in infer_events(list(replies), range(len(replies)), cancels):
        rules.setdefault(guess.key, []).append(guess.fields)
    return rules


def inferred(records):
    with timeline_of(records) as timeline:
        return draft_profile(timeline, "mine")


def reread(tmp_path, chunks, later=None, **options):
    """The profile's text, and the turn that it reads from the same reply or a `later` one."""
    (tmp_path / "mine.toml").write_text(source := inferred(exchange(chunks, **options)))
    with timeline_of(exchange(later or chunks, **options), profile=str(tmp_path / "mine.toml")) as timeline:
        return source, timeline.view()[0]


@pytest.mark.parametrize("name", ["anthropic", "gemini", "openai-chat", "openai-responses"])
def test_a_vendor_that_it_is_not_told_of(tmp_path, name):
    def reply(words, feet):
        writer, pieces = DIALECTS[name].speaker({"model": "elm"}), ['{"feet"', f": {feet}}}"]
        call = [facts.ToolStart("0", "call_12345", "dig"), *(facts.ToolArguments("0", one) for one in pieces)]
        said = [*map(facts.Thinking, ["Let ", "me see."]), *map(facts.Text, words), *call, facts.ToolEnd("0")]
        frames = [frame for fact in [*said, facts.Usage(3, 4), facts.End()] for frame in writer.say(fact)]
        return [sse(frame.data, frame.name or None) for frame in frames]

    _, turn = reread(tmp_path, reply(WORDS, 1), reply(["Other ", "words"], 2))
    assert (turn.text, turn.thinking, turn.status) == ("Other words", "Let me see.", "done")
    assert [(call.name, call.arguments) for call in turn.tool_calls] == [("dig", {"feet": 2})]
    assert (turn.usage.input_tokens, turn.usage.output_tokens) == (3, 4)


def test_names_that_say_nothing(tmp_path):
    def event(name, **fields):
        return sse({"q": "zz_81f3c2aa", **fields}, name)

    source, turn = reread(
        tmp_path,
        [
            event("e0"),
            *(event("e1", a=word) for word in ("First ", "I ", "must ", "dig ", "a ", "little.")),
            event("e2", b="k_0a1b2c3d", c="dig", d={"feet": 3}),
            event("e3", b="k_0a1b2c3d", f={"soil": "clay"}),
            *(event("e4", g=word) for word in WORDS),
            event("e5"),
        ],
    )
    assert (turn.thinking, turn.text, turn.status) == ("First I must dig a little.", TEXT, "done")
    assert [(c.name, c.arguments, c.result) for c in turn.tool_calls] == [("dig", {"feet": 3}, {"soil": "clay"})]
    assert f"{UNSURE}two fields stream prose" in source
    assert f"{UNSURE}it may have come last by chance" in source


@pytest.mark.parametrize("ref", ["g1", 1, "call_00001"])
def test_a_call_whose_id_is_short_or_is_used_again_in_each_reply(ref):
    reply = [
        ("use", {"ref": ref, "gadget": "dig", "with": {"feet": 3}}),
        ("back", {"ref": ref, "got": {"soil": "clay"}}),
        *SAID,
        ("bye", {}),
    ]
    rules = rules_for(reply, reply)
    assert rules["events.tool_start"] == [{"event": "use", "name": "/gadget", "id": "/ref", "arguments": "/with"}]
    assert rules["events.tool_result"] == [{"event": "back", "id": "/ref", "result": "/got"}]


def test_an_id_on_the_first_and_the_last_event_makes_no_call():
    reply = [("hello", {"id": 1, "voice": "elm", "settings": {"heat": 1}}), *SAID, ("bye", {"id": 1})]
    assert "events.tool_start" not in rules_for(reply)


def test_an_ending_that_explains_itself_is_an_error_whatever_its_name():
    failing = [("oops", {"why": "the spade broke"})]
    rules = rules_for([*SAID, ("bye", {})], failing)
    assert rules["events.error"] == [{"event": "oops", "message": "/why"}]
    assert rules["events.done"] == [{"event": "bye"}]
    assert "events.error" not in rules_for([*SAID, ("bye", {})], failing, cancels=[1])
    assert "events.error" not in rules_for([*SAID, ("bye", {"why": "all is said"})])


def test_an_ignored_event_is_described_by_its_fields_and_not_their_values():
    source = inferred(exchange([sse({"seat": "private"}, "hello"), *(sse(value, name) for name, value in SAID)]))
    assert "hello has /seat" in source
    assert "private" not in source


SHAPES = {
    "plain text": [*(sse(word) for word in WORDS), sse("[DONE]")],
    "JSON strings": [sse(json.dumps(word), "bit") for word in WORDS],
    "so far": [sse({"state": {"body": "".join(WORDS[:n])}}) for n in range(1, 5)],
    "then whole": [*(sse({"v": word, "more": True}) for word in WORDS), sse({"v": TEXT, "more": False})],
    "lists": [sse([{"role": "tool", "v": "a long result"}]), *(sse([{"role": "bot", "v": word}]) for word in WORDS)],
    "beside progress": [
        sse({"op": op, "v": v}) for word in WORDS for op, v in (("status", f"Step {word}."), ("add", word))
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_text_in_any_shape(tmp_path, shape):
    _, turn = reread(tmp_path, SHAPES[shape])
    assert (turn.text, turn.thinking, turn.status) == (TEXT, "", "done")


def test_a_flag_ends_a_reply_so_one_without_it_is_cut(tmp_path):
    lines = [json.dumps({"piece": word, "last": word == WORDS[-1]}).encode() + b"\n" for word in WORDS]
    assert reread(tmp_path, lines, content_type="application/x-ndjson")[1].status == "done"
    assert reread(tmp_path, lines, lines[:-1], content_type="application/x-ndjson")[1].status == "cut"


def test_an_error_that_was_never_seen_is_named_after_the_ending_that_was(tmp_path):
    words = [sse({"v": word}, "JobWords") for word in WORDS]
    _, turn = reread(tmp_path, [*words, sse({}, "JobDone")], [*words, sse({"message": "no spade"}, "JobFailed")])
    assert (turn.status, turn.error.message) == ("error", "no spade")


def test_a_refusal_is_nothing_to_learn_from():
    with pytest.raises(RatatoskrError, match="no successful reply"):
        inferred(exchange([b"{}"], status=500, content_type="application/json"))


def test_a_generic_turn_suggests_the_command_which_never_overwrites(tmp_path):
    path, out = saved(tmp_path / "r.sse.zst", exchange(SHAPES["so far"])), tmp_path / "mine.toml"
    assert "profile new --from" in command("show", path).stderr
    assert "read, but not talk" in command("profile", "new", "--from", path, "-o", out).stderr
    assert TEXT in command("show", path, "--profile", out).stdout
    with pytest.raises(RatatoskrError, match="exists"):
        command("profile", "new", "--from", path, "-o", out)


KEYS = st.sampled_from(["text", "type", "id", "name", "args", "error", "done", "index", "tool", "*", "a/b", "", '"\n'])
LEAVES = st.sampled_from(
    [None, True, 0, 1.5, "", "a b", "{", "{}", "{x}", "call_12345", "dig", "\x1b[2J\n# x", "\ud800"]
)
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4), max_leaves=8
)


@given(st.lists(st.tuples(st.sampled_from([None, "text", "tool", "error", "a*["]), JSON), min_size=1, max_size=6), JSON)
def test_any_traffic_gives_a_sound_profile(events, body):
    source = inferred(exchange([sse(json.dumps(value), name) for name, value in events], body=body))
    assert parse_profile(source, "mine.toml", "mine.toml").events
    assert all(line.isprintable() for line in source.split("\n"))
