import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.records import Header
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.ui.dashboard.layout import long_text
from ratatoskr.ui.dashboard.layout.long_text import CHAPTER_SIZE, Chapter, LongText
from ratatoskr.ui.dashboard.panes.tools import ToolsPane
from ratatoskr.ui.dashboard.panes.transcript import TranscriptPane
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.player import Player
from tests.support import chat, exchange
from tests.ui.dashboard.test_layout import laid_out, lines_of, markup, styled, texts

SHAPES = {
    "prose": ("content", "", "Some **bold** words.\n\n"),
    "one line": ("content", "", "some *more* words "),
    "open fence": ("content", "```python\n", "x = f(1)\n"),
    "thinking": ("reasoning_content", "", "hmm "),
    "arguments": ("arguments", '{"text": "', "some words\\n"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_screen_of_a_long_reply_lays_out_two_chapters_at_most(shape, monkeypatch):
    field, opening, unit = SHAPES[shape]
    deltas = [f"{opening}FIRST ", *[unit * (20_000 // len(unit))] * 100, " LAST"]
    if field == "arguments":
        events = [chat(tool_calls=[{"index": 0, "function": {"name": "w", "arguments": each}}]) for each in deltas]
    else:
        events = [chat(**{field: each}) for each in deltas]
    visited, next_checkpoint = [], Chapter._next_checkpoint
    monkeypatch.setattr(
        Chapter, "_next_checkpoint", lambda *given: visited.append(given[1].start) or next_checkpoint(*given)
    )
    with in_temporary_file(Header(origin="live"), exchange(events), "test") as reader:
        player = Player(Indexer(reader))
        player.advance(None)
        pane = (ToolsPane if field == "arguments" else TranscriptPane)(ViewState(player))
        for fraction, word in ((1, "LAST"), (0.5, unit[:3].lower()), (0, "FIRST")):
            visited.clear()
            if fraction < 1:
                pane.viewport.scroll_to(fraction)
            assert word.lower() in "\n".join(texts(pane.lines(60, 30))).lower()
            assert max(visited) - min(visited) <= 2 * CHAPTER_SIZE


@pytest.mark.parametrize("seed", range(4))
def test_chapters_do_not_show(seed, monkeypatch):
    blocks = [
        "A **bold** paragraph.\n\n",
        "- an item\n",
        '```python\ndef f():\n    """Start\n' + "    if this were code\n" * 150 + '    """\n```\n',
        "````text\n```\n" + "# no heading\n" * 100 + "````\n",
        "~~~\n" + "- no item\n" * 100 + "  ~~~\r\n",
    ]
    text = "".join(random.Random(seed).choices(blocks, k=30))
    monkeypatch.setattr(long_text, "CHAPTER_SIZE", len(text))
    whole = [(styled(line.fragments), line.fill) for line in lines_of(text)]
    monkeypatch.setattr(long_text, "CHAPTER_SIZE", 4096)
    assert [(styled(line.fragments), line.fill) for line in lines_of(text)] == whole


@given(st.lists(markup, min_size=10, max_size=40), st.sampled_from(["plain", "markdown", "code"]), st.data())
def test_across_chapters_no_text_is_lost_and_scrubbing_shows_what_streaming_did(deltas, form, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_text, "CHAPTER_SIZE", 2304)
        growing = GrowingText()
        streamed = LongText(growing, 60, form)
        seen = {}
        stop = data.draw(st.integers(0, len(deltas) - 1))
        for position, delta in enumerate(deltas):
            growing.add(position, delta)
            if position in (stop, len(deltas) - 1):
                seen[growing.length] = texts(laid_out(streamed, growing.length))
        whole = "".join(deltas)
        scrubbed = LongText(whole, 60, form)
        assert {length: texts(laid_out(scrubbed, length)) for length in reversed(seen)} == seen
        if form != "markdown":
            fragments = [each for line in laid_out(scrubbed, len(whole)) for each in line.fragments if each.offset >= 0]
            shown = [each.offset + n for each in fragments for n in range(len(each.text))]
            assert shown == [at for at, character in enumerate(whole) if character not in "\n\t"]
