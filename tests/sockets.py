"""Conversations on a WebSocket, for tests: `>` marks what the client sent, and `<` what the server did."""

import json
from base64 import b64encode

SECOND = b64encode(bytes(48_000)).decode()  # of 16-bit audio at 24 kHz


def har(path, *sockets, url="wss://api.test/v1/socket"):
    entries = [
        {
            "startedDateTime": "2026-01-01T00:00:00Z",
            "request": {"method": "GET", "url": url},
            "response": {"status": 101},
            "_webSocketMessages": [
                {
                    "type": "send" if way == ">" else "receive",
                    "time": 1767225600 + at / 100,
                    "opcode": 1,
                    "data": json.dumps(value),
                }
                for at, (way, value) in enumerate(messages)
            ],
        }
        for messages in sockets
    ]
    path.write_text(json.dumps({"log": {"entries": entries}}))
    return path


def response(prompt, text, name="resp_1", **more):
    """One turn of the Responses API."""
    item = {
        "id": f"msg_{name}",
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    }
    lane = {key: more[key] for key in more.keys() & {"stream_id"}}
    events = [
        {"type": "response.created", "response": {"id": name, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"id": name, "status": "completed", "output": [item]}},
    ]
    return [
        (">", {"type": "response.create", "model": "m", "input": prompt} | more),
        *(("<", e | lane) for e in events),
    ]


def spoken(name, text, status="completed"):
    """The server's side of one Realtime response."""
    item = {"id": f"item_{name}", "type": "message", "role": "assistant"}
    done, at = (
        item | {"content": [{"type": "output_audio", "transcript": text}]},
        {"response_id": name, "item_id": item["id"]},
    )
    head = {"id": name, "object": "realtime.response"}
    events = [
        {"type": "response.created", "response": head},
        {"type": "response.output_item.added", "item": item, **at},
        {"type": "response.output_audio.delta", "delta": SECOND, **at},
        {"type": "response.output_audio_transcript.delta", "delta": text, **at},
        {"type": "response.output_item.done", "item": done, **at},
        {
            "type": "response.done",
            "response": head | {"status": status, "output": [done], "usage": {"input_tokens": 9, "output_tokens": 4}},
        },
    ]
    return [("<", event | {"event_id": "e"}) for event in events]


def typed(text):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    return [(">", {"type": "conversation.item.create", "item": item}), (">", {"type": "response.create"})]


REALTIME = [
    ("<", {"type": "session.created", "event_id": "e", "session": {"model": "m"}}),
    (">", {"type": "session.update", "session": {"instructions": "Be brief."}}),
    ("<", {"type": "session.updated", "event_id": "e", "session": {}}),
    *typed("A tree?"),
    *spoken("r1", "Oak."),
    *[(">", {"type": "input_audio_buffer.append", "audio": SECOND})] * 2,
    ("<", {"type": "input_audio_buffer.committed", "event_id": "e"}),
    *spoken("r2", "Elm.", "cancelled"),
]
