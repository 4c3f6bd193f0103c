"""Find a reply that was held back on its way, and then delivered in a lump.

It is judged at the close. Most of its first deltas must come in groups, each faster than any model writes and each
after a wait. A smaller group is enough if a header points to a compressor or a proxy. The constants give the numbers.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from typing import NamedTuple

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import TurnRule
from ratatoskr.analysis.check.rules.stalls import STALL
from ratatoskr.core import units
from ratatoskr.core.records import header_value
from ratatoskr.dialects import vendors
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Passage, Turn

BURST = FindingKind(
    code="burst",
    group="timing",
    severity="warning",
    title="the reply was held back and arrived all at once",
    explanation="""
        The events arrived in a lump after a wait, faster than any model writes. Something between the model and the
        client collected them first, so the user waits for the whole answer and gets no benefit from streaming.

        It is a note behind a content filter, or if the reply is only a tool call.
    """,
    example="""
        reply 200
          header content-encoding: gzip
        (2 seconds pass)
        (the rest arrives all at once)
        data: {"choices": [{"delta": {"role": "assistant", "content": "High"}}]}
        data: {"choices": [{"delta": {"content": " tide"}}]}
        data: {"choices": [{"delta": {"content": " is"}}]}
        data: {"choices": [{"delta": {"content": " at"}}]}
        data: {"choices": [{"delta": {"content": " noon."}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="A proxy or middleware buffers the body, or the server never flushes.",
    advice=(
        "Send `X-Accel-Buffering: no` or set `proxy_buffering off` (nginx), and record the server directly to compare."
    ),
    when={
        "compressed": (
            "The response is compressed, and the compressor holds its output until it has a full block.",
            "Leave `text/event-stream` out of compression (nginx: `gzip off`), or flush it after every event.",
        ),
        "piped": (
            "The program that you piped into Ratatoskr buffers its output, or a proxy in front of the server does.",
            "Give curl `-N`, or let `ratatoskr record URL` make the request.",
        ),
        "filtered": (
            "Azure's content filter releases text a block at a time.",
            "Choose the asynchronous filter for this deployment if you need a smooth stream.",
        ),
    },
    injected_by=("stall", "merge"),
)

# Times are microseconds.
_MOST_EXAMINED = 2048  # events, from the start of the stream
_SMALLEST_BURST = 12  # events; a short reply may fit one read
_SMALLEST_BURST_WITH_A_CLUE = 5
_SHORTEST_HOLD = 40_000
_SHORTEST_IN_ALL = 250_000
_GAP_IN_A_BURST = 250  # on average; faster than models write
_SHARE_HELD = 0.8


class _Burst(NamedTuple):
    start: int  # the index of its first event
    size: int
    wait: int  # before it


class Bursts(TurnRule):
    def close(self, stream: Stream, position: int) -> None:
        turn, times = self.turn, self.timeline.times
        # A resume replays what was missed, all at once and rightly so.
        if stream is not turn.first_stream or stream.request.t is None or stream.first_byte_t is None:
            return
        deltas = _text_deltas(turn, position)
        events = deltas or turn.events[: min(turn.event_count(position), _MOST_EXAMINED)]
        if len(events) < _SMALLEST_BURST_WITH_A_CLUE or not _is_mostly_dense(times, events):
            return
        _, clue = _clue_in_headers(stream)
        smallest = _SMALLEST_BURST_WITH_A_CLUE if clue else _SMALLEST_BURST
        bursts = _bursts([times[stream.position], *map(times.__getitem__, events)], smallest)
        held, waited = sum(burst.size for burst in bursts), sum(burst.wait for burst in bursts)
        if held >= _SHARE_HELD * len(events) and waited >= _SHORTEST_IN_ALL:
            self._report(stream, events, bursts, position, is_text=bool(deltas))

    def _report(
        self, stream: Stream, events: Sequence[int], bursts: list[_Burst], position: int, *, is_text: bool
    ) -> None:
        if len(bursts) == 1 and bursts[0].start == 0:  # the burst explains the wait before it
            self.findings.withdraw(
                STALL, position, turn=self.turn.number, severity="note", case="waiting", unless_seen_after=events[0]
            )
        evidence = _describe_bursts(bursts, len(events), "delta" if is_text else "event")
        case, clue = _clue_in_headers(stream)
        if clue:
            evidence += f" ({clue})"
        if not case and not stream.request.method:
            case = "piped"
        # Vendors hold a tool call back until it is valid.
        is_a_held_call = not is_text and not clue and bool(self.turn.parts_at(position))
        severity: Severity = "note" if case == "filtered" or is_a_held_call else "warning"
        self.findings.add(BURST, evidence, events[bursts[0].start], known=position, severity=severity, case=case)


def _describe_bursts(bursts: list[_Burst], total: int, noun: str) -> str:
    held, waited = sum(burst.size for burst in bursts), sum(burst.wait for burst in bursts)
    what = units.counted(total, noun)
    if held != total:
        what = f"{held:,} of {what}"
    if len(bursts) == 1:
        return f"{what} came together after a wait of {units.duration(waited)}"
    return f"{what} came in {len(bursts)} bursts, about {units.duration(waited / len(bursts))} apart"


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


def _bursts(times: list[int], smallest: int) -> list[_Burst]:
    """The groups of events that came together after a wait. `times` starts with the request's."""
    gaps = list(map(sub, times[1:], times))  # before each event

    def is_dense(start: int, end: int) -> bool:
        return times[end] - times[start + 1] <= _GAP_IN_A_BURST * (end - start)

    starts = [index for index, gap in enumerate(gaps) if gap >= _SHORTEST_HOLD]
    if starts and not is_dense(starts[-1], len(gaps)):  # the end flushes a buffer, however lately it was emptied
        starts.append(max(range(starts[-1] + 1, len(gaps)), key=gaps.__getitem__))
    groups = [_Burst(start, end - start, gaps[start]) for start, end in pairwise([*starts, len(gaps)])]
    dense = [group for group in groups if is_dense(group.start, group.start + group.size)]
    bursts = [group for group in dense if group.size >= smallest]
    if bursts and dense[-1] is groups[-1] and dense[-1] not in bursts:  # what was left in the buffer at the end
        bursts.append(dense[-1])
    return bursts


def _clue_in_headers(stream: Stream) -> tuple[str, str]:
    """What the headers suggest held the reply back: a case of `BURST`, and words for the evidence."""
    headers = stream.response.headers if stream.response else []
    if server := vendors.filtering_server(headers):
        return "filtered", f"the server is {server}"
    if (encoding := header_value(headers, "content-encoding")).lower() not in ("", "identity"):
        return "compressed", f"Content-Encoding: {encoding}"
    if length := header_value(headers, "content-length"):
        return "", f"Content-Length: {length}, so the whole body was known before the headers were sent"
    if (server := header_value(headers, "server")).lower().startswith(("nginx", "openresty", "apache")):
        return "", f"Server: {server}"
    return "", ""
