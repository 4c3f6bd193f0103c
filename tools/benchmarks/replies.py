"""A long reply in each dialect, with the counters, times and padding that its real servers put on every delta."""

import json
import string


def _json(value):
    return json.dumps(value, separators=(",", ":"))


def _data(value):
    return f"data: {_json(value)}\n\n"


def _named(kind, **fields):
    return f"event: {kind}\n{_data({'type': kind, **fields})}"


def _noise(rng):
    return "".join(rng.choices(string.ascii_letters, k=rng.randrange(16)))


def _chat(words, rng):
    def chunk(delta, reason=None):
        return _data(
            {
                "id": "chatcmpl-9Zx8Wv7Ut6Sr5Qp4On3Ml2Kj1Ih",
                "object": "chat.completion.chunk",
                "created": 1798198822,
                "model": "bench-large-2026-12",
                "service_tier": "default",
                "system_fingerprint": "fp_0a1b2c3d4e",
                "choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}],
                "usage": None,
                "obfuscation": _noise(rng),
            }
        )

    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"content": word}) for word in words)
    yield from (chunk({}, "stop"), "data: [DONE]\n\n")


def _anthropic(words, rng):
    message = {"id": "msg_01", "role": "assistant", "model": "bench", "content": [], "usage": {"input_tokens": 9}}
    yield _named("message_start", message=message)
    yield _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for word in words:
        event = _named("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
        yield f"{event[:-3]}{' ' * rng.randrange(16)}}}\n\n"
    yield _named("content_block_stop", index=0)
    yield _named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": len(words)})
    yield _named("message_stop")


def _responses(words, rng):
    item = {"id": "msg_" + "0f" * 24, "type": "message", "role": "assistant", "content": []}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    whole = item | {"content": [{"type": "output_text", "text": "".join(words)}]}
    response = {"id": "resp_01", "status": "in_progress", "model": "bench", "output": []}
    events = [
        ("created", {"response": response}),
        ("output_item.added", {"output_index": 0, "item": item}),
        ("content_part.added", place | {"part": {"type": "output_text", "text": ""}}),
        *(("output_text.delta", place | {"delta": word, "logprobs": [], "obfuscation": _noise(rng)}) for word in words),
        ("output_item.done", {"output_index": 0, "item": whole}),
        ("completed", {"response": response | {"status": "completed", "output": [whole]}}),
    ]
    return (_named(f"response.{kind}", sequence_number=n, **fields) for n, (kind, fields) in enumerate(events))


def _gemini(words, rng):
    for count, word in enumerate(words, 1):
        candidate = {"content": {"parts": [{"text": word}], "role": "model"}, "index": 0}
        candidate |= {"finishReason": "STOP"} if count == len(words) else {}
        usage = {"promptTokenCount": 9, "candidatesTokenCount": count, "totalTokenCount": 9 + count}
        usage["promptTokensDetails"] = [{"modality": "TEXT", "tokenCount": 9}]
        value = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "bench", "responseId": "r1"}
        yield f"data: {json.dumps(value)}\r\n\r\n"


def _ollama(words, rng):
    for count, word in enumerate([*words, ""]):
        line = {"model": "bench", "created_at": f"2026-12-01T10:00:00.{count:06}Z"}
        yield _json(line | {"message": {"role": "assistant", "content": word}, "done": not word}) + "\n"


def _ag_ui(words, rng):
    run = {"threadId": "t1", "runId": "r1"}
    yield _data({"type": "RUN_STARTED", **run})
    yield _data({"type": "TEXT_MESSAGE_START", "messageId": "m1", "role": "assistant"})
    for at, word in enumerate(words, 1798198822000):
        yield _data({"type": "TEXT_MESSAGE_CONTENT", "timestamp": at, "messageId": "m1", "delta": word})
    yield _data({"type": "TEXT_MESSAGE_END", "messageId": "m1"})
    yield _data({"type": "RUN_FINISHED", **run})


def _vercel(words, rng):
    yield from map(_data, [{"type": "start"}, {"type": "text-start", "id": "t0"}])
    yield from (_data({"type": "text-delta", "id": "t0", "delta": word}) for word in words)
    yield from map(_data, [{"type": "text-end", "id": "t0"}, {"type": "finish", "finishReason": "stop"}])
    yield "data: [DONE]\n\n"


def _mcp(words, rng):
    for count, word in enumerate(words):
        params = {"progressToken": 1, "progress": count, "total": len(words), "message": word}
        yield "event: message\n" + _data({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
    yield "event: message\n" + _data({"jsonrpc": "2.0", "id": 1, "result": {"content": []}})


def _a2a(words, rng):
    def event(kind, **fields):
        return _data({"jsonrpc": "2.0", "id": 1, "result": {kind: {"taskId": "t1", "contextId": "c1", **fields}}})

    for count, word in enumerate(words, 1):
        artifact = {"artifactId": "a1", "parts": [{"text": word}]}
        yield event("artifactUpdate", artifact=artifact, append=count > 1, lastChunk=count == len(words))
    yield event("statusUpdate", status={"state": "TASK_STATE_COMPLETED"})


def _worldtree(words, rng):
    yield "id: 0\n" + _named("worker_phase", phase="Streaming")
    yield from (f"id: {count}\n" + _named("text", content=word) for count, word in enumerate(words, 1))
    yield f"id: {len(words) + 1}\n" + _named("done")


def _generic(words, rng):
    return (_data({"job": "j1", "step": count, "line": word}) for count, word in enumerate(words))


REPLIES = {
    "openai-chat": _chat,
    "anthropic": _anthropic,
    "openai-responses": _responses,
    "gemini": _gemini,
    "ollama": _ollama,
    "ag-ui": _ag_ui,
    "vercel-ai": _vercel,
    "mcp": _mcp,
    "a2a": _a2a,
    "worldtree": _worldtree,
    "generic": _generic,
}
