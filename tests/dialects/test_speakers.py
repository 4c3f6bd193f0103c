import pytest

from ratatoskr.dialects import facts
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.facts import End, Error, Finish, Text, Thinking, ToolArguments, ToolEnd, ToolStart
from tests.dialects.samples import OSLO, calls_of, framed, meaning, read, read_document
from tests.support import sse

SPEAKING = [name for name, dialect in DIALECTS.items() if dialect.speaker]
REPLY = [
    Thinking("Check"),
    Thinking(" it."),
    Text("It is"),
    Text(" cold."),
    ToolStart("a", name="weather"),
    ToolStart("s", "s1", "search", vendor=True),
    ToolArguments("s", "{}"),
    ToolArguments("a", '{"city":'),
    ToolStart("b", "k2"),
    ToolStart("b", name="tide"),
    ToolArguments("a", '"Oslo"}'),
    ToolEnd("a"),
    facts.Usage(7, 5),
    End(),
]


def spoken(dialect, said, **request):
    """The frames, and the document that says the same."""
    writer = DIALECTS[dialect].speaker({"model": "elm", **request})
    frames = [frame for fact in said for frame in writer.say(fact)]
    return frames, writer.document()


def body_of(dialect, frames):
    if dialect == "ollama":
        return framed(dialect, [frame.data for frame in frames])
    return [sse(frame.data, frame.name or None) for frame in frames]


def heard(dialect, said, **request):
    frames, document = spoken(dialect, said, **request)
    view, findings = read(dialect, body_of(dialect, frames))
    assert findings == []
    return view, read_document(document)[0]


def test_which_dialects_speak():
    assert set(SPEAKING) == {"openai-chat", "openai-responses", "anthropic", "ollama", "gemini"}


@pytest.mark.parametrize("dialect", SPEAKING)
def test_what_is_said_reads_back_the_same(dialect):
    view, whole = heard(dialect, REPLY)
    assert (view.dialect, view.status, view.model) == (dialect, "done", "elm")
    assert (view.thinking, view.text) == ("Check it.", "It is cold.")
    assert (calls_of(view.tool_calls), view.tool_calls[1].id) == ([("weather", OSLO), ("tide", {})], "k2")
    assert (view.usage.input_tokens, view.usage.output_tokens) == (7, 5)
    assert meaning(whole) == meaning(view)


@pytest.mark.parametrize(
    ("dialect", "words"),
    [
        ("openai-chat", ["stop", "length", "tool_calls"]),
        ("anthropic", ["end_turn", "max_tokens", "tool_use"]),
        ("openai-responses", ["completed", "max_output_tokens", "completed"]),
        ("ollama", ["stop", "length", "stop"]),
        ("gemini", ["STOP", "MAX_TOKENS", "STOP"]),
    ],
)
def test_finish_reasons_are_said_in_the_dialects_own_words(dialect, words):
    replies = [[], [Text("It"), Finish("MAX_TOKENS")], [ToolStart("a", name="tide"), Finish("STOP")]]
    assert [heard(dialect, [*said, End()])[0].finish_reason for said in replies] == words


@pytest.mark.parametrize("dialect", SPEAKING)
def test_an_error_closes_the_reply(dialect):
    view, whole = heard(dialect, [Text("It"), Error("Boom"), Text(" is"), End()])
    assert (view.text, view.error.message, whole.error.message) == ("It", "Boom", "Boom")


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses"])
def test_a_refusal(dialect):
    assert [(view.text, view.refusal) for view in heard(dialect, [facts.Refusal("No"), End()])] == [("", "No")] * 2


@pytest.mark.parametrize("asked", [True, False])
def test_chat_sends_empty_choices_only_to_a_client_that_asked_for_usage(asked):
    frames, _ = spoken("openai-chat", REPLY, stream_options={"include_usage": asked})
    assert (frames[-2].data["choices"] == [], frames[-2].data["usage"]["total_tokens"]) == (asked, 12)


def test_ollama_answers_a_prompt_as_generate_does():
    frames, document = spoken("ollama", [Text("Yes"), End()], prompt="Cold?")
    assert (frames[0].data["response"], document["response"]) == ("Yes", "Yes")


def test_each_turn_of_a_conversation_gets_its_own_call_ids():
    ids = [heard("openai-chat", REPLY, messages=[text])[0].tool_calls[0].id for text in ("one", "one", "two")]
    assert ids[0] == ids[1] != ids[2]
