"""Turn the messages of a WebSocket or of stdio into records. Each turn among them is a stream of its own."""

from collections.abc import Callable, Sequence

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Chunk, Close, Ending, Frame, Record, Request, Sent
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.sockets import TurnAssignment, TurnFinder

_MESSAGES_TO_DETECT_IN = 4


class SocketRecords:
    """`socket` is the number of the socket's own stream, and `method` is what its turns have for one.

    `frames` are those of the code that opened the socket. They are the call site of each of its turns.
    """

    def __init__(
        self,
        socket: int,
        method: str,
        url: str,
        next_stream: Callable[[], int],
        finder: TurnFinder | None = None,
        *,
        frames: Sequence[Frame] = (),
    ) -> None:
        self._frames = list(frames)
        self._socket, self._method, self._url, self._next_stream = socket, method, url, next_stream
        self._finder = finder or TurnFinder()
        self._tries = 0 if finder else _MESSAGES_TO_DETECT_IN
        self.open: dict[int, int] = {}  # by turn, its stream
        self._heard: dict[int, int | None] = {}  # by open turn, when the server last added to it
        self._lingering: set[int] = set()

    def sent(self, t: int | None, data: bytes, *, binary: bool = False) -> list[Record]:
        value = jsontext.loads_or(data)
        records = [*self._detect(value, t), Sent(t, self._socket, data, binary)]
        if (value is not None or not binary) and (place := self._finder.sent(value)):
            records += [] if self._finder.has_terminal_events else self._end_turns(t, "complete")
            records += self._opened(t, place, data if place.request is value else None)
            records += [self._closed(place.turn, t, "client-closed")] if place.ends else []
        return records

    def received(self, t: int | None, data: bytes, *, binary: bool = False) -> list[Record]:
        value = jsontext.loads_or(data)
        records = self._detect(value, t)
        if not (place := self._finder.received(value)):
            return [*records, Chunk(t, self._socket, data, binary=binary)]
        if place.closes is not None:
            records.append(self._closed(place.closes, t, "complete"))
        records += [*self._opened(t, place), Chunk(t, self.open[place.turn], data, binary=binary)]
        self._heard[place.turn] = t
        if place.lingers:
            self._lingering.add(place.turn)
        return [*records, self._closed(place.turn, t, "complete")] if place.ends else records

    def close(self, t: int | None, how: Ending, reason: str = "", *, is_orderly: bool = False) -> list[Record]:
        """End the turns still open. With no terminal event to wait for, an orderly close is how a turn ends."""
        if is_orderly and not self._finder.has_terminal_events:
            return self._end_turns(t, "complete")
        return self._end_turns(t, how, reason)

    def _end_turns(self, t: int | None, how: Ending, reason: str = "") -> list[Record]:
        return [
            self._closed(turn, t, "complete") if turn in self._lingering else self._closed(turn, t, how, reason)
            for turn in list(self.open)
        ]

    def _closed(self, turn: int, t: int | None, how: Ending, reason: str = "") -> Record:
        """A turn that is complete ended with its last message, though that may be known only later."""
        heard = self._heard.pop(turn, None)
        self._lingering.discard(turn)
        return Close(heard if how == "complete" and heard else t, self.open.pop(turn), how, reason)

    def _opened(self, t: int | None, place: TurnAssignment, body: bytes | None = None) -> list[Record]:
        if place.turn in self.open:
            return []
        if body is None:
            body = b"" if place.request is None else jsontext.dumps(place.request, compact=True).encode()
        stream = self.open[place.turn] = self._next_stream()
        return [Request(t, stream, self._method, self._url, body=body, socket=self._socket, frames=self._frames)]

    def _detect(self, value: Json, t: int | None) -> list[Record]:
        if not (self._tries and isinstance(value, dict)):
            return []
        self._tries -= 1
        finder = next(filter(None, (dialect.socket_turns(value) for dialect in DIALECTS.values())), None)
        if finder is None:
            return []
        self._finder, self._tries = finder, 0
        return self._end_turns(t, "complete")
