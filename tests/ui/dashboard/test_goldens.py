"""Each committed recording, through the player and dashboard that live use goes through."""

import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from ratatoskr.core import jsontext
from tests.support import ROOT
from tests.ui.dashboard.driver import in_loop, viewing

RECORDINGS = {
    f"{path.parent.name}-{path.name.split('.')[0]}": path for path in sorted(ROOT.glob("recordings/*/*.sse.zst"))
}


class Text(SingleFileSnapshotExtension):
    _write_mode = WriteMode.TEXT
    file_extension = "txt"


@pytest.fixture
def golden(snapshot):
    return snapshot.use_extension(Text)


@pytest.mark.parametrize("name", RECORDINGS)
@in_loop
async def test_screen(name, golden):
    """Halfway through the turn, and at the end."""
    async with viewing(RECORDINGS[name]) as viewer:
        at_the_end, events = viewer.screen, viewer.player.timeline.turns[0].events
        viewer.player.seek(events[len(events) // 2])
        await viewer.settle()
        assert f"{viewer.screen}\n{at_the_end}" == golden


@pytest.mark.parametrize("name", ["worldtree-tool-use", "llama-server-tool-call"])
@in_loop
async def test_wide_screen(name, golden):
    async with viewing(RECORDINGS[name], (160, 48)) as viewer:
        assert viewer.screen == golden


@pytest.mark.parametrize("name", [name for name in RECORDINGS if name.startswith("llama")])
@in_loop
async def test_state(name, golden):
    async with viewing(RECORDINGS[name]) as viewer:
        assert jsontext.dumps(viewer.player.timeline.view(viewer.player.position), indent=1) + "\n" == golden
