"""The lines of a rerun's summary that say what differed from the recording, and what was allowed to."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ratatoskr.analysis.check.sources import source_of_text
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.units import counted
from ratatoskr.server.rerun.replaying import FirstMiss, Replayer
from ratatoskr.timeline.comparison.report import allowed_lines, difference_lines
from ratatoskr.timeline.opening import open_timeline
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Timeline


def differences_in_summary(replayer: Replayer, new_recording: Path) -> Iterator[str]:
    if allowed := list(allowed_lines(replayer.comparer.allowed)):
        yield "  allowed to differ:"
        yield from (f"    {line}" for line in allowed)
    if replayer.live and replayer.divergence not in ("", *replayer.misses[:1]):
        yield from _explained("the first change", replayer.divergence, replayer.first_miss, new_recording)
    if replayer.misses:
        yield from _explained("failed", replayer.misses[0], replayer.first_miss, new_recording)
    if len(replayer.misses) > 1:
        yield f"  {counted(len(replayer.misses) - 1, 'later request')} failed too, most likely because of this one"


def _explained(label: str, why: str, first: FirstMiss | None, new_recording: Path) -> Iterator[str]:
    """If the request differs from a recorded one, give a word diff of every place, with the line that it comes from."""
    if first is None or first.miss.message != why or not (first.miss.nearest and first.miss.differences):
        yield f"  {label}: {why}"
        return
    nearest, differences = first.miss.nearest, first.miss.differences
    lines = list(difference_lines(differences))
    with suppress(RatatoskrError), open_timeline(new_recording) as timeline:  # its places are those of today's code
        lines = list(difference_lines(differences, partial(_source, timeline, first.stream)))
    yield f"  {label}: a request differs from {nearest.label} ({nearest.route}): [-recorded-]{{+sent now+}}"
    yield from (f"    {line}" for line in lines)


def _source(timeline: Timeline, stream_number: int, where: str, offset: int) -> str:
    stream = timeline.streams.get(stream_number)
    if stream is None or stream.turn is None:
        return ""
    source = source_of_text(timeline, timeline.turns[stream.turn], where, offset)
    return describe_source(source) if source else ""
