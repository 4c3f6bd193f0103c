"""Read the sessions of the pi coding agent (~/.pi/agent/sessions), and what `pi --mode json` prints.

From version 2 of the format, each line names its parent, so that one file can hold several branches.
"""

from collections.abc import Iterable

from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.fields import first_text
from ratatoskr.dialects.logs.conversation import Conversation, Log, Mark, time_of, total_of, usage_of, user_says
from ratatoskr.dialects.logs.messages import elements_in
from ratatoskr.dialects.requests import result_element, user_text

_FINISHES = {"toolUse": "tool_use", "error": "", "aborted": ""}


def recognises(line: JsonObject) -> bool:
    if line.get("type") == "session":
        return {"id", "cwd", "timestamp"} <= line.keys()
    return line.get("type") in ("message", "message_end") and "stopReason" in as_object(line.get("message"))


def read(lines: Iterable[JsonObject], log: Log) -> None:
    conversation = log.conversation()
    before: dict[str, Mark] = {}  # the point before each line, by its id or else its number
    after: dict[str, Mark] = {}
    latest = ""
    for number, line in enumerate(lines):
        parent = as_text(line.get("parentId"))
        if "parentId" in line and parent != latest:
            conversation.go_back(after.get(parent, conversation.mark()) if parent else Mark(None, [], 0))
        latest = as_text(line.get("id")) if "parentId" in line else ""
        before[latest or str(number)] = conversation.mark()
        time = time_of(line.get("timestamp"))
        match line.get("type"):
            case "message" | "message_end":
                _add_message(conversation, as_object(line.get("message")), time)
            case "custom_message" | "branch_summary":
                conversation.give(user_text(line.get("content") or line.get("summary")), time)
            case "compaction":
                first_kept = before.get(str(line.get("firstKeptEntryId", line.get("firstKeptEntryIndex"))))
                kept = conversation.since(first_kept) if first_kept else []
                conversation.compact(time)
                for message in [[user_says(as_text(line.get("summary")))], *kept]:
                    conversation.give(message, time)
        after[latest] = conversation.mark()


def _add_message(conversation: Conversation, message: JsonObject, written: int | None) -> None:
    """A reply's own timestamp is when it was asked for, and its line's is when it had ended."""
    began = time_of(message.get("timestamp"))
    time = written or began
    match message.get("role"):
        case "assistant":
            _add_reply(conversation, message, began, written)
        case "toolResult":
            call_id, name, failed = message.get("toolCallId"), message.get("toolName"), bool(message.get("isError"))
            conversation.give([result_element("", call_id, message.get("content"), name=name, failed=failed)], time)
        case "bashExecution":  # a command that the user ran
            if not message.get("excludeFromContext"):
                text = f"$ {as_text(message.get('command'))}\n{as_text(message.get('output'))}"
                conversation.give([user_says(text)], time)
        case _:
            conversation.give(user_text(message.get("content") or message.get("summary")), time)


def _add_reply(conversation: Conversation, message: JsonObject, start: int | None, end: int | None) -> None:
    reply = conversation.reply(end, model=as_text(message.get("model")), start=start)
    reply.add(elements_in(message))
    stop, usage = as_text(message.get("stopReason")), as_object(message.get("usage"))
    reply.finish, reply.is_aborted = _FINISHES.get(stop, stop), stop == "aborted"
    if stop == "error":
        reply.error = first_text(message, "errorMessage", "stopReason")
    reply.usage = usage_of(
        input=total_of(usage, "input", "cacheRead", "cacheWrite"),
        output=usage.get("output"),
        cached=usage.get("cacheRead"),
        cache_write=usage.get("cacheWrite"),
        cost=lookup(usage, "/cost/total"),
    )
