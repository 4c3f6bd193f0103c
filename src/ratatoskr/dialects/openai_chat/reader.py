"""Read chat chunks and whole completions as facts."""

import re
from collections.abc import Generator, Iterable, Iterator

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_list, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects import facts
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import End, Fact, Finding, Refusal, Text, Thinking
from ratatoskr.dialects.fields import (
    citation_in,
    error_in,
    failure_in,
    first_text,
    objects,
    text_facts,
    usage_in,
    whole_call,
)
from ratatoskr.dialects.grammar import IdTracker, finding, no_call, quoted, require, unknown_event
from ratatoskr.dialects.openai_chat.calls import CallSorter
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader
from ratatoskr.dialects.requests import THINKING_FIELDS

_OBJECTS = ("chat.completion", "chat.completion.chunk", "text_completion")
_KEYS_OF_A_PLAIN_CHUNK = {
    "id", "object", "created", "model", "choices", "usage", "system_fingerprint", "service_tier", "obfuscation",
}  # fmt: skip
_KEYS_OF_A_PLAIN_CHOICE = {"index", "delta", "logprobs", "finish_reason"}
_OPENAI_FINGERPRINT = re.compile(r"fp_[0-9a-f]{10}")


def detects(name: str, value: JsonObject) -> bool:
    choices = value.get("choices")
    if not isinstance(choices, list):
        return as_object(value.get("error")).keys() >= {"message", "type", "param"} and len(value) == 1
    if value.get("object") in _OBJECTS:
        return True
    if not choices:
        return "prompt_filter_results" in value or "prompt_tokens" in as_object(value.get("usage"))
    choice = as_object(choices[0])
    if isinstance(choice.get("delta"), dict) or "role" in as_object(choice.get("message")):
        return True
    return "finish_reason" in choice or ("text" in choice and "index" in choice and "model" in value)


class ChatReader(ReplyReader):
    parses_every_event = True
    varying = re.compile("/(created|obfuscation|p|nonce)")  # the last three hide the text's length

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._id = IdTracker("completion")
        self._calls = CallSorter()
        self._finished: dict[int, bool] = {}  # for each choice seen
        self._seen: set[str] = set()  # the sources and vendor tools that a server repeats
        self._has_role = self._has_content = self._has_usage = self._has_failed = self._is_done = False
        self._has_audio_end = False  # OpenAI ends a spoken reply with its expiry time, and no finish_reason

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        is_mid_reply = self._has_content and not self._is_done and self._finished.get(0) is False
        if is_mid_reply and not name and value.get("id") == self._id.value and (delta := _plain_delta(value)):
            if type(text := delta.get("content")) is str and text:
                return [Text(text)]
            if arguments := self._calls.take_only_arguments(delta.get("tool_calls")):
                return [arguments]
        return self._chunk(name, value, streamed=True)

    def document(self, value: JsonObject) -> Iterable[Fact]:
        yield from self._chunk("", value, streamed=False)
        yield from self._calls.end()
        if self._finished.get(0):
            yield End()

    def done_marker(self) -> Iterable[Fact]:
        unfinished = [index for index, finished in self._finished.items() if not finished]
        if (unfinished or not self._finished) and not (self._has_failed or self._is_done):
            which = f" for choice {unfinished[0]}" if len(self._finished) > 1 else ""
            evidence = f"[DONE] came with no finish_reason{which} before it"
            yield finding("missing-finish-reason", evidence, legal=self._has_audio_end)
        self._is_done = True
        yield from self._calls.end()
        yield End()

    def ending(self, clean: bool) -> Iterable[Fact]:
        if clean and self._finished and all(self._finished.values()) and not (self._is_done or self._has_failed):
            self._is_done = True
            yield finding("no-done-marker", "the stream closed after its finish_reason, with no [DONE]", legal=True)
            yield End()

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        if isinstance(run.delta, facts.ToolArguments):
            self._calls.extend(run.delta.key, "".join(run.texts))
        return True

    def _chunk(self, name: str, value: JsonObject, *, streamed: bool) -> Iterator[Fact]:
        self._is_done |= not streamed
        error, choices = failure_in(name, value), objects(value.get("choices"))
        if not self._has_content and (model := as_text(value.get("model"))):
            yield facts.Model(model)
        if choices and not error:
            yield from self._id.check(value.get("id"))
        is_typed = value.get("object") == "chat.completion.chunk" and not error  # the SDK passes over any other
        if is_typed and value.get("choices") is None:
            yield from require("a chunk", value, "choices[]")
        is_annotation = streamed and value.get("object") == ""  # as Azure's filter sends, which a plain loop is given
        for choice in choices:
            if (is_typed or is_annotation) and _lacks_a_field(choice):
                yield from require("a choice", choice, "index# delta{}")
            yield from self._choice(choice, value, streamed)
            error = error or _error_in_choice(choice)
        if "citations" in value or "search_results" in value:
            yield from self._sources(value)
        if _may_count_tokens(value, choices):
            yield from self._usage(value, choices)
        if error:
            self._has_failed = True
            yield error
        elif not choices:
            yield from _check_chunk_without_choices(name, value, streamed)

    def _choice(self, choice: JsonObject, chunk: JsonObject, streamed: bool) -> Iterator[Fact]:
        index = as_count(choice.get("index")) or 0
        had_finished = self._finished.setdefault(index, False)
        delta, is_whole = choice.get("delta"), False
        if not (streamed and isinstance(delta, dict)):
            delta, is_whole = yield from self._delta_in(choice, index, streamed)
        if delta is None:  # the legacy Completions API has only a `text`
            delta = {"role": "assistant", "content": choice.get("text")}
        content = _other_choice(index, delta) if index else (yield from self._first_choice(delta, is_whole))
        if content and streamed and (had_finished or self._is_done):
            end = "[DONE]" if self._is_done else "its finish_reason"
            yield Finding("content-after-finish", f"choice {index} goes on after {end}")
        yield from content
        if index == 0 and ("reasoning_details" in delta or "tool_calls" in delta):
            yield from _signatures(delta)
        if reason := as_text(choice.get("finish_reason")):
            self._finished[index] = True
            if index == 0:
                yield from self._finish(reason, chunk, had_finished)

    def _delta_in(
        self, choice: JsonObject, index: int, streamed: bool
    ) -> Generator[Fact, None, tuple[JsonObject | None, bool]]:
        """Yield what is wrong with a choice's shape. Return its delta or message, and whether that is whole."""
        delta = choice.get("delta") if streamed else choice.get("message") or choice.get("delta")
        if delta is None:
            if index or self._has_content or not isinstance(choice.get("message"), dict):
                return None, not streamed
            yield Finding("unexpected-shape", "a streamed choice holds a whole `message` and no `delta`")
            return choice["message"], True
        if not isinstance(delta, dict):
            yield Finding("unexpected-shape", f"a delta is not an object: {quoted(delta)}")
        return as_object(delta), not streamed

    def _first_choice(self, delta: JsonObject, is_whole: bool) -> Generator[Fact, None, list[Fact]]:
        """Yield a finding if the role is missing, and return the delta's content."""
        if delta.keys() <= {"role", "content", "tool_calls"} and isinstance(text := delta.get("content", ""), str):
            content = text_facts(Text, text)
            content += self._fragments(delta, is_whole) if "tool_calls" in delta else ()
        else:
            content = [*_passages(delta), *self._fragments(delta, is_whole), *self._other_tools(delta)]
        self._has_role |= is_whole or bool(delta.get("role"))
        if content and not (self._has_role or self._has_content):
            yield Finding("missing-role", "the message has begun, and no delta has set its role")
        self._has_content |= bool(content)
        self._has_audio_end |= "audio" in delta and "expires_at" in as_object(delta["audio"])
        return content

    def _fragments(self, delta: JsonObject, is_whole: bool) -> Iterator[Fact]:
        for place, fragment in enumerate(objects(delta.get("tool_calls"))):
            yield from self._calls.take({**fragment, "index": place} if is_whole else fragment)

    def _other_tools(self, delta: JsonObject) -> Iterator[Fact]:
        """A legacy call, and what the vendor's own tools did and cited."""
        function = as_object(delta.get("function_call"))
        if first_text(function, "name", "arguments") and not delta.get("tool_calls"):
            yield from self._calls.take({"index": 0, "function": function}, legacy=True)
        for tool in objects(delta.get("executed_tools")):  # Groq sends each twice, the second time with its output
            key = f"executed {as_count(tool.get('index'))}"
            if self._is_new(key):
                yield from whole_call(key, "", first_text(tool, "name", "type"), tool.get("arguments"), vendor=True)
            if tool.get("output") is not None:
                yield facts.ToolResult(key, tool["output"])
        for annotation in objects(delta.get("annotations")):
            source = as_object(annotation.get(as_text(annotation.get("type")))) or annotation
            yield citation_in(source)

    def _finish(self, reason: str, chunk: JsonObject, had_finished: bool) -> Iterator[Fact]:
        if reason == "stop" and self._calls.all and not had_finished:
            evidence = f'the reply calls {quoted(self._calls.all[0].name)}, but its finish_reason is "stop"'
            yield finding("tool-finishes-as-stop", evidence, legal=self._was_call_forced(chunk))
        elif reason in ("tool_calls", "function_call") and not (self._calls.all or self._seen or had_finished):
            yield no_call(reason)
        yield from self._calls.end()
        yield facts.Finish(reason)

    def _was_call_forced(self, chunk: JsonObject) -> bool:
        """Tell whether "stop" is due, as for a call that the request forced.

        With no request: whether this is OpenAI.
        """
        if self.request:
            forced = self.request.parameters.get("tool_choice") or self.request.parameters.get("function_call")
            return isinstance(forced, dict) or forced == "required"
        return "service_tier" in chunk or bool(_OPENAI_FINGERPRINT.fullmatch(as_text(chunk.get("system_fingerprint"))))

    def _sources(self, chunk: JsonObject) -> Iterator[Fact]:
        """Perplexity and xAI list their sources beside the choices, on every chunk."""
        urls = [{"url": url} for url in as_list(chunk.get("citations")) if isinstance(url, str)]
        for source in objects(chunk.get("search_results")) + urls:
            citation = citation_in(source)
            if self._is_new(citation.url):
                yield citation

    def _is_new(self, key: str) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _usage(self, chunk: JsonObject, choices: list[JsonObject]) -> list[Fact]:
        for holder in (chunk, as_object(chunk.get("x_groq")), *choices[:1]):
            if not (usage := holder.get("usage")):
                continue
            if found := usage_in(usage, "prompt_tokens", "completion_tokens") or usage_in(usage):
                self._has_usage = True
                may_be_left_out = usage.get("prompt_tokens") is None and "input_tokens" not in usage
                faults = require("the usage", usage, "prompt_tokens#", legal=may_be_left_out)
                return [*faults, *text_facts(facts.Billing, chunk.get("service_tier")), *found]
            if as_object(usage).get("prompt_tokens") is not None:
                return [*require("the usage", usage, "prompt_tokens# completion_tokens#")]
        if not (timings := as_object(chunk.get("timings"))):  # llama.cpp's, sent even when usage was not asked for
            return []
        read, written = as_count(timings.get("prompt_n")), as_count(timings.get("predicted_n"))
        if self._has_usage or read is None:
            return []
        return [facts.Usage(read + (as_count(timings.get("cache_n")) or 0), written, timings)]


def _plain_delta(chunk: JsonObject) -> JsonObject | None:
    """The delta of a chunk that holds one field of the first choice, and nothing else to read or check.

    Nearly every chunk is one of these, so it is worth telling them apart at once.
    """
    choices = chunk.get("choices")
    if type(choices) is not list or len(choices) != 1 or chunk.get("object") != "chat.completion.chunk":
        return None
    choice = choices[0]
    if type(choice) is not dict or not _KEYS_OF_A_PLAIN_CHOICE.issuperset(choice) or choice.get("finish_reason"):
        return None
    if not _KEYS_OF_A_PLAIN_CHUNK.issuperset(chunk) or chunk.get("usage"):
        return None
    delta, index = choice.get("delta"), choice.get("index")
    return delta if type(index) is int and index == 0 and type(delta) is dict and len(delta) == 1 else None


def _may_count_tokens(chunk: JsonObject, choices: list[JsonObject]) -> bool:
    if choices and "usage" in choices[0]:
        return True
    return bool(chunk.get("usage")) or "x_groq" in chunk or "timings" in chunk


def _lacks_a_field(choice: JsonObject) -> bool:
    return type(choice.get("index")) is not int or choice.get("delta", choice.get("message")) is None


def _error_in_choice(choice: JsonObject) -> facts.Error | None:
    error = error_in(choice)
    if not error and choice.get("finish_reason") == "error":
        return facts.Error('the finish_reason is "error", and no more is said', choice)
    return error


def _check_chunk_without_choices(name: str, value: JsonObject, streamed: bool) -> list[Finding]:
    if streamed and "choices" not in value and "usage" not in value:
        kind = value.get("type") or value.get("object") or name
        return [unknown_event(kind)] if kind else require("a chunk", value, "choices[]")
    if not isinstance(value.get("choices"), list | None):
        return [Finding("unexpected-shape", f"choices is not a list: {quoted(value['choices'])}")]
    return []


def _other_choice(index: int, delta: JsonObject) -> list[Fact]:
    text = "".join(fact.text for fact in _passages(delta) if isinstance(fact, Text))
    return [facts.OtherChoice(index, text)] if text else []


def _passages(delta: JsonObject) -> Iterator[Fact]:
    # Gateways send the same thinking under several of these names at once.
    thinking = first_text(delta, *THINKING_FIELDS) or "".join(
        first_text(detail, "text", "summary") for detail in objects(delta.get("reasoning_details"))
    )
    if thinking:
        yield Thinking(thinking)
    content = delta.get("content")
    if isinstance(content, list):
        yield from filter(None, map(_listed_part, content))
    elif isinstance(content, str):
        yield from text_facts(Text, content)
    elif content is not None:
        yield Finding("unexpected-shape", f"content is neither text nor a list of parts: {quoted(content)}")
    yield from text_facts(Text, as_object(delta.get("audio")).get("transcript"))
    yield from text_facts(Refusal, delta.get("refusal"))


def _signatures(delta: JsonObject) -> Iterator[Fact]:
    """OpenRouter's are among the reasoning details, and Gemini's beside its calls."""
    for detail in objects(delta.get("reasoning_details")):
        yield from text_facts(facts.Signature, first_text(detail, "signature", "data"))
    for call in objects(delta.get("tool_calls")):
        if "extra_content" in call:
            yield from text_facts(facts.Signature, lookup(call, "/extra_content/google/thought_signature"))


def _listed_part(listed: Json) -> Fact | None:
    part = {"text": listed} if isinstance(listed, str) else as_object(listed)
    if part.get("type") in ("thinking", "reasoning"):
        inner = objects(part.get("thinking") or part.get("summary"))
        text = first_text(part, "thinking", "reasoning", "text") or "".join(
            as_text(piece.get("text")) for piece in inner
        )
        return Thinking(text) if text else None
    if refusal := as_text(part.get("refusal")):
        return Refusal(refusal)
    return Text(text) if (text := as_text(part.get("text"))) else None
