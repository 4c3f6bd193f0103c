"""Read Gemini CLI's sessions (~/.gemini/tmp/*/chats), and what `gemini --output-format stream-json` prints.

A session is one JSON document in early versions. In later ones it is JSON lines: a message is written again whenever
it changes, and `$set`, `$patch` and `$rewindTo` lines edit what came before. A reply holds its calls' results too.
"""

import glob
from collections.abc import Iterable

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.core.pointer import lookup, pick
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.fields import error_message, first_text, objects
from ratatoskr.dialects.logs.conversation import (
    Conversation,
    Log,
    Mark,
    Reply,
    model_says,
    model_thinks,
    time_of,
    total_of,
    usage_of,
    user_says,
)
from ratatoskr.dialects.logs.messages import gemini_contents
from ratatoskr.dialects.requests import result_element


def recognises_session(line: JsonObject) -> bool:
    return ("sessionId" in line and "projectHash" in line) or (line.get("type") == "gemini" and "id" in line)


def read_session(lines: Iterable[JsonObject], log: Log) -> None:
    """Sub-agents' sessions are in a folder that has the session's id for its name."""
    callers: dict[str, str] = {}
    if session := _read_one(lines, log, callers):
        for _, agents_lines in log.find_files(f"{glob.escape(session)}/*.json*", "sessionId"):
            _read_one(agents_lines, log, callers)


def _read_one(lines: Iterable[JsonObject], log: Log, callers: dict[str, str]) -> str:
    """Read one agent's session, and return its id. `callers` has the call that started each sub-agent."""
    session, messages = _latest_versions(lines)
    conversation = log.conversation(callers.get(session, ""))
    marks: dict[str, Mark] = {}
    for message in messages:
        time, kind = time_of(message.get("timestamp")), message.get("type")
        marks[as_text(message.get("id"))] = conversation.mark()
        if "$rewindTo" in message and (mark := marks.get(as_text(message["$rewindTo"]))):
            conversation.go_back(mark)
        elif kind == "gemini":
            _add_reply(conversation, message, time)
            callers |= {
                as_text(call["agentId"]): as_text(call.get("id")) for call in _calls(message) if "agentId" in call
            }
        elif kind == "user":
            answered = {element.id for given in conversation.waiting for element in given.elements}
            elements = _elements("user", message.get("content"))
            conversation.give((part for part in elements if part.kind != "result" or part.id not in answered), time)
        elif kind == "error" and "API Error" in as_text(message.get("content")):
            conversation.fail(message["content"], time)
        elif kind in ("info", "warning", "error") and (text := as_text(message.get("content"))):
            log.remark(text, time)
    return session


def _latest_versions(lines: Iterable[JsonObject]) -> tuple[str, list[JsonObject]]:
    """Return the session's id, and its messages and rewinds in the order in which each first came."""
    session = ""
    messages: dict[str | int, JsonObject] = {}
    for line in lines:
        session = session or as_text(line.get("sessionId"))
        listed = objects(pick(line, ["/messages", "/$set/messages"]))
        for message in [line] if "type" in line or "$rewindTo" in line else listed:
            messages[as_text(message.get("id")) or len(messages)] = message
        patch = as_object(line.get("$patch"))
        for update in [patch, *objects(patch.get("updates"))]:
            if patched := messages.get(as_text(update.get("id"))):
                results = {as_text(call.get("id")): call for call in _calls(update)}
                patched["toolCalls"] = [call | results.get(as_text(call.get("id")), {}) for call in _calls(patched)]
                patched["content"] = update.get("content", patched.get("content"))
    return session, list(messages.values())


def _calls(message: JsonObject) -> list[JsonObject]:
    return objects(message.get("toolCalls"))


def _elements(role: str, content: Json) -> list[Element]:
    """Content is a text, a part, or a list of either."""
    parts = [{"text": part} if isinstance(part, str) else part for part in as_list(content) or [content] if part]
    return gemini_contents([{"role": role, "parts": parts}]) if parts else []


def _add_reply(conversation: Conversation, message: JsonObject, time: int | None) -> None:
    reply, tokens = conversation.reply(time, model=as_text(message.get("model"))), as_object(message.get("tokens"))
    thoughts = (
        ": ".join(filter(None, (as_text(thought.get("subject")), as_text(thought.get("description")))))
        for thought in objects(message.get("thoughts"))
    )
    reply.add([model_thinks("\n\n".join(thoughts))])
    said = _elements("model", message.get("content"))
    reply.add(part for part in said if part.kind != "call" or not _calls(message))
    reply.usage = usage_of(
        input=total_of(tokens, "input", "tool"),
        output=total_of(tokens, "output", "thoughts"),
        cached=tokens.get("cached"),
        reasoning=tokens.get("thoughts"),
    )
    for call in _calls(message):
        call_id, name = as_text(call.get("id")), as_text(call.get("name"))
        reply.add([Element("", "call", "assistant", call.get("args"), call_id, name)])
        response = pick(call, ["/result/0/functionResponse/response", "/result", "/resultDisplay"])
        if response is not None:
            has_failed = call.get("status") in ("error", "cancelled")
            result = result_element("", call_id, _unwrapped(response), name=name, failed=has_failed)
            conversation.give([result], time_of(call.get("timestamp")))


def _unwrapped(response: Json) -> Json:
    wrapped = as_object(response)
    return next(iter(wrapped.values())) if list(wrapped) in (["output"], ["error"]) else response


def recognises_stream(line: JsonObject) -> bool:
    return line.get("type") == "init" and {"session_id", "model", "timestamp"} <= line.keys()


def read_stream(lines: Iterable[JsonObject], log: Log) -> None:
    """Tokens are counted only for the whole run, so the last reply has them all."""
    conversation, model = log.conversation(), ""
    reply: Reply | None = None
    for line in lines:
        kind, time, call_id = line.get("type"), time_of(line.get("timestamp")), as_text(line.get("tool_id"))
        if kind == "init":
            conversation, model, reply = log.conversation(), as_text(line.get("model")), None
        elif kind == "tool_use" or (kind, line.get("role")) == ("message", "assistant"):
            reply = reply if reply and not conversation.waiting else conversation.reply(time, model=model)
            reply.end = time
            _extend(reply, line)
        elif kind == "message":
            conversation.give([user_says(as_text(line.get("content")))], time)
        elif kind == "tool_result":
            output = first_text(line, "output") or lookup(line, "/error/message") or ""
            conversation.give([result_element("", call_id, output, failed=line.get("status") == "error")], time)
        elif kind == "result":
            stats = as_object(line.get("stats"))
            if reply:
                counts = {"input": stats.get("input_tokens"), "output": stats.get("output_tokens")}
                reply.usage = usage_of(**counts, cached=stats.get("cached"))
            if line.get("status") == "error":
                conversation.fail(error_message(line), time)


def _extend(reply: Reply, line: JsonObject) -> None:
    if line["type"] == "tool_use":
        call_id, name = as_text(line.get("tool_id")), as_text(line.get("tool_name"))
        reply.add([Element("", "call", "assistant", line.get("parameters"), call_id, name)])
    elif reply.parts and reply.parts[-1].kind == "text":
        reply.parts[-1].value += as_text(line.get("content"))
    else:
        reply.add([model_says(as_text(line.get("content")))])
