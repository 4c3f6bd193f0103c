"""An exchange as the timeline sees it: with its positions, its turn and its framing."""

import re

from ratatoskr.core.records import TURN, Close, Response
from ratatoskr.core.wire.body import Framing, media_type
from ratatoskr.recording.exchanges import Exchange

_FILE_TYPE = re.compile(r"(?:audio|font|image|video)/.+|\w+/(?:x-)?(?:octet-stream|binary|pdf|zip|gzip|tar|zstd)")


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

    @property
    def holds_a_file(self) -> bool:
        """Whether the reply is in one piece, or a file whose bytes only look like events. SSE is often mislabelled."""
        if self.response is None or self.framing == "sse":
            return False
        return self.framing == "document" or bool(_FILE_TYPE.fullmatch(media_type(self.content_type)))

    def response_at(self, position: int) -> Response | None:
        return self.response if self.response_position is not None and self.response_position <= position else None

    def close_at(self, position: int) -> Close | None:
        return self.close if self.close_position is not None and self.close_position <= position else None
