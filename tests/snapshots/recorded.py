"""Record the snapshots, and describe them in words that stay the same while the server does."""

import asyncio
import re
from contextlib import ExitStack
from itertools import groupby

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.inference.evidence import SeenEvent, occurrences_in
from ratatoskr.client.backend import Backend
from ratatoskr.client.conversation import Conversation
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.profiles.loading import header_for, recorded_profile
from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.dialects.profiles.table_reader import event_name
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.server.stub.server import StubServer
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.turn import ToolCall
from tests.support import ROOT

FOLDER = ROOT / "recordings" / "worldtree"
PHASES = {"BuildingPrompt", "CallingLLM", "ProcessingTools", "Streaming", "Finishing"}

# Each one's prompt, what the client does, and what makes it that snapshot, whichever server sent it.
SNAPSHOTS = {
    "happy-path": ("Say hello.", {}, ".*text done"),
    "tool-use": ("Say what you will do, then use a tool to get the weather in Tromsø.", {}, ".*call .*text done"),
    "thinking": ("Think first: three roots have nine marks each. How many?", {}, "thinking .*text done"),
    "cancelled": ("Count to a thousand.", {"cancel_after": 3}, ".*cancelled"),
    "errored": ("Please fail.", {}, ".*error"),
    "phases": ("Look up the weather in Bergen.", {}, ".*done"),
    "resumed": ("Name seven trees.", {"cut_after": 3}, ".*text done"),
}
_NEED_A_TOOL = ("tool-use", "phases")
_TIMED_FINDINGS = ("stall", "burst")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


class Snapshot:
    """`problem` says why the recording is not the snapshot of that name, if it is not."""

    def __init__(self, name, path):
        with RecordingReader.open(path) as reader:
            (indexer := Indexer(reader)).advance()
            timeline, self.header = indexer.timeline, reader.header
            (turn,), (view,) = timeline.turns, timeline.view()
            items = [timeline.entry(position).item for position in turn.events]
            reports = Checker(timeline).reports(timeline.last)
        kinds = ["call" if isinstance(part, ToolCall) else part.kind for part in turn.parts]
        story, wanted = " ".join([*(kind for kind, _ in groupby(kinds)), view.status]), SNAPSHOTS[name][2]
        self.problem = _problem(name, view, story, wanted)
        # How far a turn had got when it was cancelled is chance.
        self.fields = _fields(items[-1:] if name == "cancelled" else items, recorded_profile(self.header).events)
        codes = {report.code for report in reports if report.code not in _TIMED_FINDINGS}
        self.lines = [f"origin {self.header.origin}, read as {view.dialect}", f"ends {view.status}"]
        self.lines += [f"finding {code}" for code in sorted(codes)]
        if self.header.origin == "synthetic" and name != "cancelled":  # a script always says the same
            calls = [[call.name, call.arguments, call.result] for call in view.tool_calls]
            said = {"text": view.text, "thinking": view.thinking, "calls": calls, "phases": view.phases}
            self.lines += [f"{key} {jsontext.dumps(value)}" for key, value in said.items() if value]

    def is_like(self, other):
        pins = [(each.header.spec_pin, each.header.profile) for each in (self, other)]
        return (self.fields, self.lines, pins[0]) == (other.fields, other.lines, pins[1])


def _problem(name, view, story, wanted):
    if not re.fullmatch(wanted, story):
        return f"it needs {wanted!r}, but got {story!r}; its error is {view.error and view.error.message}"
    if len(view.streams) != (2 if name == "resumed" else 1):
        return f"it has {len(view.streams)} streams"
    if name == "phases" and set(view.phases) != PHASES:
        return f"its phases are {view.phases}"
    return f"its reason is {view.finish_reason}" if name == "cancelled" and view.finish_reason != "user_cancel" else ""


def _fields(items, table):
    """Each field of each kind of event, with its type. What is inside a tool's arguments and result is the tool's."""
    rules = [rule.fields() for key in ("tool_start", "tool_result") for rule in table.of(key)]
    own = tuple(f"{at}/" for fields in rules for field in ("arguments", "result") for at in fields.get(field, ()))
    values = [(item.name, jsontext.loads_or(item.data, item.text)) for item in items]
    return {
        f"{occurrence.event.name} {occurrence.pointer or '/'} {_TYPES.get(type(occurrence.value), 'null')}"
        for line, value in values
        for occurrence in occurrences_in(SeenEvent(0, 0, event_name(table, line, value), value))
        if not occurrence.pointer.startswith(own) and (occurrence.pointer or not value or not isinstance(value, dict))
    }


def goldens(folder):
    """The text of each golden, by its file's name."""
    snapshots = {name: Snapshot(name, folder / f"{name}.sse.zst") for name in SNAPSHOTS}
    fields = sorted(set().union(*(snapshot.fields for snapshot in snapshots.values())))
    turns = [f"{name}: {line}" for name, snapshot in snapshots.items() for line in snapshot.lines]
    return {"events.txt": "\n".join([*fields, ""]), "turns.txt": "\n".join([*turns, ""])}


def record(name, path, profile, url=None, tool_prompt=None):
    prompt, actions, _ = SNAPSHOTS[name]
    header = header_for(profile, "live" if url else "synthetic", ["pytest", "--record-snapshots"])
    header.spec_pin = profile.spec_pin or builtin_profile("worldtree").spec_pin

    async def talk(server, writer):
        async with Conversation(writer, server) as conversation:
            await conversation.settle(30)
            outcome = await conversation.say(tool_prompt if tool_prompt and name in _NEED_A_TOOL else prompt, **actions)
            await conversation.settle(30)
        if outcome.problem:
            raise RatatoskrError(outcome.problem)

    with ExitStack() as stack:
        server = Backend(url or stack.enter_context(StubServer([FOLDER / "script.toml"])).url, profile)
        asyncio.run(talk(server, stack.enter_context(Writer(path, header, secrets=server.secrets))))


def refresh(name, folder, scratch, profile, url=None, tool_prompt=None):
    """Record a snapshot again, and keep the new one only if it is good and differs. Returns what went wrong."""
    path, fresh = folder / f"{name}.sse.zst", scratch / f"{name}.sse.zst"
    old = Snapshot(name, path) if path.exists() else None
    if old and old.header.origin == "live" and not url:
        return "it came from a real server, which the stub must not replace: set RATATOSKR_SERVER"
    try:
        record(name, fresh, profile, url, tool_prompt)
    except RatatoskrError as error:
        return str(error)
    new = Snapshot(name, fresh)
    if not new.problem and not (old and not old.problem and new.is_like(old)):
        path.write_bytes(fresh.read_bytes())
    return new.problem
