"""Say how the recorded program ended, what it printed, and which reply it was handling. The text is not sanitised."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr.core.records import Exit, Output, Raised
from ratatoskr.core.safetext import without_terminal_codes
from ratatoskr.timeline.describe import describe_exception, describe_exit, describe_output
from ratatoskr.timeline.program import Program
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

ProgramStatus: TypeAlias = Literal["done", "crashed", "failed", "stopped"]

_STOPS = {
    "SIGINT": "was stopped with Ctrl-C",
    "SIGPIPE": "was stopped, because the reader of its output had gone",
    "SIGTERM": "was stopped with SIGTERM",
    "SIGHUP": "was stopped, because its terminal had closed",
}
_STATUS_AFTER_SIGTERM = 143  # as a shell, a launcher such as `uv run`, or Java reports it
_HOW_A_STOP_IS_RAISED = ("KeyboardInterrupt", "CancelledError", "BrokenPipeError", "EPIPE")
_LAST_LINES = 8
_LAST_PIECES = 200
_LONGEST_EXCEPTION = 200


class Outcome(Struct, frozen=True):
    """How a program ended that did not succeed."""

    status: ProgramStatus
    ending: Exit
    exit_position: int
    exception: Raised | None
    position: int  # of the exception, or else of the exit
    turn: Turn | None  # the one whose reply it was handling

    @property
    def words(self) -> str:
        """What the program did, as in "the program ..."."""
        if self.status == "stopped":
            return _STOPS[stop_signal(self.ending)]
        if self.exception and not self.ending.signal:
            return f"crashed with {headline(self.exception)}"
        if self.exception:
            return f"{describe_exit(self.ending)} after {headline(self.exception)}"
        return describe_exit(self.ending)

    @property
    def sentence(self) -> str:
        when = f"after turn {self.turn.number}, " if self.turn else ""
        return f"{when}the program {self.words}"


def status_of(program: Program, position: int) -> ProgramStatus | None:
    """Return None if there is no program, or it was still running."""
    ending, crash = program.exit.at(position), program.crash_at(position)
    if ending is None:
        return None
    if ending.status == 0:
        return "done"
    if _was_stopped(ending, crash[1] if crash else None):
        return "stopped"
    return "crashed" if crash or ending.signal else "failed"


def stop_signal(ending: Exit) -> str:
    """Name the signal that asked the program to stop, if any. A `kill` may go straight to it, and not through `run`."""
    if ending.signal == "SIGTERM" or ending.status == _STATUS_AFTER_SIGTERM:
        return "SIGTERM"
    return ending.stopped_by


def _was_stopped(ending: Exit, exception: Raised | None) -> bool:
    if stop_signal(ending) not in _STOPS or ending.signal not in ("", stop_signal(ending)):
        return False
    return exception is None or any(name in describe_exception(exception) for name in _HOW_A_STOP_IS_RAISED)


def outcome_of(timeline: Timeline, position: int) -> Outcome | None:
    """Return None unless the program had ended by `position`, and had not succeeded."""
    program = timeline.program
    status, ending = status_of(program, position), program.exit.at(position)
    if status is None or status == "done" or ending is None:
        return None
    exit_position = program.exit.position_at(position)
    at, exception = program.crash_at(position) or (exit_position, None)
    turn = turn_in_hand(timeline, at, exception)
    if status == "failed" and turn and turn.test:  # a test runner fails for any of its tests, and not for the last
        turn = None
    return Outcome(
        status=status,
        ending=ending,
        exit_position=exit_position,
        exception=exception,
        position=at,
        turn=turn,
    )


def headline(exception: Raised) -> str:
    words = " ".join(describe_exception(exception).split())
    return words if len(words) <= _LONGEST_EXCEPTION else f"{words[:_LONGEST_EXCEPTION]}…"


def turn_in_hand(timeline: Timeline, position: int, exception: Raised | None) -> Turn | None:
    """Return the turn whose reply the program was handling at `position`: the last that it had heard from."""
    begun = timeline.turns[: timeline.turn_count(position)]
    candidates = [turn for turn in begun if _may_lead_to(turn, exception, position)]
    return max(candidates, key=lambda turn: _last_heard(turn, position), default=None)


def _may_lead_to(turn: Turn, exception: Raised | None, position: int) -> bool:
    request, is_a_tools = turn.request.record, turn.is_plain_http(position)
    if exception is None:
        return not is_a_tools
    if request.test != exception.test:
        return False
    if request.process and exception.process and request.process != exception.process:
        return False
    if not is_a_tools:
        return True
    # A tool's reply is in hand only within the function that asked for it.
    site, functions = turn.site, {(frame.file, frame.function) for frame in exception.frames}
    return site is not None and (site.file, site.function) in functions


def _last_heard(turn: Turn, position: int) -> int:
    stream, count = turn.streams_at(position)[-1], turn.event_count(position)
    if stream.close_position is not None and stream.close_position <= position:
        return stream.close_position
    return turn.events[count - 1] if count else turn.position


def output_at(timeline: Timeline, position: int) -> Output:
    record = timeline.entry(position).record
    assert isinstance(record, Output)
    return record


def outputs(timeline: Timeline, position: int) -> Iterator[tuple[int, Output]]:
    """Yield each piece of output up to `position`, with its own position."""
    return ((at, output_at(timeline, at)) for at in timeline.program.output if at <= position)


def printed(timeline: Timeline, position: int) -> Iterator[tuple[str, str]]:
    """Yield each unbroken run of output, after the name of the stream that it went to."""
    for to, run in groupby((output for _, output in outputs(timeline, position)), key=lambda output: output.to):
        yield to, "".join(map(describe_output, run))


def last_words(timeline: Timeline, position: int) -> str:
    """Return what explains the exception or the exit at `position`: its traceback, or the last lines of output."""
    record = timeline.entry(position).record
    if isinstance(record, Raised):
        return without_terminal_codes(record.traceback or describe_exception(record)).strip("\n")
    last = [output_at(timeline, at) for at in timeline.program.output[-_LAST_PIECES:] if at <= position]
    errors = [output for output in last if output.to != "stdout"]
    text = "".join(output.text for output in errors or last)
    return "\n".join([line for line in text.split("\n") if line.strip()][-_LAST_LINES:])
