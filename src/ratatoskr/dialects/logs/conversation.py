"""What the reader of every log format builds: the model's replies, each with what it was newly given.

A reader goes through its file in order, and tells a `Conversation` what happened:

    conversation = log.conversation()
    conversation.give([user_says("When is high tide?")], time)
    conversation.reply(later, model="elm").add([model_says("At 14:10.")])

Times are microseconds since 1970, or None where the log has none.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject, as_object
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.fields import token_count, without

# Takes a pattern of file names, relative to the log's folder, and a text that must come near a file's start.
# Gives the name and the JSON values of each such file.
FindFiles: TypeAlias = Callable[[str, str], Iterator[tuple[str, list[JsonObject]]]]

_YEAR_5000 = 10**17


class Given(Struct):
    """A message that is not one of the model's replies, such as a prompt or a tool's result."""

    elements: list[Element]
    time: int | None = None


class Reply(Struct, eq=False, kw_only=True):
    """One call of the model."""

    conversation: "Conversation"
    previous: "Reply | None"
    given: list[Given]
    is_given_whole: bool  # `given` is the model's whole context, and not only what follows `previous`
    start: int | None
    end: int | None
    model: str = ""
    parts: list[Element] = []
    usage: JsonObject | None = None  # as `usage_of` or `usage_from` gives it
    left_out: str = ""  # says what was also billed, but is not in `usage`
    finish: str = ""
    error: str = ""
    is_aborted: bool = False
    is_cut: bool = False  # the log ends in the middle of it
    failed_tries: list[str] = []  # the errors after which it was tried again
    afterwards: list[Given] = []  # what followed it, and was given to no later reply

    def add(self, elements: Iterable[Element]) -> None:
        self.parts += (part for part in elements if part.kind != "signature" and (part.value or part.id or part.name))


class Mark(Struct, frozen=True):
    """A point in a conversation: after the reply `last`, and `count` of the messages in `waiting`."""

    last: Reply | None
    waiting: list[Given]
    count: int
    is_compacted: bool = False


class Conversation:
    """One agent's thread, as far as it has been read."""

    def __init__(self, log: "Log", called_by: str) -> None:
        self.called_by = called_by  # the id of the tool call that started it, if it is a sub-agent's
        self.last: Reply | None = None
        self.waiting: list[Given] = []  # what has come since the last reply
        self._log = log
        self._standing: list[Given] = []  # the tools and instructions, which outlast a compaction
        self._is_compacted = False
        self._failed_tries: list[tuple[str, int | None]] = []

    def give(self, elements: Iterable[Element], time: int | None = None) -> None:
        if kept := [element for element in elements if element.kind != "signature"]:
            self.waiting.append(Given(kept, time))

    def instruct(self, elements: Iterable[Element]) -> None:
        """Give tools or system text that the model keeps for the whole conversation."""
        if kept := list(elements):
            self._standing.append(Given(kept))
            self.waiting.append(self._standing[-1])

    def reply(self, end: int | None, *, model: str = "", start: int | None = None) -> Reply:
        """Begin the next reply. Unless `start` says otherwise, it was asked for when the last message was given."""
        if start is None:
            start = max((given.time for given in self.waiting if given.time is not None), default=None)
        if start is None and self.last:
            start = self.last.end
        self.last = Reply(
            conversation=self,
            previous=self.last,
            given=self.waiting,
            is_given_whole=self._is_compacted,
            start=start,
            end=end,
            model=model,
            failed_tries=[error for error, _ in self._failed_tries],
        )
        self.waiting, self._is_compacted, self._failed_tries = [], False, []
        self._log.replies.append(self.last)
        return self.last

    def retry(self, error: str, time: int | None) -> None:
        """A call of the model failed, and the agent means to try it again."""
        self._failed_tries.append((error, time))

    def fail(self, error: str, time: int | None) -> None:
        """A call of the model failed, and the agent gave up. An error that is logged twice counts once."""
        if self.waiting or not (self.last and self.last.error):
            self.reply(time).error = error or "the log gives no reason"

    def abort(self, time: int | None) -> None:
        """The user stopped the agent. That cut the last reply short only if nothing shows that it had ended."""
        if self.last and not (self.waiting or self.last.finish):
            self.last.is_aborted = True
        else:
            self._log.remark("the user interrupted the agent", time)

    def compact(self, time: int | None, *, is_counted: bool = False) -> None:
        """The agent dropped its history. What it is given from now on takes the history's place.

        A model wrote the summary, but few logs have the tokens of that call.
        """
        if self.last and not is_counted:
            self.last.left_out = "the log has no token counts for a compaction"
        self._leave_waiting()
        self.waiting, self._is_compacted = list(self._standing), True
        self._log.remark("the agent compacted its history", time)

    def mark(self) -> Mark:
        return Mark(self.last, self.waiting, len(self.waiting), self._is_compacted)

    def go_back(self, mark: Mark) -> None:
        """Carry on from an earlier point, as when the user edits a prompt. The later replies stay in the log."""
        if mark.last is not self.last:
            self._leave_waiting()
        self.last, self.waiting, self._is_compacted = mark.last, mark.waiting[: mark.count], mark.is_compacted

    def since(self, mark: Mark) -> list[list[Element]]:
        """Return the messages that have come since an earlier point."""
        backwards: list[list[Element]] = []
        waiting, reply = self.waiting, self.last
        while reply and reply is not mark.last:
            backwards += [*(given.elements for given in reversed(waiting)), reply.parts]
            waiting, reply = reply.given, reply.previous
        return [*(given.elements for given in waiting[mark.count :]), *reversed(backwards)]

    def end(self) -> None:
        """The log holds no more."""
        if self._failed_tries:
            self.fail(*self._failed_tries.pop())
        last = self.last
        if last and not (self.waiting or last.finish or last.error or last.is_aborted):
            last.is_cut |= {part.kind for part in last.parts} == {"thinking"}
        self._leave_waiting()

    def _leave_waiting(self) -> None:
        if self.last:
            self.last.afterwards += (given for given in self.waiting if given.elements[0].role != "system")
        self.waiting = []


class Log:
    """All that was read from one file, and from its sub-agents' files."""

    def __init__(self, find_files: FindFiles) -> None:
        self.find_files = find_files
        self.replies: list[Reply] = []  # each comes after the one that it follows
        self.remarks: list[tuple[str, int | None, int]] = []  # each with its time, and how many replies came before
        self.warnings: list[str] = []
        self._conversations: list[Conversation] = []

    def conversation(self, called_by: str = "") -> Conversation:
        self._conversations.append(Conversation(self, called_by))
        return self._conversations[-1]

    def remark(self, text: str, time: int | None) -> None:
        self.remarks.append((text, time, len(self.replies)))

    def end(self) -> None:
        for conversation in self._conversations:
            conversation.end()
        for reply in self.replies:
            if reply.error or reply.is_aborted:  # agents do not run its calls, so no result is owed
                for call in (part for part in reply.parts if part.kind == "call"):
                    call.is_pending = True


def user_says(text: str) -> Element:
    return Element("", "text", "user", text)


def model_says(text: str) -> Element:
    return Element("", "text", "assistant", text)


def model_thinks(text: str) -> Element:
    return Element("", "thinking", "assistant", text)


def time_of(value: Json) -> int | None:
    """Read an ISO 8601 time, or a count of seconds, milliseconds, microseconds or nanoseconds since 1970."""
    if not isinstance(value, str | int | float):
        return None
    try:
        if isinstance(value, str) and not value.isdigit():
            moment = datetime.fromisoformat(value)
            return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)
        number = int(value) if isinstance(value, str) else value
        for nanoseconds in (10**9, 10**6, 10**3, 1):  # the first unit in which it is not far in the future
            if 0 < (microseconds := int(number * nanoseconds) // 1000) < _YEAR_5000:
                return microseconds
    except (ValueError, OverflowError):
        pass
    return None


def usage_of(
    *,
    input: Json,
    output: Json,
    cached: Json = None,
    cache_write: Json = None,
    reasoning: Json = None,
    cost: Json = None,
) -> JsonObject | None:
    """Make a reply's usage. `input` includes the cache, and `output` the reasoning. A cost of 0 is not a price."""
    counts = {
        "input_tokens": input,
        "output_tokens": output,
        "cached_input_tokens": cached,
        "cache_write_input_tokens": cache_write,
        "reasoning_output_tokens": reasoning,
    }
    usage: JsonObject = {key: count for key, value in counts.items() if (count := token_count(value)) is not None}
    return usage | ({"cost": cost} if cost else {}) if any(usage.values()) else None


def usage_from(reported: Json) -> JsonObject | None:
    """Make a reply's usage from the one that OpenAI's or Anthropic's API gave, with all that its price depends on."""
    usage = as_object(reported)
    if "prompt_tokens" in usage:
        counts = usage_of(input=usage["prompt_tokens"], output=usage.get("completion_tokens"))
    else:
        whole_input = total_of(usage, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        counts = usage_of(input=whole_input, output=usage.get("output_tokens"))
    return without(usage, "input_tokens", "output_tokens") | counts if counts else None


def total_of(counts: JsonObject, *keys: str) -> int | None:
    found = [count for key in keys if (count := token_count(counts.get(key))) is not None]
    return sum(found) if found else None
