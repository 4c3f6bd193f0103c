"""The recorded Worldtree snapshots. `pytest --record-snapshots` records them afresh; see docs/SPEC-PIN.md."""

import asyncio
import os
import re
from contextlib import ExitStack

import msgspec
import pytest

from ratatoskr.api import open_recording
from ratatoskr.client.backend import Backend
from ratatoskr.client.conversation import Conversation
from ratatoskr.dialects.fields import without
from ratatoskr.profiles.loading import builtin_profile
from ratatoskr.profiles.reading import header_for
from ratatoskr.recording.writer import Writer
from ratatoskr.stub.server import StubServer
from tests.support import ROOT

FOLDER = ROOT / "recordings" / "worldtree"
PHASES = {"BuildingPrompt", "CallingLLM", "ProcessingTools", "Streaming", "Finishing"}

# Each one's prompt, what the client does, and the events that make it that snapshot, whichever server sent them.
SNAPSHOTS = {
    "happy-path": ("Say hello.", {}, "(text )+done"),
    "tool-use": (
        "Say what you will do, then use a tool to get the weather in Tromsø.",
        {},
        "(text )+tool_start tool_result (text )+done",
    ),
    "thinking": ("Think first: three roots have nine marks each. How many?", {}, "(thinking )+(text )+done"),
    "cancelled": ("Count to a thousand.", {"cancel_after": 3}, "(text )*cancelled"),
    "errored": ("Please fail.", {}, ".*error"),
    "phases": ("Look up the weather in Bergen.", {}, ".*done"),
    "resumed": ("Name seven trees.", {"cut_after": 3}, "(text )+done"),
}


def record(name, path, url=None):
    prompt, actions, _ = SNAPSHOTS[name]
    profile = builtin_profile("worldtree")
    header = header_for(profile, "live" if url else "synthetic", ["pytest", "--record-snapshots"])

    async def talk(server, writer):
        async with Conversation(writer, server) as conversation:
            await conversation.settle(30)
            outcome = await conversation.say(prompt, **actions)
            await conversation.settle(30)
        assert not outcome.problem

    with ExitStack() as stack:
        server = Backend(url or stack.enter_context(StubServer([FOLDER / "script.toml"])).url, profile)
        asyncio.run(talk(server, stack.enter_context(Writer(path, header, secrets=server.secrets))))


def state_of(path):
    """The turn and its events, with no times and no stream numbers, which depend on when the side channels ran."""
    with open_recording(path) as recording:
        (turn,) = recording.turns()
        events = [event for event in recording.events() if event.stream in turn.streams]
    return without(msgspec.to_builtins(turn), "url", "started", "duration", "tokens", "cost") | {
        "streams": len(turn.streams),
        "events": [f"id: {event.id} | event: {event.event} | data: {event.data}" for event in events],
        "shape": " ".join(event.event for event in events if event.event != "worker_phase"),
    }


def check_shape(name, state):
    shape, wanted = state.pop("shape"), SNAPSHOTS[name][2]
    assert re.fullmatch(wanted, shape), f"{name} needs {wanted!r}, but got {shape!r}; its error is {state['error']}"
    assert state["streams"] == (2 if name == "resumed" else 1)
    assert name != "phases" or set(state["phases"]) == PHASES
    assert name != "cancelled" or state["finish_reason"] == "user_cancel"


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_the_state_of_a_snapshot(name, snapshot, request, tmp_path):
    path = FOLDER / f"{name}.sse.zst"
    if request.config.getoption("--record-snapshots"):
        record(name, fresh := tmp_path / path.name, os.environ.get("RATATOSKR_SERVER"))
        check_shape(name, state_of(fresh))  # a recording of something else must not replace a good one
        path.write_bytes(fresh.read_bytes())
    state = state_of(path)
    check_shape(name, state)
    assert state == snapshot


@pytest.mark.parametrize("name", ["cancelled", "resumed"])
def test_one_can_still_be_recorded_from_the_stub(name, tmp_path):
    record(name, tmp_path / "fresh.sse.zst")
    check_shape(name, state_of(tmp_path / "fresh.sse.zst"))
