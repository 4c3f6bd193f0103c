"""Read GenerateContentResponse objects as facts. One that did not stream has the same shape."""

import re
from collections.abc import Iterable, Iterator

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_list, as_object, as_text
from ratatoskr.core.limits import MAX_JSON_DEPTH
from ratatoskr.dialects import facts
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact, Finding, Text, Thinking, ToolResult
from ratatoskr.dialects.fields import (
    arguments_text,
    citation_in,
    failure_in,
    first_text,
    objects,
    text_facts,
    token_count,
    whole_call,
)
from ratatoskr.dialects.grammar import IdTracker, ToolIds, finding, left_open, quoted, unknown_event
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader

# For `enum-encoding=int`. From 6 on, the Gemini API and Vertex AI number the reasons differently.
_REASONS = {1: "STOP", 2: "MAX_TOKENS", 3: "SAFETY", 4: "RECITATION", 5: "OTHER"}
_OWN_KEYS = ("candidates", "usageMetadata", "promptFeedback")

_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[['"](.*?)['"]\]""")


def unwrapped(value: JsonObject) -> JsonObject:
    """Code Assist, which the Gemini CLI talks to, wraps each object in `response`."""
    return as_object(value.get("response")) or (_camel_case(value) if "usage_metadata" in value else value)


def _camel_case(value: Json) -> Json:
    """Return the wire's names for an object that the Python SDK dumped. A tool's own data keeps its keys."""
    if not isinstance(value, dict):
        return list(map(_camel_case, value)) if isinstance(value, list) else value
    return {
        re.sub("_(.)", lambda letter: letter[1].upper(), key): inner
        if key in ("args", "response")
        else _camel_case(inner)
        for key, inner in value.items()
        if inner is not None
    }


def base64_of(given: Json) -> str:
    """Protobuf's JSON takes bytes in either alphabet, and Google's SDKs send back the one that the API does not use."""
    return as_text(given).replace("-", "+").replace("_", "/")


def detects(name: str, value: JsonObject) -> bool:
    value = unwrapped(value)
    for candidate in objects(value.get("candidates"))[:1]:
        content = as_object(candidate.get("content"))
        if "parts" in content or content.get("role") == "model" or "finishReason" in candidate:
            return True
    error = as_object(value.get("error"))
    if len(value) == 1 and type(error.get("code")) is int and as_text(error.get("status")).isupper():
        return True
    if "blockReason" in as_object(value.get("promptFeedback")):
        return True
    # An agent framework passes a model's usage on beside content of its own.
    return (
        "usageMetadata" in value
        and "author" not in value
        and ("modelVersion" in value or "promptTokenCount" in as_object(value["usageMetadata"]))
    )


class GeminiReader(ReplyReader):
    varying = re.compile(r"(/response)?/(createTime|usageMetadata/\w+)")

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._id = IdTracker("response")
        self._tool_ids = ToolIds()
        self._call_count = 0
        self._vendor_calls: dict[str, str] = {}  # the key of each that awaits its result, by id
        self._streamed_call: tuple[str, JsonObject] | None = None
        self._cited: set[tuple[str, ...]] = set()
        self._model = ""
        self._output_tokens: int | None = None
        self._opening: JsonObject | None = None  # the first candidate with any content
        self._is_finished = self._went_on = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        if error := failure_in(name, value):
            yield error
            return
        value = unwrapped(value)
        if value.keys().isdisjoint((*_OWN_KEYS, "responseId")):
            yield unknown_event(value.get("type"))
        yield from self._id.check(value.get("responseId"))
        if (model := as_text(value.get("modelVersion"))) and model != self._model:
            self._model = model
            yield facts.Model(model)
        for place, candidate in enumerate(objects(value.get("candidates"))):
            index = as_count(candidate.get("index", place)) or 0
            parts = objects(as_object(candidate.get("content")).get("parts"))
            if index == 0:
                yield from self._candidate(candidate, parts)
            elif text := "".join(as_text(part.get("text")) for part in parts if not part.get("thought")):
                yield facts.OtherChoice(index, text)
        feedback = as_object(value.get("promptFeedback"))
        if blocked := feedback.get("blockReason"):
            self._is_finished = True
            yield facts.Refusal(as_text(feedback.get("blockReasonMessage")) or f"The prompt was blocked: {blocked}")
            yield facts.Finish(str(blocked))
        yield from self._usage(as_object(value.get("usageMetadata")))

    def ending(self, clean: bool) -> Iterable[Fact]:
        """There is no terminal event, and a reply may go on after a finishReason, so only the close ends it."""
        return [facts.End()] if self._is_finished and (clean or not self._went_on) else []

    def starts_run(self, last: LastRead) -> bool:
        return [type(fact) for fact in last.facts if type(fact) is not facts.Usage] in ([Text], [Thinking])

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        if isinstance(usage := last.facts[-1], facts.Usage):
            pointer = "/usageMetadata" if unwrapped(last.value) is last.value else "/response/usageMetadata"
            run.usage = [fact for version in run.versions(usage.raw, pointer) for fact in self._usage(version)]
        return True

    def _candidate(self, candidate: JsonObject, parts: list[JsonObject]) -> Iterator[Fact]:
        reason = _reason(candidate.get("finishReason"))
        has_called = self._call_count > 0
        content = [fact for part in parts for fact in self._part(part)]
        if content:
            yield from self._check_content(candidate, may_go_on=has_called or bool(reason))
        yield from content
        yield from (
            fact for part in parts for fact in text_facts(facts.Signature, base64_of(part.get("thoughtSignature")))
        )
        yield from self._sources(candidate)
        if reason:
            self._is_finished = True
            yield from left_open(["a function call"] if self._streamed_call else [], reason, legal=reason != "STOP")
            yield from self._end_streamed_call()
            yield facts.Finish(reason)
            if reason in ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL"):  # the reply is void, inside a 200
                yield facts.Error(as_text(candidate.get("finishMessage")) or reason, candidate)

    def _check_content(self, candidate: JsonObject, *, may_go_on: bool) -> Iterator[Fact]:
        if self._opening is None and not as_object(candidate.get("content")).get("role"):
            yield finding("missing-role", "the candidate's content has no role", legal=True)
        if self._is_finished:
            # Google's servers do this around their own tools, and older models finished every chunk.
            is_again = candidate == self._opening
            self._went_on, is_legal = True, may_go_on and not is_again
            self._is_finished = not is_legal
            evidence = f"the candidate {'starts again' if is_again else 'goes on'} after a finishReason"
            yield finding("content-after-finish", evidence, legal=is_legal)
        if self._opening is None:
            self._opening = candidate

    def _part(self, part: JsonObject) -> Iterator[Fact]:
        if text := as_text(part.get("text")):
            yield Thinking(text) if part.get("thought") else Text(text)
        if isinstance(part.get("functionCall"), dict):
            yield from self._function_call(part["functionCall"])
        if code := as_object(part.get("executableCode")):
            yield from self._vendor_call(code, "code_execution", code.get("code"))
        if call := as_object(part.get("toolCall")):
            yield from self._vendor_call(call, as_text(call.get("toolType")).lower(), call.get("args"))
        if ran := as_object(part.get("codeExecutionResult")):
            yield self._vendor_result(ran, ran.get("output", ""), ran.get("outcome") not in (None, "OUTCOME_OK", 1))
        if response := as_object(part.get("toolResponse")):
            yield self._vendor_result(response, response.get("response", ""), failed=False)

    def _next_key(self) -> str:
        self._call_count += 1
        return f"#{self._call_count}"

    def _function_call(self, call: JsonObject) -> Iterator[Fact]:
        name, call_id = as_text(call.get("name")), as_text(call.get("id"))
        if name:
            yield from self._end_streamed_call()
            yield from self._tool_ids.check(call_id, name, optional=True)
            if not isinstance(call.get("args"), dict | None):
                yield Finding("unexpected-shape", f"a call's args are not an object: {quoted(call['args'])}")
            if not (call.get("willContinue") or call.get("partialArgs")):
                yield from whole_call(self._next_key(), call_id, name, call.get("args"))
                return
        elif not self._streamed_call and (call.get("partialArgs") or call.get("args")):
            yield Finding("delta-before-start", "arguments came for a function call that has no name yet")
        elif not self._streamed_call:
            return
        if self._streamed_call is None:
            self._streamed_call = (self._next_key(), {})
            yield facts.ToolStart(self._streamed_call[0], call_id, name)
        self._streamed_call[1].update(as_object(call.get("args")))
        for partial in objects(call.get("partialArgs")):
            add_partial(self._streamed_call[1], partial)
        if not call.get("willContinue"):
            yield from self._end_streamed_call()

    def _end_streamed_call(self) -> list[Fact]:
        call, self._streamed_call = self._streamed_call, None
        return [facts.ToolArguments(call[0], arguments_text(call[1])), facts.ToolEnd(call[0])] if call else []

    def _vendor_call(self, call: JsonObject, name: str, arguments: Json) -> Iterator[Fact]:
        call_id = as_text(call.get("id"))
        key = self._vendor_calls[call_id] = self._next_key()
        yield facts.ToolStart(key, call_id, name, vendor=True, freeform=isinstance(arguments, str))
        yield facts.ToolArguments(key, arguments_text(arguments))
        yield facts.ToolEnd(key)

    def _vendor_result(self, holder: JsonObject, result: Json, failed: bool) -> ToolResult:
        call_id = as_text(holder.get("id"))
        return ToolResult(self._vendor_calls.pop(call_id, call_id) or self._next_key(), result, failed)

    def _sources(self, candidate: JsonObject) -> Iterator[Fact]:
        grounding = as_object(candidate.get("groundingMetadata"))
        if queries := as_list(grounding.get("webSearchQueries")):
            yield facts.Billing(tool_uses={"web_searches": len(queries)})
        chunks = objects(grounding.get("groundingChunks"))
        recited = as_object(candidate.get("citationMetadata"))
        for source in (
            *(inner for chunk in chunks for inner in objects(list(chunk.values()))),
            *objects(recited.get("citationSources") or recited.get("citations")),
            *objects(as_object(candidate.get("urlContextMetadata")).get("urlMetadata")),
        ):
            citation = citation_in(source)
            identity = (citation.url,) if citation.url else (citation.title, first_text(source, "text")[:200])
            if identity not in self._cited:
                self._cited.add(identity)
                yield citation

    def _usage(self, usage: JsonObject) -> list[facts.Usage]:
        """Thinking is counted as output, as other vendors count it. Some chunks leave the output out."""
        answer, thought = token_count(usage.get("candidatesTokenCount")), token_count(usage.get("thoughtsTokenCount"))
        read, has_output = token_count(usage.get("promptTokenCount")), answer is not None or thought is not None
        if has_output:
            self._output_tokens = (answer or 0) + (thought or 0)
        return [facts.Usage(read, self._output_tokens, usage)] if has_output or read is not None else []


def _reason(given: Json) -> str:
    if type(given) is int:
        return _REASONS.get(given, str(given)) if given else ""
    return "" if given == "FINISH_REASON_UNSPECIFIED" else as_text(given)


def _steps_in(json_path: str) -> list[str | int]:
    return [int(index) if index else name or in_quotes for name, index, in_quotes in _STEP.findall(json_path)]


def add_partial(arguments: JsonObject, partial: JsonObject) -> None:
    """Add one of Vertex AI's `partialArgs`, which stream values by JSON path, to a call's arguments.

    A string goes on from the one already at its path. A path that cannot be followed is skipped.
    """
    steps = _steps_in(as_text(partial.get("jsonPath")))
    if not 0 < len(steps) < MAX_JSON_DEPTH:
        return
    holder: Json = arguments
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if isinstance(holder, dict) and isinstance(step, str):
            holder.setdefault(step, None)
        elif isinstance(holder, list) and isinstance(step, int) and step <= len(holder):
            if step == len(holder):
                holder.append(None)
        else:
            return
        holder, parent = holder[step], holder
        if following is None and "stringValue" in partial:
            parent[step] = as_text(holder) + as_text(partial["stringValue"])
        elif following is None:
            parent[step] = partial.get("numberValue", partial.get("boolValue"))
        elif holder is None:
            holder = parent[step] = [] if isinstance(following, int) else {}
