"""Read Claude Code's session files (~/.claude/projects), and what `claude -p --output-format stream-json` prints.

Each block of a reply is a line of its own, and the lines of one reply share `message.id`. Tools' results may come
between them. A sub-agent's lines are in the same file, in `agent-*.jsonl` beside it or under `SESSION/subagents`.
"""

import glob
from collections.abc import Iterable

from ratatoskr.core import units
from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.core.pointer import lookup, pick
from ratatoskr.dialects.fields import error_message, first_text
from ratatoskr.dialects.logs.conversation import (
    Conversation,
    Log,
    Mark,
    Reply,
    model_says,
    model_thinks,
    time_of,
    usage_from,
)
from ratatoskr.dialects.requests import content_elements, content_text, user_text

_INTERRUPTED = "[Request interrupted by user"
_MOST_CHARACTERS_A_TOKEN = 12


def recognises(line: JsonObject) -> bool:
    kind = line.get("type")
    if "session_id" in line:
        is_init = (kind, line.get("subtype")) == ("system", "init")
        return is_init or kind == "stream_event" or _has_message(line)
    if "sessionId" in line or "parentUuid" in line:
        return "isSidechain" in line or kind == "queue-operation" or _has_message(line)
    return kind == "file-history-snapshot" or (kind == "summary" and "leafUuid" in line)


def _has_message(line: JsonObject) -> bool:
    return line.get("type") in ("user", "assistant") and "role" in as_object(line.get("message"))


def read(lines: Iterable[JsonObject], log: Log) -> None:
    session = _Session(log)
    for line in lines:
        session.take(line)
    for name in list(session.names):
        folder = f"{glob.escape(name)}/subagents/**"
        for pattern in ("agent-*.jsonl", f"{folder}/agent-*.jsonl"):
            for _, agents_lines in log.find_files(pattern, name):
                for line in agents_lines:
                    if line.get("isSidechain") and line.get("sessionId") == name:
                        session.take(line)
        for file, details in log.find_files(f"{folder}/agent-*.meta.json", "toolUseId"):
            agent = file.removeprefix("agent-").removesuffix(".meta.json")
            session.link(agent, as_text(pick(details, "/0/toolUseId")))
    session.end()


class _Session:
    def __init__(self, log: Log) -> None:
        self.names: dict[str, None] = {}  # a resumed session's file may have lines of several
        self._log = log
        self._agents: dict[str, Conversation] = {}
        self._callers: dict[str, str] = {}  # by the id of a sub-agent, the call that started it
        self._lines: dict[str, tuple[Conversation, Mark]] = {}  # by uuid, the point just after that line
        self._replies: dict[str, Reply] = {}  # by the id of the message
        self._streamed: dict[Conversation, list[JsonObject]] = {}  # deltas whose block has not come whole yet
        self._totalled = 0  # how many replies earlier `result` lines have covered

    def take(self, line: JsonObject) -> None:
        uuid = as_text(line.get("uuid"))
        if uuid in self._lines:  # resuming and forking write earlier lines again
            return
        conversation, time = self._conversation_of(line), time_of(line.get("timestamp"))
        match line.get("type"), line.get("subtype"):
            case "assistant", _:
                self._assistant(conversation, line, time)
            case "user", _:
                self._user(conversation, line, time)
            case "stream_event", _:
                self._stream_event(conversation, as_object(line.get("event")))
            case "result", _:
                self._result(conversation, line)
            case "system", "compact_boundary":
                conversation.compact(time)
            case "system", "api_error" | "api_retry":
                conversation.retry(error_message(line.get("error") or "the API failed"), time)
            case "attachment", _ if lookup(line, "/attachment/type") == "queued_command":
                conversation.give(user_text(lookup(line, "/attachment/prompt")), time)
            case "progress", _:
                self.link(as_text(lookup(line, "/data/agentId")), as_text(line.get("parentToolUseID")))
        if uuid:
            self._lines[uuid] = conversation, conversation.mark()

    def link(self, agent: str, call_id: str) -> None:
        if agent and call_id:
            self._callers.setdefault(agent, call_id)

    def end(self) -> None:
        for agent, conversation in self._agents.items():
            conversation.called_by = self._callers.get(agent, conversation.called_by)
        for conversation, deltas in self._streamed.items():
            if deltas and conversation.last:
                thinking, text = ("".join(as_text(delta.get(key)) for delta in deltas) for key in ("thinking", "text"))
                conversation.last.add([model_thinks(thinking), model_says(text)])
                conversation.last.is_cut = not conversation.last.finish
        short = list(filter(_is_undercounted, self._log.replies[self._totalled :]))
        for reply in short:
            reply.left_out = "the output tokens were logged before the reply had ended"
        if short:
            self._log.warnings.append(
                f"the output tokens of {units.counted(len(short), 'reply', 'replies')} were logged before the reply "
                "had ended, so the output tokens and the cost are too low"
            )

    def _conversation_of(self, line: JsonObject) -> Conversation:
        call_id = as_text(line.get("parent_tool_use_id"))
        if not line.get("isSidechain"):
            key = call_id or as_text(line.get("session_id"))
            if name := as_text(line.get("sessionId")):
                self.names[name] = None
        elif parent := self._lines.get(as_text(line.get("parentUuid"))) if "agentId" not in line else None:
            return parent[0]  # early versions gave a sub-agent no id
        else:
            key = first_text(line, "agentId", "uuid")
        if key not in self._agents:
            self._agents[key] = self._log.conversation(call_id)
        return self._agents[key]

    def _assistant(self, conversation: Conversation, line: JsonObject, time: int | None) -> None:
        message = as_object(line.get("message"))
        if line.get("isApiErrorMessage") or line.get("error"):
            conversation.fail(content_text(message.get("content")), time)
        elif message.get("model") != "<synthetic>":  # which is Claude Code's own stand-in for a reply
            reply = self._reply_to(conversation, message, time)
            reply.add(content_elements("", "assistant", message.get("content")))
            self._streamed.pop(conversation, None)

    def _reply_to(self, conversation: Conversation, message: JsonObject, time: int | None) -> Reply:
        message_id = as_text(message.get("id"))
        reply = self._replies.get(message_id) if message_id else None
        if reply is None or reply is not conversation.last:  # some gateways give every reply the same id
            reply = self._replies[message_id] = conversation.reply(time, model=as_text(message.get("model")))
        reply.end = time or reply.end
        reply.finish = as_text(message.get("stop_reason")) or reply.finish
        usage = usage_from(message.get("usage"))
        if usage and usage.get("output_tokens", 0) >= _output_of(reply):
            reply.usage = usage
        return reply

    def _user(self, conversation: Conversation, line: JsonObject, time: int | None) -> None:
        elements = list(user_text(lookup(line, "/message/content")))
        if results := [element for element in elements if element.kind == "result"]:
            self.link(as_text(pick(line, ["/toolUseResult/agentId", "/tool_use_result/agentId"])), results[0].id)
        elif elements and as_text(elements[0].value).startswith(_INTERRUPTED):
            conversation.abort(time)
        elif not line.get("isMeta"):
            owner, mark = self._lines.get(as_text(line.get("parentUuid")), (None, None))
            if mark and owner is conversation and mark.last is not conversation.last:
                conversation.go_back(mark)
        conversation.give(elements, time)

    def _stream_event(self, conversation: Conversation, event: JsonObject) -> None:
        reply = conversation.last
        match event.get("type"):
            case "message_start":
                self._reply_to(conversation, as_object(event.get("message")), None)
            case "content_block_delta":
                self._streamed.setdefault(conversation, []).append(as_object(event.get("delta")))
            case "message_delta" if reply:
                reply.finish = as_text(lookup(event, "/delta/stop_reason"))
                if reply.usage and (final := usage_from(event.get("usage"))):
                    reply.usage["output_tokens"] = final.get("output_tokens", _output_of(reply))

    def _result(self, conversation: Conversation, line: JsonObject) -> None:
        """This line has the true total of output tokens. The last reply gets those that no line has counted."""
        covered = [reply for reply in self._log.replies[self._totalled :] if reply.conversation is conversation]
        total, last = usage_from(line.get("usage")), conversation.last
        if total and last and last.usage:
            self._totalled = len(self._log.replies)
            missing = total.get("output_tokens", 0) - sum(map(_output_of, covered))
            last.usage["output_tokens"] = _output_of(last) + max(missing, 0)
        if line.get("is_error") or as_text(line.get("subtype")).startswith("error"):
            conversation.fail(as_text(pick(line, ["/result", "/errors/0", "/subtype"])), None)


def _output_of(reply: Reply) -> int:
    return int((reply.usage or {}).get("output_tokens", 0))


def _is_undercounted(reply: Reply) -> bool:
    characters = sum(len(str(part.value)) for part in reply.parts)
    return bool(reply.usage) and not reply.finish and characters > _MOST_CHARACTERS_A_TOKEN * _output_of(reply)
