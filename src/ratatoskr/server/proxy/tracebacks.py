"""Read the exception that ended a program from the end of what it printed, for a runtime that has no probe."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from urllib.parse import unquote

from msgspec import Struct

from ratatoskr.core.records import Frame, Raised

_LONGEST_LINE = 1000
_LONGEST_MESSAGE = 2000
_MOST_LINES_AFTER = 40  # a traceback that is followed by more than this was probably logged, and not the end
_MOST_FRAMES = 100
_LIBRARY_FILE = re.compile(
    r"^(?:<|node:|ext:|/rustc/)"
    r"|/(?:site-packages|dist-packages|node_modules|gems|vendor|\.cargo|pkg/mod|lib/python[\d.]+|lib/ruby|go[^/]*/src)/"
)
_LIBRARY_FUNCTION = re.compile(r"(?:java|javax|jdk|sun|kotlin|System|runtime)\.")


class _Style(Struct):
    """How one family of runtimes prints an exception.

    `start` finds the first line of a traceback, and `headline` the `type` and the `message` from there on.
    `frame` finds each `file` and `line`, and perhaps the `function` and the line's `text`.
    """

    start: str
    frame: str
    headline: str = ""  # the same as `start`, unless it is given
    is_outermost_first: bool = False


_STYLES = {
    "Python": _Style(
        start=r'^Traceback \(most recent call last\):$|^  File "[^"\n]+", line \d+$',
        headline=r"^(?P<type>[A-Za-z_][\w.<>]*)(?:: (?P<message>.*(?:\n.+)*))?$",
        frame=r'^  File "(?P<file>[^"\n]+)", line (?P<line>\d+)(?:, in (?P<function>.+))?(?:\n    (?P<text>.+))?',
        is_outermost_first=True,
    ),
    "Node, Deno, Java and .NET": _Style(
        start=r"^(?:Exception in thread \S+ |Caused by: |Unhandled exception\. |error: |Uncaught (?:\(in promise\) )?)*"
        r"(?P<type>[\w.$]*(?:Error|Exception)[\w$]*)(?: \[\w+\])?(?:: (?P<message>.*(?:\n(?!\s+at ).*){0,20}?))?"
        r"(?=\n[ \t]+at )",
        frame=r"^[ \t]+at (?:async )?(?:(?P<function>[^(\n]+?) ?\((?:[^)\n]*\) in )?)?"
        r"(?P<file>[^()\n]+?):(?:line )?(?P<line>\d+)(?::\d+)?\)?(?: \{)?$",
    ),
    "Go": _Style(
        start=r"^(?P<type>panic|fatal error): (?P<message>.*)",
        frame=r"^(?P<function>\S+)\(.*\)\n\t(?P<file>.+\.go):(?P<line>\d+)",
    ),
    "Rust": _Style(
        start=r"^thread '.*'.* (?P<type>panic)ked at .+:\n(?P<message>.*)",
        frame=r"panicked at (?P<file>.+?):(?P<line>\d+):\d+:$",
    ),
    "Ruby": _Style(
        start=r"^\S+:\d+:in [`'][^'\n]*': (?P<message>.*) \((?P<type>[A-Z][\w:]*)\)$",
        frame=r"^(?:\tfrom )?(?P<file>\S+?):(?P<line>\d+):in [`'](?P<function>[^'\n]*)'",
    ),
}
_GROUP_MARGIN = re.compile(r"(?m)^ +\| ?")  # Python prints this before each line of an exception group
_GROUP_RULE = re.compile(r"(?m)^ +\+-.*")


def exception_at_end(printed: str, t: int, folder: Path) -> Raised | None:
    """Return the exception whose traceback ends `printed`, which must be plain text."""
    printed = "\n".join(line[:_LONGEST_LINE] for line in printed.rstrip().split("\n"))
    printed = _GROUP_RULE.sub("", _GROUP_MARGIN.sub("", printed))
    found = filter(None, (_read(style, printed, t, folder) for style in _STYLES.values()))
    return min(found, key=lambda raised: len(raised.traceback), default=None)  # the shortest began last


def _read(style: _Style, printed: str, t: int, folder: Path) -> Raised | None:
    starts = [found.start() for found in re.finditer(style.start, printed, re.MULTILINE)]
    if not starts:
        return None
    traceback = printed[starts[-1] :]
    headline = re.search(style.headline or style.start, traceback, re.MULTILINE)
    frames = list(re.finditer(style.frame, traceback, re.MULTILINE))
    if not headline or not frames or traceback.count("\n", frames[-1].end()) > _MOST_LINES_AFTER:
        return None
    if style.is_outermost_first:
        frames.reverse()
    return Raised(
        t,
        type=headline["type"].rpartition(".")[2],
        message=(headline["message"] or "").strip()[:_LONGEST_MESSAGE],
        traceback=traceback,
        frames=list(_frames(frames[:_MOST_FRAMES], folder)),
    )


def _frames(matches: list[re.Match[str]], folder: Path) -> Iterable[Frame]:
    for match in matches:
        fields = match.groupdict("")
        file, function = fields["file"], fields.get("function", "")
        path = PurePath(unquote(file.removeprefix("file://")) if file.startswith("file://") else file)
        if path.is_relative_to(folder):
            path = path.relative_to(folder)
        name = path.as_posix()
        is_library = _LIBRARY_FILE.search(name) or _LIBRARY_FILE.search(f"/{name}") or _LIBRARY_FUNCTION.match(function)
        yield Frame(name, int(fields["line"][:9]), function, fields.get("text", ""), library=bool(is_library))
