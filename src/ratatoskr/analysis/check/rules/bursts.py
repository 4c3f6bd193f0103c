"""Find a reply that was held back on its way and then delivered in a lump."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import compress, count, pairwise
from operator import sub

from ratatoskr.analysis.check.rule import FindingKind, TurnRule
from ratatoskr.analysis.check.rules.stalls import STALL
from ratatoskr.core import units
from ratatoskr.core.records import Headers, header_value
from ratatoskr.dialects import vendors
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Passage, Turn

BURST = FindingKind(
    "burst", "timing", "warning", "the reply was held back and arrived all at once",
    "A proxy or middleware buffers the body, or the server never flushes.",
    "Send `X-Accel-Buffering: no` or set `proxy_buffering off` (nginx), and record the server directly to compare.",
    when={
        "compressed": (
            "A compressor holds its output until it has a full block.",
            "Leave `text/event-stream` out of compression (nginx: `gzip off`), or flush it after every event."),
        "piped": ("The program that fed the pipe buffers its output, or something between it and the server does.",
                  "Give curl `-N`, or let `ratatoskr record URL` make the request."),
        "filtered": ("Azure's content filter releases text a block at a time.",
                     "Choose the asynchronous filter for this deployment if you need a smooth stream."),
    },
    manual="Reported at the close, when 80% of the first 2,048 text deltas come in groups of 12 or more (5, if a "
    "header points at a compressor or a proxy), at over 4,000 a second, after waits of 40 ms or more that add "
    "up to 250 ms. It is a note behind a content filter, or for a reply that is only a tool call.",
    injected_by=("stall", "merge"),
)  # fmt: skip

# Times are microseconds.
_MOST_EXAMINED = 2048  # events, from the start of the stream
_FEWEST = 12  # a short reply may fit one read
_FEWEST_WITH_A_SUSPECT = 5
_SHORTEST_HOLD = 40_000
_SHORTEST_IN_ALL = 250_000
_GAP_IN_A_BURST = 250  # on average; faster than models write
_SHARE_HELD = 0.8


class Bursts(TurnRule):
    def close(self, stream: Stream, position: int) -> None:
        timeline = self.timeline
        # A resume replays what was missed, all at once and rightly so.
        if stream is not self.turn.first_stream or stream.request.t is None or stream.first_byte_t is None:
            return
        deltas = _text_deltas(self.turn, position)
        positions = deltas or self.turn.events[: min(self.turn.event_count(position), _MOST_EXAMINED)]
        if len(positions) < _FEWEST_WITH_A_SUSPECT or not _is_mostly_dense(timeline.times, positions):
            return
        case, suspect = _suspect(stream.response.headers if stream.response else [])
        case = case or ("" if stream.request.method else "piped")
        fewest = _FEWEST_WITH_A_SUSPECT if suspect else _FEWEST
        bursts = _bursts([timeline.times[stream.position], *map(timeline.times.__getitem__, positions)], fewest)
        held, waited = sum(size for _, size, _ in bursts), sum(wait for _, _, wait in bursts)
        if held < _SHARE_HELD * len(positions) or waited < _SHORTEST_IN_ALL:
            return
        what = units.counted(len(positions), "delta" if deltas else "event")
        what = what if held == len(positions) else f"{held:,} of {what}"
        if len(bursts) == 1:
            evidence = f"{what} came together after a wait of {units.duration(waited)}"
            if bursts[0][0] == 0:  # the burst explains the wait before it
                self.findings.withdraw(self.turn.number, STALL, "note", "waiting", positions[0], position)
        else:
            evidence = f"{what} came in {len(bursts)} bursts, about {units.duration(waited / len(bursts))} apart"
        # Vendors hold a tool call back until it is valid.
        is_a_habit = case == "filtered" or (not deltas and not suspect and bool(self.turn.parts_at(position)))
        severity: Severity = "note" if is_a_habit else "warning"
        evidence += f" ({suspect})" if suspect else ""
        self.findings.add(BURST, evidence, positions[bursts[0][0]], known=position, severity=severity, case=case)


def _text_deltas(turn: Turn, close: int) -> list[int]:
    deltas: list[int] = []
    for part in turn.parts:
        if isinstance(part, Passage) and part.kind != "choice" and len(deltas) < _MOST_EXAMINED:
            positions = part.text.positions
            deltas += positions[: min(bisect_right(positions, close), _MOST_EXAMINED - len(deltas))]
    return deltas


def _is_mostly_dense(times: Sequence[int], positions: Sequence[int]) -> bool:
    """Whether a sample of the gaps is short enough for a burst. A healthy stream costs only this."""
    sampled = range(1, len(positions), len(positions) // 8 + 1)
    dense = sum(times[positions[at]] - times[positions[at - 1]] <= 4 * _GAP_IN_A_BURST for at in sampled)
    return dense * 4 >= len(sampled)


def _bursts(times: list[int], fewest: int) -> list[tuple[int, int, int]]:
    """The first index, size and wait of each burst. `times` starts with the request's."""
    gaps = list(map(sub, times[1:], times))

    def is_dense(start: int, end: int) -> bool:
        return times[end] - times[start + 1] <= _GAP_IN_A_BURST * (end - start)

    starts = list(compress(count(), map(_SHORTEST_HOLD.__le__, gaps)))
    if starts and not is_dense(starts[-1], len(gaps)):  # the end flushes a buffer, however lately it was emptied
        starts.append(max(range(starts[-1] + 1, len(gaps)), key=gaps.__getitem__))
    runs = [(start, end - start, gaps[start]) for start, end in pairwise([*starts, len(gaps)])]
    dense = [run for run in runs if is_dense(run[0], run[0] + run[1])]
    bursts = [run for run in dense if run[1] >= fewest]
    if bursts and dense[-1] is runs[-1] and dense[-1] not in bursts:  # what was left in the buffer at the end
        bursts.append(dense[-1])
    return bursts


def _suspect(headers: Headers) -> tuple[str, str]:
    """What the headers suggest held the reply back: a case of `BURST`, and words for the evidence."""
    if server := vendors.filtering_server(headers):
        return "filtered", f"the server is {server}"
    if (encoding := header_value(headers, "content-encoding")).lower() not in ("", "identity"):
        return "compressed", f"Content-Encoding: {encoding}"
    if length := header_value(headers, "content-length"):
        return "", f"Content-Length: {length}, so the whole body was known before the head was sent"
    if (server := header_value(headers, "server")).lower().startswith(("nginx", "openresty", "apache")):
        return "", f"Server: {server}"
    return "", ""
