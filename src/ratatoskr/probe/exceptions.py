"""Report exceptions: those that nothing caught and, from Python 3.12, those that arose in the program's own code."""

from __future__ import annotations

import atexit
import sys
from functools import cache

from . import reports, stacks
from .patching import never_fails, replacing, when_imported, when_loop_is_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_UNCAUGHT, _MOST_CAUGHT = 100, 1000  # in one process
_MOST_FROM_ONE_PLACE = 3  # between two requests
_MOST_FRAMES, _MOST_MESSAGE, _MOST_TRACEBACK = 64, 2000, 16_000
_MONITORING_TOOL = 4  # debuggers, coverage and profilers have 0, 1 and 2


class _Counts:
    uncaught = 0
    caught = 0
    by_place: dict[tuple[Any, int], int] = {}


def watch() -> None:
    atexit.register(_report_crash)
    when_imported("threading", _watch_threads)
    when_loop_is_imported(_watch_tasks)
    if monitoring := getattr(sys, "monitoring", None):
        monitoring.use_tool_id(_MONITORING_TOOL, "ratatoskr")
        monitoring.register_callback(_MONITORING_TOOL, monitoring.events.RAISE, _on_raise)
        monitoring.set_events(_MONITORING_TOOL, monitoring.events.RAISE)


def request_was_sent() -> None:
    """A place that has raised too often may be reported again, since it may now be part of another tool call."""
    _Counts.by_place.clear()


@never_fails
def _report_crash() -> None:
    """Python keeps the exception that ended the program. `sys.excepthook` would miss it, as libraries replace that."""
    traceback: Any = getattr(sys, "last_traceback", None)
    # pytest and interactive consoles leave exceptions there too, but theirs did not unwind the whole stack.
    if traceback is None or traceback.tb_frame.f_back or hasattr(sys, "ps1"):
        return
    if traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy"):
        _report_uncaught(sys.last_value)


def _watch_threads(threading: Any) -> None:
    original = threading.excepthook

    @replacing(threading, "excepthook")
    def excepthook(details: Any) -> Any:
        _report_uncaught(details.exc_value)
        return original(details)


def _watch_tasks(loop_class: Any) -> None:
    original = loop_class.call_exception_handler

    @replacing(loop_class, "call_exception_handler")
    def call_exception_handler(loop: Any, context: dict[str, Any]) -> Any:
        if "future" in context or "handle" in context:  # the others are about broken connections
            _report_uncaught(context.get("exception"))
        return original(loop, context)


@never_fails
def _report_uncaught(error: Any) -> None:
    if not isinstance(error, Exception) or _Counts.uncaught >= _MOST_UNCAUGHT:
        return
    import traceback

    _Counts.uncaught += 1
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if len(text) > _MOST_TRACEBACK:
        text = text[-_MOST_TRACEBACK:].partition("\n")[2]
    while any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        error = error.exceptions[0]  # type: ignore[attr-defined]
    places = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    _report(error, places[::-1][:_MOST_FRAMES], caught=False, traceback=text)


def _on_raise(code: Any, offset: int, error: BaseException) -> None:
    """Python calls this for every frame that any exception reaches, so it must be quick to say no."""
    try:  # `never_fails` would double its cost
        if stacks.is_own(code.co_filename) and _Counts.caught < _MOST_CAUGHT:
            _report_caught((code, offset), error)
    except Exception:
        pass


def _report_caught(place: tuple[Any, int], error: BaseException) -> None:
    """Whether something will catch it is not known yet. `run` drops this report if it turns out that nothing did."""
    if not isinstance(error, Exception) or isinstance(error, (StopIteration, StopAsyncIteration)):
        return
    count = _Counts.by_place.get(place, 0)
    if count < _MOST_FROM_ONE_PLACE and not _came_through_own_code(error):
        _Counts.by_place[place] = count + 1
        places = stacks.own_frames()
        if not _is_expected(error, places):
            _Counts.caught += 1
            _report(error, places, caught=True)


def _is_expected(error: BaseException, places: Any) -> bool:
    """Whether the program catches it by name, as in `except KeyError`. That is ordinary control flow."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    for file, line, _ in places:
        for lines, names in _handlers_in(file) or ():
            if line in lines and names & kinds:
                return bool(names & kinds - {"Exception", "BaseException"})
    return False


@cache
@never_fails
def _handlers_in(file: str) -> list[tuple[range, set[str]]]:
    """For each `except` clause that does not raise again, the lines that it guards and the classes that it names.

    The innermost come first. A `with` counts too, for the sake of `suppress(KeyError)` and `pytest.raises(KeyError)`.
    """
    import ast
    import linecache

    def names_in(nodes: Any) -> set[str]:
        return {getattr(part, "id", "") or getattr(part, "attr", "") for node in nodes for part in ast.walk(node)}

    handlers = []
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, (ast.Try, ast.With)):
            lines = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
            handlers.append((lines, names_in(getattr(node, "items", ()))))
            for clause in getattr(node, "handlers", ()):
                if not isinstance(clause.body[-1], ast.Raise):
                    handlers.append((lines, names_in([clause.type]) if clause.type else {"BaseException"}))
    return sorted(handlers, key=lambda handler: len(handler[0]))


def _came_through_own_code(error: BaseException) -> bool:
    entry = error.__traceback__ and error.__traceback__.tb_next
    while entry:
        if stacks.is_own(entry.tb_frame.f_code.co_filename):
            return True
        entry = entry.tb_next
    return False


def _report(error: BaseException, places: Any, *, caught: bool, traceback: str = "") -> None:
    reports.report_encrypted(
        "exception",
        type=type(error).__name__,
        message=_shortened(never_fails(str)(error) or ""),
        traceback=traceback,
        frames=stacks.as_reported(places),
        caught=caught,
        **reports.circumstances(),
    )


def _shortened(message: str) -> str:
    """A long message is cut between words, because half of a credential could no longer be recognised and masked."""
    if len(message) <= _MOST_MESSAGE:
        return message
    return message[:_MOST_MESSAGE].rpartition(" ")[0] + " …"
