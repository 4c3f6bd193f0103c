"""Read Codex's session files (~/.codex/sessions/.../rollout-*.jsonl), and what `codex exec --json` prints.

A session holds the items of the Responses API, and does not say where one reply ends. So a reply lasts until the
model is given something, or until its tokens are counted. Early versions wrote that count before the reply's items,
and later ones write it after them.
"""

from collections.abc import Iterable

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text, display
from ratatoskr.core.pointer import lookup, pick
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.fields import error_message, objects
from ratatoskr.dialects.logs.conversation import (
    Log,
    Mark,
    Reply,
    model_says,
    model_thinks,
    time_of,
    usage_from,
    user_says,
)
from ratatoskr.dialects.logs.messages import as_json, response_items
from ratatoskr.dialects.requests import result_element, system_text

_NOT_FOR_THE_MODEL = ("ghost_snapshot", "other", None)
_EXEC_CALLS = ("command_execution", "mcp_tool_call", "file_change", "web_search", "collab_tool_call")
_PARENT = ["/parent_thread_id", "/source/subagent/thread_spawn/parent_thread_id"]


def recognises_session(line: JsonObject) -> bool:
    is_of_the_first_versions = line.get("record_type") == "state" or {"id", "timestamp", "instructions"} <= line.keys()
    has_a_payload = line.get("type") in ("session_meta", "response_item", "event_msg") and "payload" in line
    return has_a_payload or is_of_the_first_versions


def read_session(lines: Iterable[JsonObject], log: Log) -> None:
    """A sub-agent has a session file of its own, which names its parent."""
    sessions = [_Session(log, None)]
    sessions[0].read(lines)
    seen = {sessions[0].id}
    for parent in sessions:
        for _, others_lines in log.find_files("rollout-*.jsonl", parent.id) if parent.id else ():
            meta = as_object(pick(others_lines, "/0/payload"))
            if pick(meta, _PARENT) == parent.id and as_text(meta.get("id")) not in seen:
                seen.add(as_text(meta.get("id")))
                sessions.append(_Session(log, parent))
                sessions[-1].read(others_lines)


class _Session:
    def __init__(self, log: Log, parent: "_Session | None") -> None:
        self.id = ""
        self._parent = parent
        self._conversation = log.conversation()
        self._model = ""
        self._open: Reply | None = None  # the reply to which the model's next item belongs
        self._uncounted: Reply | None = None  # the reply to which the next count belongs
        self._early_count: tuple[JsonObject, int | None] | None = None
        self._total: Json = None
        self._has_usage_records = False
        self._typed = ""  # what an event says that the user typed, which is usually an item too
        self._prompts: list[Mark] = []  # the point before each of the user's turns
        self._items: set[int] = set()  # hashes, by which a fork's copy of this history is known
        self._results: list[Element] = []

    def read(self, lines: Iterable[JsonObject]) -> None:
        is_inherited = False
        for line in lines:
            kind, payload = line.get("type"), as_object(line.get("payload"))
            if kind == "session_meta" and self.id:
                is_inherited = self._parent is not None
            elif kind == "session_meta":
                self._begin(payload)
                is_inherited = self._parent is not None and bool(payload.get("forked_from_id"))
            elif is_inherited and self._parent and hash(display(payload)) in self._parent._items:
                self._total = lookup(payload, "/info/total_token_usage") or self._total
                self._conversation.give(response_items([payload]) if kind == "response_item" else ())
            else:
                self._items.add(hash(display(payload)))
                self._take(line, payload, time_of(line.get("timestamp")))

    def _begin(self, meta: JsonObject) -> None:
        self.id = as_text(meta.get("id"))
        self._conversation.instruct(system_text(lookup(meta, "/base_instructions/text")))
        if self._parent:  # the result of the call that started it gives its id
            calls = (result.id for result in self._parent._results if self.id in display(result.value))
            self._conversation.called_by = next(calls, "")

    def _take(self, line: JsonObject, payload: JsonObject, time: int | None) -> None:
        match line.get("type"):
            case "response_item":
                self._item(payload, time)
            case "event_msg":
                self._event(payload, time)
            case "turn_context":
                self._model, self._uncounted = as_text(payload.get("model")) or self._model, None
            case "token_usage_record":
                self._has_usage_records = True
                self._count(payload.get("usage"), time)
            case "compacted":
                self._compacted(payload, time)
            case _ if "payload" not in line:  # the first versions wrote bare items
                self._item(line, time)

    def _item(self, item: JsonObject, time: int | None) -> None:
        elements = [] if item.get("type") in _NOT_FOR_THE_MODEL else response_items([item])
        if not elements:
            return
        if elements[0].role == "assistant":
            reply = self._open or self._begin_reply(time)
            reply.add(elements)
            reply.end = reply.end if reply.usage else time
            return
        self._leave_out_the_tools_time(item)
        self._open = None
        self._results += (element for element in elements if element.kind == "result")
        self._conversation.give(elements, time)

    def _leave_out_the_tools_time(self, result: JsonObject) -> None:
        """Early versions ran a tool before they wrote anything of the reply that called it."""
        reply = self._open
        if reply and reply.usage and reply.end:
            seconds = lookup(as_json(result.get("output")), "/metadata/duration_seconds")
            if type(seconds) in (int, float) and 0 < seconds * 1e6 < reply.end - (reply.start or 0):
                reply.end -= round(seconds * 1e6)

    def _begin_reply(self, time: int | None) -> Reply:
        self._give_typed()
        reply = self._open = self._uncounted = self._conversation.reply(time, model=self._model)
        if self._early_count:
            (reply.usage, reply.end), self._early_count, self._uncounted = self._early_count, None, None
        return reply

    def _give_typed(self) -> None:
        given = (as_text(element.value) for message in self._conversation.waiting for element in message.elements)
        if self._typed and not any(self._typed in text for text in given):
            self._conversation.give([user_says(self._typed)])
        self._typed = ""

    def _event(self, event: JsonObject, time: int | None) -> None:
        conversation = self._conversation
        match event.get("type"):
            case "token_count" if not self._has_usage_records:
                total = lookup(event, "/info/total_token_usage")
                if total and total != self._total:  # the last count is repeated whenever the rate limits change
                    self._total = total
                    self._count(lookup(event, "/info/last_token_usage") or total, time)
            case "task_started" | "turn_started":
                self._prompts.append(conversation.mark())
            case "user_message":
                self._typed, self._open, self._uncounted = as_text(event.get("message")), None, None
            case "thread_rolled_back" if type(count := event.get("num_turns")) is int and 0 < count <= len(
                self._prompts
            ):
                conversation.go_back(self._prompts[-count])
                del self._prompts[-count:]
            case "turn_aborted":
                self._open = None
                conversation.abort(time)
            case "stream_error":
                conversation.retry(error_message(event), time)
            case "error" | "task_complete" | "turn_complete" if event["type"] == "error" or event.get("error"):
                self._give_typed()
                self._open = None
                conversation.fail(error_message(event), time)

    def _count(self, reported: Json, time: int | None) -> None:
        if (usage := usage_from(reported)) is None:
            return
        if self._early_count:  # that call left no item, but it was paid for
            self._begin_reply(time)
        if self._uncounted:
            self._uncounted.usage = usage
        else:
            self._early_count = usage, time
        self._open = self._uncounted = None

    def _compacted(self, compacted: JsonObject, time: int | None) -> None:
        if self._early_count:  # of the call that wrote the summary
            self._begin_reply(time)
        self._open = self._uncounted = None
        self._conversation.compact(time, is_counted=True)
        history = objects(compacted.get("replacement_history"))
        for item in history:
            self._conversation.give(response_items([as_object(item.get("item")) or item]), time)
        if not history:
            self._conversation.give([user_says(as_text(compacted.get("message")))], time)


def recognises_exec(line: JsonObject) -> bool:
    if line.get("type") == "item.completed":
        return lookup(line, "/item/type") in ("agent_message", "command_execution")
    return line.get("type") == "thread.started" and "thread_id" in line


def read_exec(lines: Iterable[JsonObject], log: Log) -> None:
    """This has no prompts and no times, and counts tokens only for a whole task. A tool's result ends a reply."""
    conversation = log.conversation()
    reply: Reply | None = None
    started: set[str] = set()
    for line in lines:
        item = as_object(line.get("item"))
        match line.get("type"):
            case "thread.started":
                conversation, reply, started = log.conversation(), None, set()
            case "item.started" | "item.completed":
                is_complete, item_id = line["type"] == "item.completed", as_text(item.get("id"))
                if item_id not in started and (parts := _exec_parts(item, is_complete=is_complete)):
                    started.add(item_id)
                    reply = reply or conversation.reply(None)
                    reply.add(parts)
                if is_complete and item.get("type") in _EXEC_CALLS:
                    conversation.give([_exec_result(item)])
                    reply = None
            case "turn.completed" if conversation.last:
                conversation.last.usage, reply = usage_from(line.get("usage")), None
            case "error":
                conversation.retry(error_message(line), None)
            case "turn.failed":
                conversation.fail(error_message(line), None)
                reply = None


def _exec_parts(item: JsonObject, *, is_complete: bool) -> list[Element]:
    kind, text = item.get("type"), as_text(item.get("text"))
    if kind in _EXEC_CALLS:
        arguments = pick(item, ["/command", "/arguments", "/changes", "/query", "/prompt"])
        return [Element("", "call", "assistant", arguments, as_text(item.get("id")), as_text(item.get("tool") or kind))]
    if is_complete and kind in ("agent_message", "reasoning"):
        return [model_says(text) if kind == "agent_message" else model_thinks(text)]
    return []


def _exec_result(item: JsonObject) -> Element:
    result = pick(item, ["/aggregated_output", "/result", "/error", "/status", "/query"])
    return result_element("", item.get("id"), result, failed=item.get("status") in ("failed", "declined"))
