"""Side channels. They show whatever JSON they are given, so a wrong guess in a profile loses no data."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import SOCKET, Close, Log, Note, Response, Sent
from ratatoskr.dialects.channels import (
    AFFECT,
    TITLES,
)
from ratatoskr.dialects.fields import error_message
from ratatoskr.timeline.describe import describe_close, describe_record, describe_response
from ratatoskr.timeline.timeline import LOG_CHANNEL, Entry, Kind
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.figures import one_line, sparkline, tree
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, label, paragraph
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, clipped, empty, pointing_at, titled
from ratatoskr.ui.dashboard.state import ViewState

CHANNELS_WITHOUT_A_PANE = ("session", "cancel", "choices")
_LOOK_BACK = 64
_ROW_BYTES = 4096
_SNAPSHOT_BYTES = 1024 * 1024
_MOST_PLOTS = 8
_NOT_A_MEASURE = {"id", "seq", "index", "turn", "t", "ts", "time", "timestamp", "at", "created", "created_at"}


class ChannelPane(Pane):
    """A polled channel shows its latest reply, and a streamed one a row for member event."""

    def __init__(self, state: ViewState, channel: str, title: str) -> None:
        super().__init__(state)
        self.channel, self.title = channel, title

    def available(self) -> bool:
        return self.channel in self.timeline.channels

    def badge(self) -> list[Fragment]:
        return [Fragment(" !", "error")] if self.trouble(self.channel) else []

    def heading(self, width: int) -> list[Line]:
        return self.trouble_lines(self.channel, width)

    def trouble_lines(self, channel: str, width: int) -> list[Line]:
        trouble = self.trouble(channel)
        return paragraph(trouble[:300], width, "error", Fragment("✖ ", "error")) if trouble else []

    def subject(self) -> object:
        return self._is_streamed(self.channel)

    def show_subject(self, document: Document, height: int) -> None:
        self.viewport.tail = self._is_streamed(self.channel)
        self.viewport.reset()

    def document(self, width: int) -> Document:
        blocks = self.blocks(width)
        return Document.of(*blocks) if blocks else empty("Nothing has come so far.", width)

    def blocks(self, width: int) -> list[LineBlock]:
        return self.content(self.channel, width)

    def positions(self, channel: str) -> tuple[Sequence[int], int]:
        """The positions of the channel's entries, and how many had come at the cursor."""
        positions = self.timeline.channels.get(channel, ())
        return positions, bisect_right(positions, self.player.position)

    def recent(self, channel: str, kind: Kind) -> list[int]:
        """The positions of the channel's latest entries of a kind, but those of failed requests. Oldest first."""
        positions, count = self.positions(channel)
        return [
            position
            for position in positions[max(count - _LOOK_BACK, 0) : count]
            if self.timeline.kinds[position] == kind
            and (stream := self.timeline.stream_at(position))
            and not stream.failed
        ]

    def value_at(self, position: int) -> Json:
        def read() -> Json:
            item = self.timeline.entry(position, _SNAPSHOT_BYTES).item
            assert item
            return jsontext.loads_or(item.data, item.text)

        size = self.timeline.ends[position] - self.timeline.starts[position]
        return self.state.cached(("value", position), read, size)

    def trouble(self, channel: str) -> str:
        """Why the channel is failing, unless something good has come since."""
        positions, count = self.positions(channel)
        if not count or self.timeline.kinds[positions[count - 1]] in (Kind.EVENT, Kind.LOG):
            return ""
        return self._problem(self.timeline.entry(positions[count - 1], _ROW_BYTES))

    def content(self, channel: str, width: int) -> list[LineBlock]:
        positions, count = self.positions(channel)
        if count and self._is_streamed(channel):
            return [LazyBlock(count, lambda index: self._row(*positions[index : min(index + 2, count)], width=width))]
        if not (replies := self.recent(channel, Kind.DOCUMENT)):
            return []
        at = replies[-1]
        return [self.state.cached(("tree", at, width), lambda: pointing_at(at, tree(self.value_at(at), width)))]

    def _is_streamed(self, channel: str) -> bool:
        return channel in (LOG_CHANNEL, SOCKET) or bool(self.recent(channel, Kind.EVENT))

    def _problem(self, entry: Entry) -> str:
        stream, record = self.timeline.stream_at(entry.position), entry.record
        if isinstance(record, Note):
            return record.text if record.level != "info" else ""
        if stream and stream.response and stream.failed:
            body = stream.body(0, _ROW_BYTES)
            words = error_message(jsontext.value_or_text(body)).strip()
            return f"{describe_response(stream.response)}: {words}".removesuffix(": ")
        return describe_close(record) if isinstance(record, Close) else ""

    def _row(self, position: int, following: int | None = None, *, width: int) -> list[Line]:
        entry = self.timeline.entry(position, _ROW_BYTES)
        time = [] if entry.t is None else [Fragment(f"{entry.t / 1e6:7.3f} ", "muted")]
        if isinstance(entry.record, Log):
            return paragraph(clipped(entry.record.text), width, "", *time, target=position)
        if isinstance(entry.record, Sent):
            said = describe_record(entry.record)
            fragments = [Fragment("→ ", "accent"), *one_line(jsontext.loads_or(said, said))]
        elif problem := self._problem(entry):
            is_said_next = following and entry.kind != Kind.NOTE and self.timeline.kinds[following] == Kind.NOTE
            fragments = [] if is_said_next else [label(problem, "error", 500)]
        elif entry.item:
            name = [label(f"{entry.item.name} ", "name", 60)] if entry.item.name else []
            fragments = [*name, *one_line(jsontext.loads_or(entry.item.data, entry.item.text))]
        elif isinstance(entry.record, Response):
            fragments = [Fragment("reconnected", "good")]
        else:
            fragments = [label(getattr(entry.record, "text", ""), "muted", 500)]
        return [Line([*time, *fragments], target=position)] if fragments else []


class PersonaPane(ChannelPane):
    def available(self) -> bool:
        return super().available() or AFFECT in self.timeline.channels

    def badge(self) -> list[Fragment]:
        return super().badge() or ([Fragment(" !", "error")] if self.trouble(AFFECT) else [])

    def subject(self) -> object:
        return None

    def heading(self, width: int) -> list[Line]:
        return [Line([Fragment("▲ may hold personal data", "warning")]), *super().heading(width)]

    def blocks(self, width: int) -> list[LineBlock]:
        blocks = super().blocks(width)
        if AFFECT not in self.timeline.channels:
            return blocks
        plots = list(_plots(self._samples(), width))
        log = [*titled(TITLES[AFFECT]), *self.trouble_lines(AFFECT, width)]
        above = [plots, BLANK] if plots else [plots]
        return [*above, *blocks, BLANK, log, *self.content(AFFECT, width)]

    def _samples(self) -> list[Json]:
        """The affect log's values: its events, the list in its latest reply, or else one for member reply."""
        if events := self.recent(AFFECT, Kind.EVENT):
            return [self.value_at(position) for position in events]
        replies = self.recent(AFFECT, Kind.DOCUMENT)
        latest = self.value_at(replies[-1]) if replies else []
        lists = [member for member in (latest, *jsontext.as_object(latest).values()) if isinstance(member, list)]
        return max(lists, key=len)[-_LOOK_BACK:] if lists else [self.value_at(position) for position in replies]


def _numbers(value: Json, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(inner, key)
    elif type(value) in (int, float) and name.lower() not in _NOT_A_MEASURE and abs(value) < 1e9:
        yield name, float(value)


def _plots(samples: list[Json], width: int) -> Iterator[Line]:
    series: dict[str, list[float]] = {}
    for sample in samples:
        for name, number in _numbers(sample):
            series.setdefault(name, []).append(number)
    shown = list(series.items())[:_MOST_PLOTS]
    column = min(max((len(name) for name, _ in shown), default=0), width // 3)
    for name, values in shown:
        room = max(width - column - 9, 1)
        stretch = min(max(room // len(values), 1), 3)
        low, high = min(0.0, math.floor(min(values))), max(1.0, *values)
        bars = sparkline([value for value in values for _ in range(stretch)][-room:], low, high)
        title, latest = Fragment(fitted(name, column + 1), "muted"), Fragment(f"{values[-1]:6.3g} ")
        yield Line([title, latest, Fragment(bars, "accent")])
