"""Every pane, and where it goes when the screen has room for several."""

from collections.abc import Iterator

from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.timeline import LOG_CHANNEL
from ratatoskr.ui.dashboard.panes.channels import CHANNELS_WITHOUT_A_PANE, ChannelPane, PersonaPane
from ratatoskr.ui.dashboard.panes.context import ContextPane
from ratatoskr.ui.dashboard.panes.event import EventPane
from ratatoskr.ui.dashboard.panes.findings import FindingsPane
from ratatoskr.ui.dashboard.panes.inventory import InventoryPane
from ratatoskr.ui.dashboard.panes.pane import Pane
from ratatoskr.ui.dashboard.panes.request import RequestPane
from ratatoskr.ui.dashboard.panes.run import RunPane
from ratatoskr.ui.dashboard.panes.timing import TimingPane
from ratatoskr.ui.dashboard.panes.tools import ToolsPane
from ratatoskr.ui.dashboard.panes.transcript import TranscriptPane
from ratatoskr.ui.dashboard.panes.wire import WirePane
from ratatoskr.ui.dashboard.scene import Scene

_PLACED_CHANNELS = {"persona", "affect", "admin", "bifrost", "tools", LOG_CHANNEL, *CHANNELS_WITHOUT_A_PANE}
_MOST_OTHER_CHANNELS = 12


class Panes:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._others: dict[str, Pane] = {}
        self.transcript: TranscriptPane = TranscriptPane(scene)
        self.context = ContextPane(scene)
        self._placed: list[tuple[str, Pane]] = [
            ("main", self.transcript),
            ("top", RunPane(scene)),
            ("top", WirePane(scene)),
            ("left", EventPane(scene)),
            ("left", self.context),
            ("left", ToolsPane(scene)),
            ("top", RequestPane(scene)),
            ("right", TimingPane(scene)),
            ("right", FindingsPane(scene)),
            ("low-left", PersonaPane(scene, "persona", "Persona")),
            ("low-right", ChannelPane(scene, "admin", "Admin")),
            ("low-left", ChannelPane(scene, "bifrost", "Bifrost")),
            ("left", InventoryPane(scene, "tools", "Inventory")),
            ("low-right", ChannelPane(scene, LOG_CHANNEL, "Log")),
        ]
        for digit, (_, pane) in enumerate(self._placed[:9], 1):
            pane.digit = digit

    def __iter__(self) -> Iterator[tuple[str, Pane]]:
        """The panes that have something to show, each after the name of its deck."""
        for channel in self._scene.timeline.channels:
            is_new = channel not in _PLACED_CHANNELS and channel not in self._others
            if is_new and len(self._others) < _MOST_OTHER_CHANNELS:
                self._others[channel] = ChannelPane(self._scene, channel, safe_line(channel.capitalize(), 16))
        yield from ((deck, pane) for deck, pane in self._placed if pane.available())
        yield from (("low-right", pane) for pane in self._others.values())
