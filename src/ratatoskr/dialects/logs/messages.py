"""Read a plain list of messages, by itself or inside a trajectory such as SWE-agent's, mini-swe-agent's or tau-bench's.

`elements_in` reads one message of any common shape, and the other formats use it too.
"""

from collections.abc import Iterable

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text, loads_or
from ratatoskr.core.pointer import lookup, pick
from ratatoskr.dialects import gemini, openai_responses
from ratatoskr.dialects.elements import Element, Role
from ratatoskr.dialects.fields import first_text, objects
from ratatoskr.dialects.logs.conversation import Conversation, Log, model_says, time_of, usage_from, user_says
from ratatoskr.dialects.requests import (
    chat_message,
    content_elements,
    result_element,
    role_of,
    system_text,
    tool_element,
)

_LISTS_OF_MESSAGES = ("history", "messages", "traj", "trajectory", "conversation")
_LISTS_OF_RUNS = ("simulations", "samples")
_ROLES = {"human": "user", "ai": "assistant", "model": "assistant"}


def elements_in(message: JsonObject) -> list[Element]:
    """Read a message as OpenAI, Anthropic, Gemini, the AI SDK or OpenTelemetry's conventions spell it."""
    if message.get("object") == "response":
        return response_items(message.get("output"))
    if "role" not in message:
        return response_items([message]) if "type" in message else []
    role = _ROLES.get(as_text(message["role"]), message["role"])
    parts = objects(message.get("parts") or message.get("content"))
    if "parts" in message and not any("type" in part for part in parts):
        return gemini_contents([message])
    has_own_results = any(part.get("type") in ("tool_call_response", "tool-result") for part in parts)
    if role in ("tool", "function") and not has_own_results:
        call_id = pick(message, ["/tool_call_id", "/toolCallId", "/tool_call_ids/0", "/id"])
        return chat_message(message | {"tool_call_id": call_id, "content": _content_of(message)})
    if not parts:
        return chat_message(message | {"role": role})
    elements = [element for part in parts for element in _part_elements(role_of(role), part)]
    beside = chat_message(message | {"role": role, "content": None}) if role == "assistant" else []
    thinking = [element for element in beside if element.kind == "thinking"]
    return [*thinking, *elements, *(element for element in beside if element.kind == "call")]


def _content_of(message: JsonObject) -> Json:
    if parts := objects(message.get("parts")):
        return "".join(first_text(part, "content", "text") for part in parts)
    return message.get("content")


def _part_elements(role: Role, part: JsonObject) -> Iterable[Element]:
    call_id, name = first_text(part, "id", "toolCallId"), first_text(part, "name", "toolName")
    match part.get("type"):
        case "tool_call" | "tool-call" | "toolCall":
            return [Element("", "call", role, pick(part, ["/arguments", "/input", "/args"]), call_id, name)]
        case "tool_call_response" | "tool-result":
            result = pick(part, ["/response", "/result", "/output/value", "/output"])
            return [result_element("", call_id, result, name=name)]
        case "text" | "reasoning" | "thinking" if "content" in part:
            return content_elements("", role, part | {"text": part["content"]})
    return content_elements("", role, part)


def response_items(items: Json) -> list[Element]:
    """Read items of OpenAI's Responses API."""
    parsed = openai_responses.read_request("/responses", {"input": items})
    return parsed.elements if parsed else []


def gemini_contents(contents: Json, settings: JsonObject | None = None) -> list[Element]:
    """Read contents of Google's API, after the tools and the instruction in `settings`."""
    parsed = gemini.read_request(":generateContent", (settings or {}) | {"contents": contents})
    return parsed.elements if parsed else []


def tools_in(definitions: Json) -> list[Element]:
    return [element for tool in as_list(definitions) for element in tool_element(tool)]


def as_json(value: Json) -> Json:
    """Many logs hold JSON as text."""
    return loads_or(value, value) if isinstance(value, str) else value


def is_message(value: JsonObject) -> bool:
    """Only a message that is not the model's tells a conversation from a server's reply."""
    is_an_event = value.get("type", "message") != "message" or "event" in value
    has_content = "content" in value or "parts" in value
    return value.get("role") in ("system", "developer", "user", "human") and has_content and not is_an_event


def is_trajectory(value: JsonObject) -> bool:
    runs = (run for key in _LISTS_OF_RUNS for run in objects(value.get(key)))
    return bool(_messages_in(value) or _steps_in(value) or any(map(_messages_in, runs)))


def _messages_in(run: JsonObject) -> list[JsonObject]:
    lists = (objects(run.get(key)) for key in _LISTS_OF_MESSAGES)
    return next((messages for messages in lists if any(map(is_message, messages))), [])


def _steps_in(run: JsonObject) -> list[JsonObject]:
    return [step for step in objects(run.get("trajectory")) if "observation" in step and "response" in step]


def read_messages(messages: Iterable[JsonObject], log: Log) -> None:
    _read_run({}, messages, log)


def read_trajectories(values: Iterable[JsonObject], log: Log) -> None:
    """A file may hold many runs, and each is a thread."""
    for value in values:
        for run in [value, *(inner for key in _LISTS_OF_RUNS for inner in objects(value.get(key)))]:
            if messages := _messages_in(run):
                _read_run(run, messages, log)
            elif steps := _steps_in(run):  # SWE-agent writes these first, so a file that was cut has nothing else
                conversation = log.conversation()
                for step in steps:
                    conversation.reply(None).add([model_says(as_text(step["response"]))])
                    conversation.give([user_says(as_text(step["observation"]))])


def _read_run(run: JsonObject, messages: Iterable[JsonObject], log: Log) -> None:
    conversation = log.conversation()
    conversation.instruct([*tools_in(run.get("tools")), *system_text(run.get("system"))])
    model = as_text(pick(run, ["/model", "/info/config/model/model_name"]))
    follows_an_item = False  # the Responses API gives one reply as several items
    for message in messages:
        time = time_of(pick(message, ["/timestamp", "/extra/timestamp"]))
        if message.get("role") == "exit":  # mini-swe-agent's last word, which no model was given
            if lookup(message, "/extra/traceback"):
                conversation.fail(as_text(message.get("content")), time)
            continue
        elements = elements_in(message)
        if not elements or elements[0].role != "assistant" or message.get("is_demo"):
            conversation.give(elements, time)
        elif follows_an_item and conversation.last and not conversation.waiting:
            conversation.last.add(elements)
        else:
            _add_reply(conversation, message, elements, time, model)
        follows_an_item = "type" in message and ("role" not in message or "status" in message)
    if status := as_text(lookup(run, "/info/exit_status")):
        log.remark(f"the run ended with the status {status}", None)


def _add_reply(
    conversation: Conversation, message: JsonObject, elements: list[Element], time: int | None, model: str
) -> None:
    response = as_object(pick(message, ["/extra/response", "/raw_data"])) | message
    reply = conversation.reply(time, model=as_text(response.get("model")) or model)
    reply.add(elements)
    reply.finish = as_text(pick(response, ["/stop_reason", "/finish_reason", "/choices/0/finish_reason"]))
    reply.usage = usage_from(response.get("usage"))
    if reply.usage and (cost := pick(message, ["/extra/cost", "/cost"])):
        reply.usage["cost"] = cost
