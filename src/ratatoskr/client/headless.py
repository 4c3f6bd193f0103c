"""`record`: one request, a pipe, or a conversation, with no dashboard. Each function returns an exit code."""

import asyncio
import os
import select
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from ratatoskr.client.backend import Backend, build_request, parse_headers, parse_url, send_and_drain
from ratatoskr.client.capture import Capture, Feedback
from ratatoskr.client.conversation import Conversation, ConversationSettings
from ratatoskr.client.transport import open_client, tls_context
from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import HTTP_TOKEN, Close, Note, Request, header_value
from ratatoskr.dialects.profiles.loading import load_profile
from ratatoskr.recording.importers.curl import HeadSplitter
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.describe import turn_summary
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage

_SLICE_SECONDS = 0.004
_SHOWN_CHARACTERS = 40
_MOST_NOTES = 8

_READ_BYTES = 256 * 1024
_POLL_SECONDS = 0.1
_NOTHING = "nothing came on stdin; if it is fed by curl -s, add -S to see why"


def record_request(
    capture: Capture,
    url: str,
    *,
    method: str | None,
    header_lines: list[str],
    body: bytes | None,
    profile: str | None,
    cacert: Path | None,
    quiet: float | None,
) -> int:
    """Send one request, given as to curl. Here `profile` only says how to read the reply."""
    target, headers = parse_url(url), parse_headers(header_lines)
    method, tls = method or ("GET" if body is None else "POST"), tls_context(target, cacert)
    if not HTTP_TOKEN.fullmatch(method):
        raise RatatoskrError(f"{method} is not an HTTP method")
    writer = capture.open(target.netloc.decode(), load_profile(profile) if profile else None)
    client = open_client(target, writer, tls, quiet)
    return _record(capture, send_and_drain(client, build_request(client, method, target, headers, body)))


def record_pipe(capture: Capture, descriptor: int, profile: str | None) -> int:
    writer = capture.open("stdin", load_profile(profile) if profile else None)
    return _record(capture, copy_pipe(writer, descriptor, lambda: bool(capture.signals)))


def record_conversation(
    capture: Capture,
    server: Backend,
    settings: ConversationSettings,
    prompts: list[str],
    cancel_after: int | None = None,
) -> int:
    """Say each prompt in turn, and cancel the turn that brings event number `cancel_after`, or at the first Ctrl-C."""
    conversation = Conversation(capture.open_for(server), server, settings)

    async def say_all(events_left: int | None) -> None:
        async with conversation:
            for prompt in prompts:
                outcome = await conversation.say(prompt, cancel_after=events_left)
                if conversation.unreachable:
                    raise RatatoskrError(conversation.unreachable)
                if capture.signals or outcome.problem:
                    break
                if events_left is not None:
                    events_left = events_left - outcome.events if events_left > outcome.events else None
                await conversation.settle()

    code = _record(capture, say_all(cancel_after), conversation.cancel)
    return capture.signal_code or code


def _record(capture: Capture, work: Coroutine[Any, Any, None], cancel: Callable[[], None] | None = None) -> int:
    def show() -> None:
        capture.indexer.advance(_SLICE_SECONDS)
        capture.feedback.update(_progress(capture.indexer.timeline, capture.writer.now()))

    return 0 if _report(capture.run(work, show, cancel), capture.feedback) else 1


def _progress(timeline: Timeline, now: int) -> str:
    frame = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"[int(time.monotonic() * 10) % 10]
    turn = timeline.turns[-1] if timeline.turns else None
    if turn is None or not turn.first_stream.size:
        return f"{frame} {now / 1e6:.1f} s · waiting for the first byte"
    last = timeline.last
    facts = [
        f"{now / 1e6:.1f} s",
        f"turn {turn.number}" if turn.number else "",
        units.counted(turn.event_count(last), "event"),
        units.size(sum(stream.size for stream in turn.streams)),
    ]
    if turn.parts and isinstance(passage := turn.parts[-1], Passage):
        text = passage.text.slice(max(passage.text.length - _SHOWN_CHARACTERS - 1, 0), passage.text.length)
        facts.append(("…" if len(text) > _SHOWN_CHARACTERS else "") + " ".join(text[-_SHOWN_CHARACTERS:].split()))
    return f"{frame} {' · '.join(filter(None, facts))}"


def _report(timeline: Timeline, feedback: Feedback) -> bool:
    """Say how each turn ended, and what else went wrong. Returns whether every turn went well."""
    notes = [note for _, note in timeline.notes if isinstance(note, Note) and note.level != "info"]
    lines = list(dict.fromkeys(f"{note.channel}: {note.text}" if note.channel else note.text for note in notes))
    for line in lines[:_MOST_NOTES]:
        feedback.warn(line)
    if len(lines) > _MOST_NOTES:
        feedback.warn(f"and {len(lines) - _MOST_NOTES} more; `replay` shows each in its place")
    last = timeline.last
    for turn in timeline.turns:
        facts = [turn.status_at(last), turn.dialect_name(last), *turn_summary(timeline, turn, last)]
        feedback.say(f"turn {turn.number}: {' · '.join(filter(None, facts))}")
        if error := turn.error.at(last):
            feedback.say(f"  {' '.join(error.message.split())[:300]}")
        if (head := turn.first_stream.response) and head.status // 100 == 3:
            feedback.say(f"  redirects are not followed; this one points to {header_value(head.headers, 'location')}")
    is_bad = any(turn.status_at(last) in ("error", "cut") for turn in timeline.turns)
    return not is_bad and not any(note.level == "error" for note in notes)


async def copy_pipe(writer: Writer, descriptor: int, stopped: Callable[[], bool]) -> None:
    """Record it as one stream. A pipe cannot say whether the sender finished or died, so its end is `unknown`."""
    stream = writer.next_stream()
    splitter = HeadSplitter(stream)
    writer.append(Request(writer.now(), stream))
    how, reason = "client-closed", "interrupted"
    is_empty = True
    try:
        while not stopped():
            await asyncio.sleep(0)  # the loop has no other work, so this is only a place to be cancelled
            if os.name == "nt" or select.select([descriptor], [], [], _POLL_SECONDS)[0]:
                if not (data := os.read(descriptor, _READ_BYTES)):
                    if not stopped():  # Ctrl-C also ends whatever feeds the pipe
                        how, reason = ("error", _NOTHING) if is_empty else ("unknown", "")
                    break
                is_empty = False
                writer.append(*splitter.feed(writer.now(), data))
    finally:
        writer.append(*splitter.close(writer.now()), Close(writer.now(), stream, how, reason))
    if how == "error":
        raise RatatoskrError(reason)
