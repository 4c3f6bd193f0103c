"""What is known of a run: when and where it ran, and where its ids came from. This is the comparison's evidence."""

import os
import re
import sys
import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable, Container, Sequence
from datetime import UTC, datetime, tzinfo
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.jsontext import display
from ratatoskr.core.limits import MIB
from ratatoskr.core.resent import ResentItems
from ratatoskr.core.zones import local_zone_name, zone_named
from ratatoskr.recording.deltas import DeltaJoiner, JoinedText
from ratatoskr.recording.exchanges import Exchange, ExchangeIndex
from ratatoskr.timeline.chooser import DialectChooser

# A program that we did not start may have read the clock a while before we first heard from it.
_HEAD_START_SECONDS = 600
LONGEST_REPLY_READ = 16 * MIB  # for its ids
_LONG_WORD = re.compile(rb"[\w-]{8,}")
_YEAR_9000 = 221_845_392_000  # in Unix time. `datetime` ends soon after


class Clock(Struct, frozen=True, kw_only=True):
    """The times that a clock showed during a run, in seconds since 1970."""

    start: float
    length: float | None = None  # None while the run is going on
    behind: float = 0  # how far it was set back from the real time
    head_start: float = 0  # how long before `start` the program may have read it
    zone: tzinfo | None = None  # None for this machine's
    zone_name: str = ""  # such as Europe/Oslo

    @property
    def end(self) -> float:
        return time.time() - self.behind if self.length is None else self.start + self.length

    @property
    def offset(self) -> int:
        """Seconds east of UTC."""
        offset = datetime.fromtimestamp(self.start, UTC).astimezone(self.zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0


class Run(Struct, kw_only=True):
    """Whatever is not known is empty, and then it is no reason for anything to differ."""

    # The program's own clock is first. If that was set back, the real one follows, for processes with no probe.
    clocks: Sequence[Clock] = ()
    folder: str = ""
    home: str = ""
    temporary_folder: str = ""
    is_here: bool = False  # it is running on this machine, so its folders can be looked at
    given: str = ""  # the command's arguments and environment
    # The digests of the ids that the probe saw being generated, or None if the probe did not watch the whole program.
    generated_ids: Callable[[], Container[int] | None] = type(None)
    traffic: "Traffic | None" = None


def current_run(command: Sequence[str] | None = None) -> Run:
    """The run that is starting here. Without a `command`, the program is someone else's, such as a stub's client."""
    clock = Clock(
        start=time.time(), head_start=0 if command else _HEAD_START_SECONDS, zone_name=local_zone_name(os.environ)
    )
    return Run(
        clocks=[clock],
        folder=os.getcwd(),
        home=os.path.expanduser("~"),
        temporary_folder=tempfile.gettempdir(),
        is_here=True,
        given="\n".join([*(command or sys.argv), *os.environ.values()]),
    )


def recorded_run(index: ExchangeIndex[Exchange]) -> Run:
    run = Run(clocks=_recorded_clocks(index), given="\n".join(index.reader.header.command), traffic=Traffic(index))
    if start := index.start:
        run.folder, run.home, run.temporary_folder = start.folder, start.home, start.temporary_folder
    if index.exit and index.exit.generated_ids is not None:
        digests = frozenset(index.exit.generated_ids)
        run.generated_ids = lambda: digests
    return run


def _recorded_clocks(index: ExchangeIndex[Exchange]) -> list[Clock]:
    try:
        started = datetime.fromisoformat(index.reader.header.started or "")
        began = started.timestamp()
    except (ValueError, OverflowError, OSError):
        return []
    start, exchanges = index.start, index.by_stream.values()
    records = [start, index.exit, *(found.request for found in exchanges), *(found.close for found in exchanges)]
    times = [record.t / 1e6 for record in records if record and record.t is not None] or [0]
    behind = start.clock_behind if start else 0
    if not all(0 < moment < _YEAR_9000 for moment in (began, began - behind)):
        return []
    named = zone_named(start.time_zone) if start else None
    is_converted = index.reader.header.origin == "import" and not started.utcoffset()  # to UTC, from an unknown zone
    real = Clock(
        start=began + min(times),
        length=max(times) - min(times),
        head_start=0 if start else _HEAD_START_SECONDS,
        zone=named or (None if is_converted else started.tzinfo),
        zone_name=named.key if named else "",
    )
    return [replace(real, start=real.start - behind, behind=behind), real] if behind else [real]


class Traffic:
    """Says where in a recording an id first turned up. The recording is read once, when this is first asked."""

    def __init__(self, index: ExchangeIndex[Exchange]) -> None:
        self._index = index
        self._starts: list[int] = []  # in `_words`, of the new words of each request and each reply
        self._holders: list[tuple[Exchange, bool]] = []  # for each of those, its exchange and whether it is a reply

    def holds(self, word: str) -> bool:
        return word.encode() in self._words

    def handed_over(self, word: str) -> bool:
        """Whether the program first had this from a reply or in a tool's result."""
        if (at := self._words.find(word.encode())) < 0:
            return False
        exchange, is_reply = self._holders[bisect_right(self._starts, at) - 1]
        if is_reply:
            return True
        read = DialectChooser().parse_request(exchange.request.url, exchange.request_body())
        elements = read[1].elements if read else []
        return {element.kind for element in elements if word in display(element.value)} == {"result"}

    @cached_property
    def _words(self) -> bytearray:
        """Each long word of the recording once, in the order in which they came."""
        words, seen, resent = bytearray(), set[bytes](), ResentItems[None]()
        for exchange in self._index.by_stream.values():
            asked = [exchange.request.url.encode(errors="replace"), *_new_stretches(exchange.request_body(), resent)]
            for is_reply, texts in ((False, asked), (True, _texts_of_reply(exchange))):
                new = set(_LONG_WORD.findall(b" ".join(texts))) - seen
                seen |= new
                self._starts.append(len(words))
                self._holders.append((exchange, is_reply))
                words += b" ".join([*new, b""])
        return words


def _new_stretches(body: bytes, resent: ResentItems[None]) -> list[bytes]:
    old = [stretch for _, stretches in resent.compare(body) for stretch in stretches if stretch.earlier]
    starts, ends = [0, *(stretch.end for stretch in old)], [*(stretch.start for stretch in old), len(body)]
    return [body[start:end] for start, end in zip(starts, ends, strict=True)]


def _texts_of_reply(exchange: Exchange) -> list[bytes]:
    body, headers = exchange.body(0, LONGEST_REPLY_READ), exchange.response.headers if exchange.response else []
    joined = [bytes(text.data) for text in joined_deltas(exchange, body)]
    return [body, *joined, *(value.encode(errors="replace") for _, value in headers)]


def joined_deltas(exchange: Exchange, body: bytes) -> list[JoinedText]:
    """The texts that a streamed reply spells, since a model writes an id a few characters at a time."""
    is_streamed = "event-stream" in exchange.content_type or "ndjson" in exchange.content_type
    return list(DeltaJoiner().read(body, 0).grown) if is_streamed else []
