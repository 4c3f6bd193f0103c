"""A healthy reply in each dialect, and ways to read one.

Every sample thinks "Check it.", says "It is cold." and, where its API can, calls `weather` for Oslo.
"""

import json

from ratatoskr.core.wire.items import EVENT, Item
from tests.support import exchange, sse, timeline_of

DONE = "[DONE]"
OSLO = {"city": "Oslo"}
NAMED = ("anthropic", "openai-responses")


def event(kind, **fields):
    return {"type": kind, **fields}


def chunk(finish=None, index=0, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    return {"id": "c1", "object": "chat.completion.chunk", "model": "elm", "choices": [choice]}


def fragment(index=None, id=None, name=None, arguments=None):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return chunk(tool_calls=[{key: value for key, value in call.items() if value is not None}])


def block(index, content, *deltas):
    return [
        event("content_block_start", index=index, content_block=content),
        *(event("content_block_delta", index=index, delta=delta) for delta in deltas),
        event("content_block_stop", index=index),
    ]


def message(*blocks, reason="end_turn"):
    start = {"id": "m1", "role": "assistant", "model": "elm", "content": [], "usage": {"input_tokens": 7}}
    return [
        event("message_start", message=start),
        *(each for events in blocks for each in events),
        event("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": 5}),
        event("message_stop"),
    ]


def output(index, item, *inner, added=None):
    return [
        event("response.output_item.added", output_index=index, item={**item, **(added or {})}),
        *({"output_index": index, "item_id": item.get("id"), **each} for each in inner),
        event("response.output_item.done", output_index=index, item=item),
    ]


def response(*outputs, **final):
    head = {"id": "r1", "object": "response", "model": "elm"}
    usage = {"input_tokens": 7, "output_tokens": 5}
    whole = {**head, "status": "completed", "output": [each[-1]["item"] for each in outputs], "usage": usage, **final}
    return [
        event("response.created", response={**head, "status": "in_progress", "output": []}),
        *(each for events in outputs for each in events),
        event(f"response.{whole['status']}", response=whole),
    ]


def step(index, start, *deltas):
    return [
        {"event_type": "step.start", "index": index, "step": start},
        *({"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas),
        {"event_type": "step.stop", "index": index},
    ]


def converse_block(index, *deltas, start=None):
    return [
        *([{"contentBlockStart": {"contentBlockIndex": index, "start": start}}] if start else []),
        *({"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}} for delta in deltas),
        {"contentBlockStop": {"contentBlockIndex": index}},
    ]


def candidate(*parts, **fields):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **fields}], "responseId": "g1"}


def line(done=False, **fields):
    return {"model": "elm", "message": {"role": "assistant", "content": "", **fields}, "done": done}


def rpc(result=None, id=1, **fields):
    return {"jsonrpc": "2.0", "id": id, **({} if result is None else {"result": result}), **fields}


def notification(name, **params):
    return {"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params}


def status(state, **fields):
    return rpc({"statusUpdate": {"taskId": "t1", "status": {"state": f"TASK_STATE_{state}", **fields}}})


def artifact(text, **flags):
    return rpc(
        {"artifactUpdate": {"taskId": "t1", "artifact": {"artifactId": "a", "parts": [{"text": text}]}, **flags}}
    )


def task(state, text=None):
    artifacts = [{"artifactId": "a", "parts": [{"text": text}]}] if text else []
    return rpc(
        {"task": {"id": "t1", "contextId": "x", "status": {"state": f"TASK_STATE_{state}"}, "artifacts": artifacts}}
    )


_TEXT_PART = event("output_text", text="It is cold.", annotations=[])
_CALL = event("function_call", id="fc1", call_id="k1", name="weather", arguments='{"city":"Oslo"}')
_COUNTS = {"promptTokenCount": 7, "candidatesTokenCount": 3, "thoughtsTokenCount": 2}
_TOTALS = {"done_reason": "stop", "prompt_eval_count": 7, "eval_count": 5}
_OLLAMA_CALLS = [{"function": {"name": "weather", "arguments": OSLO}}]
_GEMINI_CALL = {"functionCall": {"name": "weather", "args": OSLO}, "thoughtSignature": "sig"}
_INTERACTION = {
    "id": "i1",
    "model": "elm",
    "status": "requires_action",
    "usage": {"total_input_tokens": 7, "total_output_tokens": 3, "total_thought_tokens": 2},
}

STREAMS = {
    "bedrock": [
        {"messageStart": {"role": "assistant"}},
        *converse_block(0, {"reasoningContent": {"text": "Check it."}}, {"reasoningContent": {"signature": "sig"}}),
        *converse_block(1, {"text": "It is"}, {"text": " cold."}),
        *converse_block(
            2, {"toolUse": {"input": '{"city":"Oslo"}'}}, start={"toolUse": {"toolUseId": "k1", "name": "weather"}}
        ),
        {"messageStop": {"stopReason": "tool_use"}},
        {"metadata": {"usage": {"inputTokens": 7, "outputTokens": 5}}},
    ],
    "gemini-interactions": [
        {"event_type": "interaction.created", "interaction": {"id": "i1", "model": "elm", "status": "in_progress"}},
        *step(
            0,
            event("thought"),
            event("thought_summary", content=event("text", text="Check it.")),
            event("thought_signature", signature="sig"),
        ),
        *step(1, event("model_output"), event("text", text="It is"), event("text", text=" cold.")),
        *step(
            2,
            event("function_call", id="k1", name="weather", arguments={}),
            event("arguments_delta", arguments='{"city":"Oslo"}'),
        ),
        {"event_type": "interaction.completed", "interaction": _INTERACTION},
    ],
    "openai-chat": [
        chunk(role="assistant"),
        chunk(reasoning_content="Check it."),
        chunk(content="It is"),
        chunk(content=" cold."),
        fragment(0, "k1", "weather", '{"city":'),
        fragment(0, arguments='"Oslo"}'),
        chunk("tool_calls"),
        {"id": "c1", "choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}},
        DONE,
    ],
    "anthropic": message(
        block(
            0,
            event("thinking", thinking=""),
            event("thinking_delta", thinking="Check it."),
            event("signature_delta", signature="sig"),
        ),
        block(1, event("text", text=""), event("text_delta", text="It is"), event("text_delta", text=" cold.")),
        block(
            2,
            event("tool_use", id="k1", name="weather", input={}),
            event("input_json_delta", partial_json='{"city":'),
            event("input_json_delta", partial_json='"Oslo"}'),
        ),
        reason="tool_use",
    ),
    "openai-responses": [
        {**each, "sequence_number": number}
        for number, each in enumerate(
            response(
                output(
                    0,
                    event("reasoning", id="rs1", summary=[event("summary_text", text="Check it.")]),
                    event("response.reasoning_summary_text.delta", summary_index=0, delta="Check it."),
                    added={"summary": []},
                ),
                output(
                    1,
                    event("message", id="msg1", role="assistant", content=[_TEXT_PART]),
                    event("response.content_part.added", content_index=0, part=event("output_text", text="")),
                    event("response.output_text.delta", content_index=0, delta="It is"),
                    event("response.output_text.delta", content_index=0, delta=" cold."),
                    event("response.output_text.done", content_index=0, text="It is cold."),
                    event("response.content_part.done", content_index=0, part=_TEXT_PART),
                    added={"content": []},
                ),
                output(
                    2,
                    _CALL,
                    event("response.function_call_arguments.delta", delta='{"city":"Oslo"}'),
                    event("response.function_call_arguments.done", arguments='{"city":"Oslo"}'),
                    added={"arguments": ""},
                ),
            )
        )
    ],
    "ollama": [
        line(thinking="Check it."),
        line(content="It is"),
        line(content=" cold."),
        line(tool_calls=_OLLAMA_CALLS),
        line(done=True) | _TOTALS,
    ],
    "gemini": [
        candidate({"text": "Check it.", "thought": True}) | {"modelVersion": "elm"},
        candidate({"text": "It is"}),
        candidate({"text": " cold."}),
        candidate(_GEMINI_CALL, finishReason="STOP") | {"usageMetadata": _COUNTS},
    ],
    "ag-ui": [
        event("RUN_STARTED", threadId="t", runId="r"),
        event("REASONING_MESSAGE_START", messageId="m0"),
        event("REASONING_MESSAGE_CONTENT", messageId="m0", delta="Check it."),
        event("REASONING_MESSAGE_END", messageId="m0"),
        event("TOOL_CALL_START", toolCallId="k1", toolCallName="weather"),
        event("TOOL_CALL_ARGS", toolCallId="k1", delta='{"city":"Oslo"}'),
        event("TOOL_CALL_END", toolCallId="k1"),
        event("TOOL_CALL_RESULT", messageId="m2", toolCallId="k1", content="4 °C"),
        event("TEXT_MESSAGE_START", messageId="m1", role="assistant"),
        event("TEXT_MESSAGE_CONTENT", messageId="m1", delta="It is"),
        event("TEXT_MESSAGE_CONTENT", messageId="m1", delta=" cold."),
        event("TEXT_MESSAGE_END", messageId="m1"),
        event("RUN_FINISHED", threadId="t", runId="r", usage=[{"inputTokens": 7, "outputTokens": 5}]),
    ],
    "vercel-ai": [
        event("start", messageId="m1"),
        event("start-step"),
        event("reasoning-start", id="0"),
        event("reasoning-delta", id="0", delta="Check it."),
        event("reasoning-end", id="0"),
        event("tool-input-start", toolCallId="k1", toolName="weather"),
        event("tool-input-delta", toolCallId="k1", inputTextDelta='{"city":"Oslo"}'),
        event("tool-input-available", toolCallId="k1", toolName="weather", input=OSLO),
        event("tool-output-available", toolCallId="k1", output="4 °C"),
        event("finish-step"),
        event("start-step"),
        event("text-start", id="0"),
        event("text-delta", id="0", delta="It is"),
        event("text-delta", id="0", delta=" cold."),
        event("text-end", id="0"),
        event("finish-step"),
        event("finish", finishReason="stop", messageMetadata={"usage": {"inputTokens": 7, "outputTokens": 5}}),
        DONE,
    ],
    "mcp": [
        notification("progress", progressToken="p", progress=1, total=2),
        notification("message", level="info", data="asking"),
        rpc({"content": [event("text", text="It is"), event("text", text=" cold.")], "isError": False}),
    ],
    "a2a": [
        task("SUBMITTED"),
        status("WORKING"),
        artifact("It is"),
        artifact(" cold.", append=True, lastChunk=True),
        status("COMPLETED"),
    ],
}

DOCUMENTS = {
    "bedrock": {
        "output": {
            "message": {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "Check it.", "signature": "sig"}}},
                    {"text": "It is cold."},
                    {"toolUse": {"toolUseId": "k1", "name": "weather", "input": OSLO}},
                ],
            }
        },
        "stopReason": "tool_use",
        "usage": {"inputTokens": 7, "outputTokens": 5},
    },
    "gemini-interactions": _INTERACTION
    | {
        "steps": [
            event("thought", signature="sig", summary=[event("text", text="Check it.")]),
            event("model_output", content=[event("text", text="It is cold.")]),
            event("function_call", id="k1", name="weather", arguments=OSLO),
        ]
    },
    "openai-chat": {
        "id": "c1",
        "object": "chat.completion",
        "model": "elm",
        "choices": [
            {
                "index": 0,
                "message": {
                    "role": "assistant",
                    "reasoning_content": "Check it.",
                    "content": "It is cold.",
                    "tool_calls": [{"id": "k1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}],
                },
                "finish_reason": "tool_calls",
            }
        ],
        "usage": {"prompt_tokens": 7, "completion_tokens": 5},
    },
    "anthropic": event(
        "message",
        id="m1",
        role="assistant",
        model="elm",
        content=[
            event("thinking", thinking="Check it.", signature="sig"),
            event("text", text="It is cold."),
            event("tool_use", id="k1", name="weather", input=OSLO),
        ],
        stop_reason="tool_use",
        usage={"input_tokens": 7, "output_tokens": 5},
    ),
    "openai-responses": STREAMS["openai-responses"][-1]["response"],
    "ollama": line(done=True, thinking="Check it.", content="It is cold.", tool_calls=_OLLAMA_CALLS) | _TOTALS,
    "gemini": candidate(
        {"text": "Check it.", "thought": True}, {"text": "It is cold."}, _GEMINI_CALL, finishReason="STOP"
    )
    | {"usageMetadata": _COUNTS, "modelVersion": "elm"},
    "mcp": STREAMS["mcp"][-1],
    "a2a": task("COMPLETED", "It is cold."),
}


def framed(dialect, events):
    """Events as that dialect's server frames them. Bytes are sent as they are."""

    def frame(each):
        if isinstance(each, bytes):
            return each
        data = each if isinstance(each, str) else json.dumps(each)
        if dialect == "ollama":
            return data.encode() + b"\n"
        return sse(data, each.get("type") if dialect in NAMED and isinstance(each, dict) else None)

    return [frame(each) for each in events]


def read(dialect, events, **options):
    """The turn's last view, and its findings: a code, or `note:` and a code."""
    options.setdefault("content_type", "application/x-ndjson" if dialect == "ollama" else "text/event-stream")
    with timeline_of(exchange(framed(dialect, events), **{"url": "http://127.0.0.1/", **options})) as timeline:
        (view,) = timeline.view()
        findings = [observed.finding for observed in timeline.observed]
        return view, [f"note:{each.code}" if each.severity == "note" else each.code for each in findings]


def read_document(document, **options):
    return read("", [json.dumps(document).encode()], content_type="application/json", **options)


def calls_of(calls):
    return [(call.name, call.arguments) for call in calls]


def meaning(view):
    """All that a streamed reply shares with its twin that did not stream."""
    usage = view.usage and (view.usage.input_tokens, view.usage.output_tokens)
    said = (view.text, view.thinking, view.refusal, calls_of(view.tool_calls))
    return (view.dialect, view.status, view.model, view.finish_reason, usage, *said)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(inner, (*path, key))


ABSENT = object()
ODD_VALUES = [ABSENT, None, True, 0, 1, -1, 2.5, "", "x", "error", "\ud83d", [], [None], [[]], [{}], {}, {"type": {}}]


def replaced(value, path, new):
    if not path:
        return {} if new is ABSENT else new
    copy = value.copy()
    if len(path) == 1 and new is ABSENT:
        del copy[path[0]]
    else:
        copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def item_of(dialect, each):
    name = each.get("type") if dialect in NAMED and isinstance(each, dict) else ""
    data = each if each == "[DONE]" else json.dumps(each)
    return Item(EVENT, 0, 0, data.encode(), name if isinstance(name, str) else "")
