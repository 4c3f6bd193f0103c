"""OpenAI Chat Completions."""

from collections.abc import Iterable

from ratatoskr.dialects.base import Dialect, Reader, error_in
from ratatoskr.dialects.facts import End, Fact, Finish, Text, Thinking
from ratatoskr.jsontext import JsonObject, as_list, as_object, as_text


class ChatReader(Reader):
    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        for choice in map(as_object, as_list(value.get("choices"))[:1]):
            delta = as_object(choice.get("delta"))
            if thinking := as_text(delta.get("reasoning_content")):
                yield Thinking(thinking)
            if text := as_text(delta.get("content")):
                yield Text(text)
            if reason := as_text(choice.get("finish_reason")):
                yield Finish(reason)
        if error := error_in(value):
            yield error

    def done_marker(self) -> Iterable[Fact]:
        return [End()]


DIALECT = Dialect("openai-chat", lambda name, value: isinstance(value.get("choices"), list), ChatReader)
