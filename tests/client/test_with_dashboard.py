"""A live session under the real dashboard."""

import threading
from contextlib import contextmanager

import pytest

from ratatoskr.cli.demos.worldtree import demo_server
from ratatoskr.client.backend import Backend
from ratatoskr.client.conversation import ConversationSettings
from ratatoskr.client.recorder import LiveSession
from ratatoskr.dialects.profiles.loading import header_for
from ratatoskr.recording.writer import Writer
from ratatoskr.ui.dashboard.panes.transcript import TranscriptPane
from tests.client.peer import Peer, profile_from, read_back, stream
from tests.support import chat_reply, until, wait_for
from tests.ui.dashboard.driver import in_loop, viewing


@contextmanager
def live(path, url, profile, **options):
    server = Backend(url, profile_from(profile))
    with (
        Writer(path, header_for(server.profile, "synthetic", [])) as writer,
        LiveSession(writer, server, ConversationSettings(**options)) as session,
    ):
        yield session


@pytest.mark.parametrize("mishap", ["throws", "blocks"])
@in_loop
async def test_a_pane_that_misbehaves_leaves_the_recording_exact(tmp_path, monkeypatch, mishap):
    path, reply, has_begun = tmp_path / "live.sse.zst", chat_reply(*"abcdefgh"), threading.Event()

    def misbehave(pane, width):
        has_begun.set()
        if mishap == "throws":
            raise ValueError
        wait_for(lambda: not session.busy)  # the whole turn must pass while the screen is stuck here
        return document(pane, width)

    document = TranscriptPane.document
    with (
        Peer({"/v1/chat/completions": [stream(*reply[:2], has_begun, *reply[2:])]}) as peer,
        live(path, peer.url, "openai-chat", choice="elm") as session,
    ):
        async with viewing(path, controls=session, follow=True) as viewer:
            session.send("hi")
            monkeypatch.setattr(TranscriptPane, "document", misbehave)
            await viewer.settle()
            await until(lambda: not session.busy)
    seen = read_back(path)
    assert has_begun.is_set()
    assert (seen.bodies[seen.turns[0].streams[0]], seen.turns[0].status) == (b"".join(reply), "done")


@in_loop
async def test_a_replay_shows_the_panes_that_the_live_session_showed(tmp_path):
    path = tmp_path / "live.sse.zst"
    titles = ["Transcript", "Tools", "Persona", "Admin", "Bifrost", "Inventory", "Log"]
    with demo_server(speed=0) as demo, live(path, demo.url, "worldtree", server_log=demo.server_log) as session:
        async with viewing(path, size=(160, 48), controls=session, follow=True) as viewer:
            session.send("What news?")
            await viewer.until("✔ done")
            await viewer.settle()
            position, shown = viewer.player.position, [viewer.pane(title) for title in titles]
    async with viewing(path, size=(160, 48)) as viewer:
        viewer.player.seek(position)
        await viewer.settle()
        assert [viewer.pane(title) for title in titles] == shown
    assert "What news?" in shown[0]
