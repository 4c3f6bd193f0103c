"""Read OpenTelemetry traces of model calls.

Theory of operation

A trace has spans of many kinds. Those of model calls become replies, and those of tools give what the model calls
lack: a result that no later request holds, whether it was a failure, and which call started a sub-agent.

Two libraries often trace one call, such as an agent framework and an instrumented SDK. Then one span lies inside the
other, or they overlap in time, perhaps in two traces. They are one reply, for which the innermost span is asked first.

Most spans hold all that the model was given, so the timeline puts them in threads by content, as it does requests.
Where content was not traced, or a server kept the history, a reply follows the last one under the same agent's span.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property

from ratatoskr.core.jsontext import JsonObject, as_text, display
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.logs.conversation import Conversation, Given, Log, Reply
from ratatoskr.dialects.logs.span_content import attribute, content_of, finish_in, usage_in
from ratatoskr.dialects.logs.spans import Span, spans_in
from ratatoskr.dialects.requests import result_element

_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "completion", "llm", "generation")
_ROLES = {
    **dict.fromkeys(_MODEL_OPERATIONS, "model"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("invoke_agent", "agent"), "agent"),
}
_OPERATION = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind")
_MODEL = ("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "ai.model.id")
_TOOL_NAME = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_CALL_ID = ("gen_ai.tool.call.id", "ai.toolCall.id", "tool_call.id", "tool.id")
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "gcp.vertex.agent.tool_call_args", "ai.toolCall.args", "tool_arguments"),
    *("input.value", "traceloop.entity.input"),
)
_RESULT = (
    *("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "ai.toolCall.result", "tool_response"),
    *("output.value", "traceloop.entity.output"),
)
_OUR_TURN = "ratatoskr.turn"
_MOST_AT_ONCE = 32  # calls with equal token counts, among which a span's twin is looked for
_DEEPEST = 200  # spans within spans; a damaged trace may have a cycle


def _role_of(span: Span) -> str:
    """Return "model", "tool", "agent", or an empty string for any other span."""
    attributes = span.attributes
    operation = as_text(attribute(attributes, *_OPERATION)).lower()
    if _OUR_TURN in attributes:
        return "model" if "gen_ai.provider.name" in attributes else ""
    if step := as_text(attributes.get("ai.operationId")):  # the AI SDK's outer span is its whole tool loop
        return "tool" if step == "ai.toolCall" else "model" if step.endswith((".doGenerate", ".doStream")) else ""
    if operation:
        return _ROLES.get(operation, "")
    if attribute(attributes, *_TOOL_NAME[:2]):
        return "tool"
    return "model" if "gen_ai.request.model" in attributes and "embed" not in span.name.lower() else ""


class _Call:
    """One call of a model. `spans` has the innermost first."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans, self.span = spans, spans[0]

    @cached_property
    def attributes(self) -> JsonObject:
        return {key: value for span in reversed(self.spans) for key, value in span.attributes.items()}

    def fingerprints(self) -> list[Hashable]:
        """What another library's span of this call would share with it. That span may be in another trace."""
        usage = usage_in(self.span.attributes) or {}
        counts = usage.get("input_tokens"), usage.get("output_tokens")
        return [*filter(None, [self.reply_id]), counts if any(counts) else (self.span.trace,)]

    @property
    def reply_id(self) -> str:
        return as_text(self.span.attributes.get("gen_ai.response.id"))

    def is_the_same_as(self, earlier: "_Call") -> bool:
        """Whether a call that shares one of its fingerprints, and began no sooner, is that one traced again."""
        if (self.span.start or 0) >= (earlier.span.end or 0):
            return False
        is_from_another_library = all(span.library != self.span.library for span in earlier.spans)
        if self.reply_id and earlier.reply_id:
            is_in_the_same_trace = self.span.trace == earlier.span.trace
            return self.reply_id == earlier.reply_id and (is_from_another_library or is_in_the_same_trace)
        return is_from_another_library


class _Trace:
    def __init__(self, spans: Iterable[Span], log: Log) -> None:
        self._log = log
        self._spans = {(span.trace, span.id): span for span in spans}
        self._roles = {span: _role_of(span) for span in self._spans.values()}
        self._latest: dict[Hashable, Conversation] = {}  # by scope, the one that had the last reply
        self._instructions: dict[Conversation, list[list[Element]]] = {}
        self._call_ids: dict[Span, str] = {}  # by the span of the tool
        self._made: dict[str, Element] = {}  # every call so far, by its id
        self._unrun: dict[Reply, list[Element]] = {}  # the calls whose tool's span has not come yet
        self._results: dict[str, tuple[Reply, Given]] = {}  # by call id, those that no request has held yet
        self._untraced: set[Reply] = set()  # the replies whose content is not in the trace

    def read(self) -> None:
        tools = [span for span, role in self._roles.items() if role == "tool" and not self._is_inside_its_twin(span)]
        steps: list[tuple[Span, _Call | None]] = [(call.span, call) for call in self._calls()]
        steps += [(span, None) for span in tools]
        for span, call in sorted(steps, key=lambda step: step[0].start or 0):
            if call:
                self._add_reply(call)
            else:
                self._add_tool(span)
        for reply, result in self._results.values():
            reply.afterwards.append(result)
        if self._untraced and len(self._untraced) == len(self._log.replies):
            self._log.warnings.append("its spans hold no prompts or replies; turn on the tracer's capture of content")

    def _above(self, span: Span) -> Iterator[Span]:
        for _ in range(_DEEPEST):
            if (parent := self._spans.get((span.trace, span.parent))) is None:
                return
            yield (span := parent)

    def _nearest(self, span: Span, *roles: str) -> Span | None:
        return next((above for above in self._above(span) if self._roles[above] in roles), None)

    def _is_inside_its_twin(self, tool: Span) -> bool:
        outer = self._nearest(tool, "tool", "agent", "model")
        return outer is not None and self._roles[outer] == "tool" and _tool_name(outer) == _tool_name(tool)

    def _calls(self) -> list[_Call]:
        """A span around several calls, such as retries, is none of them."""
        chains: dict[Span, list[Span]] = {}
        for span in (span for span, role in self._roles.items() if role == "model"):
            chains[span] = [span]
            for above in self._above(span):
                if self._roles[above] == "model":
                    chains[span].append(above)
                elif self._roles[above]:
                    break
        outer = {span for chain in chains.values() for span in chain[1:]}
        innermost = sorted(
            (chain for span, chain in chains.items() if span not in outer), key=lambda c: c[0].start or 0
        )
        users = Counter(span for chain in innermost for span in chain)
        calls: list[_Call] = []
        recent: dict[Hashable, deque[_Call]] = defaultdict(lambda: deque(maxlen=_MOST_AT_ONCE))
        for chain in innermost:
            call = _Call([span for span in chain if users[span] == 1])
            fingerprints = call.fingerprints()
            candidates = (other for key in fingerprints for other in recent[key])
            if same := next(filter(call.is_the_same_as, candidates), None):
                same.spans[:0] = call.spans  # the one that began later is nearer to the model
            else:
                calls.append(call)
                for key in fingerprints:
                    recent[key].append(call)
        return calls

    def _scope(self, span: Span) -> Hashable:
        """Spans with the same scope are one agent's."""
        return self._nearest(span, "agent", "tool") or span.trace

    def _add_reply(self, call: _Call) -> None:
        span, attributes = call.span, call.attributes
        given, said = content_of(call.spans)
        if not call.span.error:
            given = self._with_calls_restored(given)
        instructions = [message for message in given if message[0].role == "system"]
        messages = [message for message in given if message[0].role != "system"]
        conversation = self._latest.get(self._scope(span))
        if conversation and _holds_only_news(call, messages, conversation):
            is_whole = False
            given = messages if instructions in ([], self._instructions[conversation]) else given
        else:
            tool = self._nearest(span, "tool")
            called_by = self._call_ids.get(tool, "") if tool else ""
            conversation = self._latest[self._scope(span)] = self._log.conversation(called_by)
            self._instructions[conversation], is_whole = instructions, bool(messages)
        for message in given:
            conversation.give(self._with_failures(message))
        reply = conversation.reply(span.end, model=as_text(attribute(attributes, *_MODEL)), start=span.start)
        reply.add(said)
        reply.is_given_whole, reply.usage = is_whole, usage_in(attributes)
        reply.error, reply.is_aborted = span.error, attributes.get("ratatoskr.status") == "cancelled"
        if said:  # else a finish reason would make it seem that the model said nothing
            reply.finish = finish_in(attributes)
        elif not given:
            self._untraced.add(reply)
        self._unrun[reply] = [part for part in reply.parts if part.kind == "call"]
        self._made |= {part.id: part for part in self._unrun[reply] if part.id}

    def _with_calls_restored(self, given: list[list[Element]]) -> list[list[Element]]:
        """Some tracers keep only the text of the model's earlier messages. Put back the calls that results answer."""
        traced = {element.id for message in given for element in message if element.kind == "call"}
        said: list[Element] = []
        for message in given:
            first = message[0]
            if first.role == "assistant":
                said = message
            elif said and first.kind == "result" and first.id not in traced and first.id in self._made:
                said[:] = [*(element for element in said if element.value or element.id), self._made[first.id]]
        return given

    def _with_failures(self, message: list[Element]) -> list[Element]:
        """A request does not say that a result is a failure, but the tool's span does."""
        for element in message:
            if element.kind == "result" and (traced := self._results.pop(element.id, None)):
                element.failed |= traced[1].elements[0].failed
        return message

    def _add_tool(self, span: Span) -> None:
        conversation = self._latest.get(self._scope(span))
        if conversation is None or (reply := conversation.last) is None:
            return
        call_id, name = as_text(attribute(span.attributes, *_CALL_ID)), _tool_name(span)
        unrun = self._unrun[reply]
        call = next(
            (call for call in unrun if (call.id == call_id if call.id and call_id else call.name == name)), None
        )
        if call:
            unrun.remove(call)
        elif reply in self._untraced:
            arguments = attribute(span.attributes, *_ARGUMENTS)
            call = Element("", "call", "assistant", arguments, call_id or span.id, name, is_pending=True)
            reply.add([call])
        else:
            return
        self._call_ids[span] = call.id
        result = attribute(span.attributes, *_RESULT)
        if call.id and (span.error or result is not None):
            element = result_element("", call.id, span.error or result, name=name, failed=bool(span.error))
            self._results[call.id] = reply, Given([element], span.end)


def _tool_name(span: Span) -> str:
    return display(attribute(span.attributes, *_TOOL_NAME) or span.name.removeprefix("execute_tool "))


def _holds_only_news(call: _Call, messages: list[list[Element]], conversation: Conversation) -> bool:
    """Whether a span leaves out the history, so that it can only follow the conversation's last reply."""
    if not messages:
        return True
    if any(message[0].role == "assistant" for message in messages):
        return False
    is_a_retry = bool(conversation.last and conversation.last.error)
    return messages[0][0].kind == "result" or (_OUR_TURN in call.attributes and not is_a_retry)


def read(values: Iterable[JsonObject], log: Log) -> None:
    _Trace((span for value in values for span in spans_in(value)), log).read()
