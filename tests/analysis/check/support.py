"""Replies in every dialect, and a check that also proves that slicing changes nothing."""

import json
from functools import cache

from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.records import Chunk, Close, Header, Log, Request, Response
from ratatoskr.dialects.base import Frame
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.facts import End, Error, Text, ToolArguments, ToolEnd, ToolResult, ToolStart
from ratatoskr.dialects.profiles.loading import load_profile
from ratatoskr.dialects.profiles.registry import dialect_of
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.timeline.chooser import chooser_for
from ratatoskr.timeline.indexer import Indexer, index
from tests.support import SSE, exchange, sse

SPOKEN = ["openai-chat", "openai-responses", "anthropic", "gemini", "ollama", "ag-ui", "vercel-ai", "a2a", "worldtree"]
ARGUMENTS_IN_PIECES = ["openai-chat", "openai-responses", "anthropic", "ag-ui"]
URL = "http://127.0.0.1:8000/v1/chat/completions"
MS = 1000


@cache
def dialect_named(name):
    return DIALECTS.get(name) or dialect_of(load_profile(name))


class AgentSpeaker:
    """Just enough of the agent protocols: one message, or one tool call."""

    content_type = SSE

    def __init__(self, dialect):
        self._events = getattr(self, f"_{dialect.replace('-', '_')}")
        self._has_begun = self._has_text = False

    def say(self, fact):
        events = list(self._events(fact, not self._has_begun, isinstance(fact, Text) and not self._has_text))
        self._has_begun, self._has_text = True, self._has_text or isinstance(fact, Text)
        return [Frame(event) for event in events]

    def _ag_ui(self, fact, begins, opens):
        run, message = {"threadId": "t", "runId": "r"}, {"messageId": "m"}
        yield from [{"type": "RUN_STARTED", **run}] * begins
        yield from [{"type": "TEXT_MESSAGE_START", "role": "assistant", **message}] * opens
        match fact:
            case Text(text):
                yield {"type": "TEXT_MESSAGE_CONTENT", "delta": text, **message}
            case ToolStart(key, _, name):
                yield {"type": "TOOL_CALL_START", "toolCallId": key, "toolCallName": name}
            case ToolArguments(key, text):
                yield {"type": "TOOL_CALL_ARGS", "toolCallId": key, "delta": text}
            case ToolEnd(key):
                yield {"type": "TOOL_CALL_END", "toolCallId": key}
            case ToolResult(key, result):
                yield {"type": "TOOL_CALL_RESULT", "toolCallId": key, "content": result, "messageId": "m2"}
            case Error(text):
                yield {"type": "RUN_ERROR", "message": text}
            case End():
                yield from [{"type": "TEXT_MESSAGE_END", **message}] * self._has_text
                yield {"type": "RUN_FINISHED", **run}

    def _vercel_ai(self, fact, begins, opens):
        yield from [{"type": "start"}] * begins + [{"type": "text-start", "id": "m"}] * opens
        match fact:
            case Text(text):
                yield {"type": "text-delta", "id": "m", "delta": text}
            case Error(text):
                yield {"type": "error", "errorText": text}
            case End():
                yield from [{"type": "text-end", "id": "m"}, {"type": "finish"}, "[DONE]"]

    def _a2a(self, fact, begins, opens):
        def result(kind, **fields):
            return {"jsonrpc": "2.0", "id": 1, "result": {"kind": kind, "taskId": "t", "contextId": "c", **fields}}

        yield from [result("task", id="t", status={"state": "working"})] * begins
        match fact:
            case Text(text):
                artifact = {"artifactId": "a", "parts": [{"kind": "text", "text": text}]}
                yield result("artifact-update", artifact=artifact, append=not opens)
            case Error(text):
                yield {"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": text}}
            case End():
                yield result("artifact-update", artifact={"artifactId": "a", "parts": []}, append=True, lastChunk=True)
                yield result("status-update", status={"state": "completed"}, final=True)


def spoken(dialect, facts):
    """The events of each fact, as one chunk each, and the content type."""
    is_an_agent = dialect in ("ag-ui", "vercel-ai", "a2a")
    writer = AgentSpeaker(dialect) if is_an_agent else dialect_named(dialect).speaker({"model": "elm"})
    chunks = []
    for fact in facts:
        frames = writer.say(fact)
        if writer.content_type == SSE:
            chunks.append(b"".join(sse(frame.data, frame.name or None) for frame in frames))
        else:
            chunks.append(b"".join(json.dumps(frame.data).encode() + b"\n" for frame in frames))
    return chunks, writer.content_type


def reply(dialect, facts, **options):
    chunks, content_type = spoken(dialect, facts)
    return exchange([chunk for chunk in chunks if chunk], **{"content_type": content_type, **options})


def saying(*deltas):
    return [*map(Text, deltas), End()]


def calling(*pieces, name="tide", id="call_0a1b2c"):
    return [ToolStart(id, id, name), *(ToolArguments(id, piece) for piece in pieces), ToolEnd(id)]


def timed(arrivals, *, close=None, how="complete", headers=(), content_type=SSE):
    """One exchange from pairs of milliseconds and bytes."""
    return [
        Request(0, 0, "POST", URL),
        Response(MS, 0, 200, "OK", [("content-type", content_type), *headers]),
        *(Chunk(round(at * MS), 0, data) for at, data in arrivals if data),
        Close(round((arrivals[-1][0] if close is None else close) * MS), 0, how),
    ]


def paced(dialect, script, **options):
    """`script` holds facts, raw bytes, and milliseconds to wait. Each fact also takes 20 ms."""
    chunks, content_type = spoken(dialect, [step for step in script if not isinstance(step, int | bytes)])
    arrivals, now = [], 0
    for step in script:
        now += step if isinstance(step, int) else 20
        if not isinstance(step, int):
            arrivals.append((now, step if isinstance(step, bytes) else chunks.pop(0)))
    return timed(arrivals, close=now, content_type=content_type, **options)


def bare(body):
    return [Request(None, 0), Chunk(None, 0, body), Close(None, 0, "unknown")]


def opened(records, origin="synthetic"):
    return in_temporary_file(Header(origin=origin), [replace(record) for record in records], "test")


def check(records, origin="synthetic"):
    """The reports at the end, having seen that a checker which followed along said the same at every step."""
    with opened(records, origin) as reader:
        whole = index(reader, chooser_for(reader.header))
        at_once = Checker(whole)
        at_once.update()
        with opened(_kept_apart(records), origin) as growing:
            indexer = Indexer(growing, chooser_for(growing.header))
            timeline = indexer.timeline
            following, seen = Checker(timeline), []
            while not indexer.finished:
                indexer.advance(1e-9)
                seen.append((timeline.last, following.reports(timeline.last)))
            late = Checker(timeline)
            assert [(position, late.reports(position)) for position, _ in seen] == seen
        reports = at_once.reports(whole.last)
        assert _without_positions(reports) == _without_positions(seen[-1][1])
        return reports


def _kept_apart(records):
    """A log line after each chunk keeps packing from merging them, so each is indexed alone."""
    for record in records:
        yield record
        if isinstance(record, Chunk):
            yield Log(record.t, "")


def _without_positions(reports):
    return [
        replace(report, position=0, blame=report.blame and replace(report.blame, origin=None)) for report in reports
    ]


def serious(records, **options):
    return [report for report in check(records, **options) if report.severity != "note"]


def codes(records, **options):
    return [report.code for report in serious(records, **options)]


def data_of(records, event):
    with opened(records) as reader:
        timeline = index(reader)
        return timeline.entry(timeline.events[event]).item.text
