"""Ending a chat in the real dashboard, and going on with it from its recording."""

import pytest

import ratatoskr
from ratatoskr.cli.demos.worldtree import demo_server
from ratatoskr.client.continuing import earlier_chat
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.timeline.opening import open_timeline
from tests.client.peer import profile_from
from tests.client.test_with_dashboard import live
from tests.support import chat_reply, exchange, saved, wait_for
from tests.ui.dashboard.driver import in_loop, viewing

SCRIPT = """
dialect = "anthropic"
[[turn]]
repeat = true
steps = [{ thinking = "Hm." }, { text = "You said {prompt}" }]
"""


@pytest.fixture
def stub(tmp_path):
    (tmp_path / "model.toml").write_text(SCRIPT)
    with ratatoskr.start_stub(tmp_path / "model.toml") as started:
        yield started


def chat(path, url, profile, *steps, **options):
    """Each step is a prompt, or None for a new session. Returns what another chat would continue from."""
    with live(path, url, profile, **options) as session:
        for step in steps:
            session.send(step) if step else session.act("new-session")
        wait_for(lambda: not session.busy)
    with open_timeline(path) as timeline:
        return earlier_chat(timeline, profile_from(profile))


def test_a_continued_chat_sends_what_an_unbroken_one_would(stub, tmp_path):
    chat(tmp_path / "whole", stub.url, "anthropic", "forget this", None, "oak", "ash", "elm", choice="yew")
    unbroken = stub.requests[-1].json
    earlier = chat(tmp_path / "first", stub.url, "anthropic", "forget this", None, "oak", choice="yew")
    for prompt in ("ash", "elm"):
        earlier = chat(tmp_path / prompt, stub.url, "anthropic", prompt, earlier=earlier)
    assert stub.requests[-1].json == unbroken
    assert [message["text"] for message in earlier.shown[::2]] == ["oak", "ash", "elm"]


def test_a_server_that_keeps_the_history_is_given_the_same_session(tmp_path):
    with demo_server(speed=0) as demo:
        first = chat(tmp_path / "first", demo.url, "worldtree", "oak")
        second = chat(tmp_path / "second", demo.url, "worldtree", "ash", earlier=first)
    assert (first.session, second.session, len(second.shown)) == ("s1", "s1", 4)


def test_what_cannot_be_continued_is_refused(stub, tmp_path):
    chat(tmp_path / "chat", stub.url, "anthropic", "oak", choice="yew")
    saved(tmp_path / "run", exchange(chat_reply("acorn")))
    for name, words in (("chat", "speaks anthropic"), ("run", "not a chat")):
        with open_timeline(tmp_path / name) as timeline, pytest.raises(RatatoskrError, match=words):
            earlier_chat(timeline, profile_from("openai-chat"))
    with pytest.raises(RatatoskrError, match="nothing to continue"):
        chat(tmp_path / "empty", stub.url, "anthropic", choice="yew")


@pytest.mark.parametrize("ending", [["q", "down", "enter"], ["ctrl+c", "ctrl+c"], ["ctrl+q", "ctrl+c"]])
@in_loop
async def test_a_chat_ends_only_when_that_is_confirmed(stub, tmp_path, ending):
    with live(tmp_path / "chat", stub.url, "anthropic", choice="yew") as session:
        async with viewing(tmp_path / "chat", controls=session, follow=True) as viewer:
            await viewer.press("escape", *"query")
            assert "End this chat?" in viewer.screen
            await viewer.press("enter", *"oak", "shift+left", "shift+left", "ctrl+c")
            assert (viewer.app.clipboard, viewer.app.return_code) == ("ak", None)
            assert "End this chat?" not in viewer.screen
            await viewer.pilot.press("escape", *ending)
            assert viewer.app.return_code == 0
