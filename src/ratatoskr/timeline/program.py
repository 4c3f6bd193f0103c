"""What the recorded program did besides its traffic: how it started, what it printed and raised, and how it ended."""

from array import array

from msgspec import Struct, field

from ratatoskr.core.records import Exit, Frame, Raised, Start
from ratatoskr.timeline.sources import Sources
from ratatoskr.timeline.stamped import Stamped


class SiteView(Struct, frozen=True):
    """A line of the program's own code. `file` is relative to the folder in which the command started."""

    file: str
    line: int
    function: str


class ExceptionView(Struct, frozen=True):
    """`file` and `line` are those of the innermost frame in the program's own code."""

    type: str
    message: str
    file: str | None
    line: int | None


class ProgramView(Struct, frozen=True):
    """How the program ended, with the keys of `show --json`. All are None while it is running."""

    exit: int | None
    signal: str | None
    exception: ExceptionView | None


def own_frame(frames: list[Frame]) -> Frame | None:
    """Return the innermost frame that is in the program's own code."""
    return next((frame for frame in frames if not frame.library), None)


class Program(Struct, eq=False):
    """It is empty, and `start` is None, unless `run` or `rerun` made the recording.

    `output` holds the position of each piece of output. `Timeline.entry` reads its text from the file.
    """

    start: Start | None = None
    output: "array[int]" = field(default_factory=lambda: array("I"))
    exceptions: Stamped[Raised] = field(default_factory=Stamped)
    exit: Stamped[Exit] = field(default_factory=Stamped)
    sources: Sources = field(default_factory=Sources)

    def crash_at(self, position: int) -> tuple[int, Raised] | None:
        """Return the exception that the program failed with, and its position. That is the last uncaught one."""
        ending = self.exit.at(position)
        if ending is None or ending.status == 0:
            return None
        return next((pair for pair in reversed(self.exceptions.upto(position)) if not pair[1].caught), None)

    def view(self, position: int) -> ProgramView | None:
        if self.start is None and not self.exit:
            return None
        ending, crash = self.exit.at(position), self.crash_at(position)
        if ending is None:
            return ProgramView(exit=None, signal=None, exception=None)
        exception = _exception_view(crash[1]) if crash else None
        return ProgramView(exit=ending.status, signal=ending.signal or None, exception=exception)


def _exception_view(raised: Raised) -> ExceptionView:
    frame = own_frame(raised.frames)
    return ExceptionView(raised.type, raised.message, frame.file if frame else None, frame.line if frame else None)
