"""An exchange as the timeline sees it: with its positions, its turn and its framing."""

from ratatoskr.core.records import TURN, Close, Response
from ratatoskr.core.wire.body import Framing
from ratatoskr.recording.exchanges import Exchange


class Stream(Exchange, eq=False):
    position: int = 0  # of its request
    response_position: int | None = None
    close_position: int | None = None
    turn: int | None = None  # None for a side channel
    framing: Framing | None = None
    source: tuple[int, str] | None = None  # in a rerun, where it came from, with the position that said so
    was_replayed: bool = False  # so its times are not a server's

    @property
    def is_side_channel(self) -> bool:
        return self.request.role != TURN

    def response_at(self, position: int) -> Response | None:
        return self.response if self.response_position is not None and self.response_position <= position else None

    def close_at(self, position: int) -> Close | None:
        return self.close if self.close_position is not None and self.close_position <= position else None
