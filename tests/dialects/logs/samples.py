"""One conversation in every format: a question, a call of `tide`, its result and an answer."""

import json

from tests.dialects.logs.support import at

ASK, PORT, RESULT, ANSWER = "High tide?", {"port": "Skarvik"}, "14:10", "At 14:10."
COUNTS = {"input_tokens": 70, "output_tokens": 5}
CHAT_CALL = {"id": "k", "type": "function", "function": {"name": "tide", "arguments": json.dumps(PORT)}}
CHAT = [
    {"role": "user", "content": ASK},
    {"role": "assistant", "content": None, "tool_calls": [CHAT_CALL]},
    {"role": "tool", "tool_call_id": "k", "content": RESULT},
    {"role": "assistant", "content": ANSWER},
]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASK}]},
    {"type": "function_call", "call_id": "k", "name": "tide", "arguments": json.dumps(PORT)},
    {"type": "function_call_output", "call_id": "k", "output": RESULT},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
]
CONTENTS = [
    {"role": "user", "parts": [{"text": ASK}]},
    {"role": "model", "parts": [{"functionCall": {"id": "k", "name": "tide", "args": PORT}}]},
    {"role": "user", "parts": [{"functionResponse": {"id": "k", "name": "tide", "response": RESULT}}]},
    {"role": "model", "parts": [{"text": ANSWER}]},
]


def text(words):
    return {"type": "text", "text": words}


def use(call_id="k", name="tide", arguments=PORT):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id="k", content=RESULT, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def claude(second, role, *content, reply=None, **more):
    message = {"role": role, "content": list(content)}
    if role == "assistant":
        message |= {"id": reply or f"m{second}", "model": "elm", "usage": COUNTS}
    return {"type": role, "sessionId": "s", "uuid": f"u{second}", "timestamp": at(second), "message": message, **more}


def codex(second, kind, payload):
    return {"timestamp": at(second), "type": kind, "payload": payload}


def codex_count(second, total):
    info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": COUNTS}
    return codex(second, "event_msg", {"type": "token_count", "info": info})


def pi(second, role, *content, **more):
    if role == "assistant":
        more = {
            "usage": {"input": 30, "cacheRead": 40, "output": 5, "cost": {"total": 0.5}},
            "stopReason": "stop",
        } | more
    return {"type": "message", "timestamp": at(second), "message": {"role": role, "content": list(content), **more}}


def span(name, start, end, attributes, parent="", **more):
    pairs = [
        {"key": key, "value": {"stringValue": value if isinstance(value, str) else json.dumps(value)}}
        for key, value in attributes.items()
    ]
    times = {"startTimeUnixNano": f"17723556{start:02}000000000", "endTimeUnixNano": f"17723556{end:02}000000000"}
    return {"traceId": "t", "spanId": name, "parentSpanId": parent, "name": name, "attributes": pairs, **times, **more}


def otlp(*spans, library="one"):
    return {"resourceSpans": [{"scopeSpans": [{"scope": {"name": library}, "spans": list(spans)}]}]}


def flattened(value, prefix):
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for step, inner in items for key, leaf in flattened(inner, f"{prefix}.{step}").items()}


MODEL_CALL = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 70, "gen_ai.usage.output_tokens": 5}
PARTS = [
    {"role": "user", "parts": [{"type": "text", "content": ASK}]},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "k", "name": "tide", "arguments": PORT}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "k", "response": RESULT}]},
    {"role": "assistant", "parts": [{"type": "text", "content": ANSWER}]},
]


def conventions(count):
    return MODEL_CALL | {"gen_ai.input.messages": PARTS[:count], "gen_ai.output.messages": [PARTS[count]]}


def openllmetry(count):
    return MODEL_CALL | flattened(CHAT[:count], "gen_ai.prompt") | flattened([CHAT[count]], "gen_ai.completion")


def openinference(count):
    wrapped = [{"message": message} for message in CHAT]
    wrapped[1] = {"message": {"role": "assistant", "tool_calls": [{"tool_call": CHAT_CALL}]}}
    counts = {"openinference.span.kind": "LLM", "llm.token_count.prompt": 70, "llm.token_count.completion": 5}
    return (
        counts | flattened(wrapped[:count], "llm.input_messages") | flattened([wrapped[count]], "llm.output_messages")
    )


def adk(count):
    request, response = {"contents": CONTENTS[:count]}, {"content": CONTENTS[count]}
    return MODEL_CALL | {"gcp.vertex.agent.llm_request": request, "gcp.vertex.agent.llm_response": response}


def ai_sdk(count):
    call = {"toolCallId": "k", "toolName": "tide", "input": PORT}
    answer = {"type": "tool-result", "toolCallId": "k", "output": {"type": "text", "value": RESULT}}
    messages = [CHAT[0], {"role": "assistant", "content": [call | {"type": "tool-call"}]}]
    messages.append({"role": "tool", "content": [answer]})
    said = {"ai.response.toolCalls": [call]} if count == 1 else {"ai.response.text": ANSWER}
    return MODEL_CALL | {"ai.operationId": "ai.streamText.doStream", "ai.prompt.messages": messages[:count]} | said


def events(count):
    listed = [message | {"event.name": f"gen_ai.{message['role']}.message"} for message in CHAT[:count]]
    return MODEL_CALL | {"events": [*listed, {"event.name": "gen_ai.choice", "message": CHAT[count]}]}


def jaeger(count):
    tags = [{"key": key, "value": value} for key, value in openllmetry(count).items()]
    return {"traceID": "t", "spanID": f"s{count}", "startTime": 1772355600 * 10**6 + count, "duration": 1, "tags": tags}


GEMINI_TOKENS = {"input": 70, "output": 3, "thoughts": 2}
GEMINI_CALL = {"id": "k", "name": "tide", "args": PORT}
GEMINI_RESULT = {"result": [{"functionResponse": {"response": {"output": RESULT}}}], "status": "success"}
GEMINI = [
    {"id": "a", "type": "user", "content": ASK},
    {"id": "b", "type": "gemini", "content": "", "toolCalls": [GEMINI_CALL | GEMINI_RESULT]},
    {"id": "c", "type": "gemini", "content": ANSWER, "tokens": GEMINI_TOKENS},
]
ATIF_STEPS = [
    {"step_id": 1, "source": "user", "message": ASK},
    {
        "source": "agent",
        "tool_calls": [{"tool_call_id": "k", "function_name": "tide", "arguments": PORT}],
        "observation": {"results": [{"source_call_id": "k", "content": RESULT}]},
    },
    {"source": "agent", "message": ANSWER, "metrics": {"prompt_tokens": 70, "completion_tokens": 5}},
]
EXEC_CALL = {"id": "k", "type": "mcp_tool_call", "tool": "tide", "arguments": PORT}
COUNTED_ANSWER = CHAT[3] | {"usage": COUNTS}

# Each is the JSON lines of a file.
LOGS = {
    "claude code": [
        {"type": "file-history-snapshot"},
        claude(0, "user", text(ASK)),
        claude(2, "assistant", use()),
        claude(3, "user", result()),
        claude(7, "assistant", text(ANSWER)),
    ],
    "codex": [
        codex(0, "session_meta", {"id": "s"}),
        *(codex(second, "response_item", item) for second, item in enumerate(ITEMS[:3])),
        codex_count(2, 70),
        codex_count(2, 70),
        codex(4, "response_item", ITEMS[3]),
        codex_count(4, 140),
    ],
    "codex with early counts": [
        codex(0, "response_item", ITEMS[0]),
        codex_count(1, 70),
        *(codex(1, "response_item", item) for item in ITEMS[1:3]),
        codex_count(4, 140),
        codex(4, "response_item", ITEMS[3]),
    ],
    "codex with usage records": [
        *(codex(1, "response_item", item) for item in ITEMS),
        codex(1, "token_usage_record", {"usage": COUNTS}),
        codex_count(4, 70),
    ],
    "codex exec": [
        {"type": "thread.started", "thread_id": "t"},
        {"type": "item.started", "item": EXEC_CALL},
        {"type": "item.completed", "item": EXEC_CALL | {"result": RESULT}},
        {"type": "item.completed", "item": {"id": "m", "type": "agent_message", "text": ANSWER}},
        {"type": "turn.completed", "usage": COUNTS},
    ],
    "gemini cli": [{"sessionId": "s", "projectHash": "p", "messages": GEMINI}],
    "gemini cli in lines": [
        {"sessionId": "s", "projectHash": "p"},
        GEMINI[0],
        GEMINI[1] | {"toolCalls": [GEMINI_CALL]},
        {"$set": {"lastUpdated": at(1)}},
        GEMINI[1],
        {"id": "r", "type": "user", "content": CONTENTS[2]["parts"]},
        GEMINI[2],
    ],
    "gemini cli's stream": [
        {"type": "init", "session_id": "s", "model": "elm", "timestamp": at(0)},
        {"type": "message", "role": "user", "content": ASK},
        {"type": "tool_use", "tool_name": "tide", "tool_id": "k", "parameters": PORT},
        {"type": "tool_result", "tool_id": "k", "status": "success", "output": RESULT},
        *({"type": "message", "role": "assistant", "content": piece} for piece in ("At ", "14:10.")),
        {"type": "result", "status": "success", "stats": COUNTS},
    ],
    "pi": [
        {"type": "session", "id": "s", "cwd": "/", "timestamp": at(0)},
        pi(0, "user", text(ASK)),
        pi(2, "assistant", {"type": "toolCall", "id": "k", "name": "tide", "arguments": PORT}, stopReason="toolUse"),
        pi(3, "toolResult", text(RESULT), toolCallId="k"),
        pi(7, "assistant", text(ANSWER)),
    ],
    "atif": [{"schema_version": "ATIF-v1.7", "steps": ATIF_STEPS}],
    "chat": [[*CHAT[:3], COUNTED_ANSWER]],
    "a message to a line": [*CHAT[:3], COUNTED_ANSWER],
    "anthropic": [
        [CHAT[0], {"role": "assistant", "content": [use()]}, {"role": "user", "content": [result()]}, COUNTED_ANSWER]
    ],
    "responses": [[*ITEMS[:3], COUNTED_ANSWER]],
    "contents": [[*CONTENTS[:3], COUNTED_ANSWER]],
    "swe-agent": [
        {"history": [*CHAT[:2], {"role": "tool", "tool_call_ids": ["k"], "content": RESULT}, COUNTED_ANSWER]}
    ],
    "mini-swe-agent": [
        {"messages": [*CHAT[:3], CHAT[3] | {"extra": {"response": {"usage": COUNTS}}}, {"role": "exit", "content": ""}]}
    ],
    "tau-bench": [[{"task_id": 1, "traj": [*CHAT[:3], COUNTED_ANSWER]}]],
    "jaeger": [{"data": [{"spans": [jaeger(3), jaeger(1)]}]}],
} | {
    spelling.__name__: [otlp(span("b", 3, 7, spelling(3))), otlp(span("a", 0, 2, spelling(1)))]
    for spelling in (conventions, openllmetry, openinference, adk, ai_sdk, events)
}
