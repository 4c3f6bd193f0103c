"""Take each field out of a healthy stream: whatever makes the vendor's own SDK raise must be a finding."""

from contextlib import suppress

import pytest
from anthropic._models import construct_type as anthropic_model
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import RawMessageStreamEvent
from openai import omit
from openai._models import construct_type as openai_model
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.facts import Finding
from tests.dialects.samples import ABSENT, DONE, STREAMS, item_of, places, replaced


def by_anthropic(events):
    snapshot, buffers = None, {}
    for each in events:
        event = anthropic_model(type_=RawMessageStreamEvent, value=each)
        snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers)


def by_chat(events):
    state = ChatCompletionStreamState()
    for each in events:
        if each != DONE and each.get("object") == "chat.completion.chunk":  # as `ChatCompletionStream` does
            list(state.handle_chunk(openai_model(type_=ChatCompletionChunk, value=each)))


def by_responses(events):
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for each in events:
        state.handle_event(openai_model(type_=ResponseStreamEvent, value=each))


SDKS = {"anthropic": by_anthropic, "openai-chat": by_chat, "openai-responses": by_responses}


def is_reported(dialect, events):
    reader = DIALECTS[dialect].reader(None)
    facts = [fact for each in events for fact in reader.read(item_of(dialect, each))] + reader.close(True)
    return any(isinstance(fact, Finding) and fact.severity != "note" for fact in facts)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("dialect", SDKS)
def test_a_missing_field_that_breaks_the_sdk_is_a_finding(dialect):
    healthy, missed = STREAMS[dialect], []
    SDKS[dialect](healthy)
    for at, each in enumerate(healthy):
        for path in places(each):
            # Anthropic's SDK takes a missing type from the event's name.
            if not path or (path, dialect) == (("type",), "anthropic") or not isinstance(path[-1], str):
                continue
            events = [*healthy[:at], replaced(each, path, ABSENT), *healthy[at + 1 :]]
            if not is_reported(dialect, events):
                missed.append((at, *path))
                with suppress(Exception):
                    SDKS[dialect](events)
                    missed.pop()
    assert not missed, str(missed)
