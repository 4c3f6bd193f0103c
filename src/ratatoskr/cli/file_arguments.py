"""What every command does with the files that it is given, before it starts."""

import os
from contextlib import suppress
from typing import Any

from typer.core import TyperCommand

from ratatoskr.cli.console import say
from ratatoskr.core.errors import RatatoskrError

# These are the names of the commands' parameters.
_RECORDINGS = ("file", "files", "a", "b", "against")
_OTHER_INPUTS = ("profile", "prompt_set", "baseline_path", "server_log", "cacert")


class FileCommand(TyperCommand):
    """A command that is handed a path in place of `last`, and that never writes `-o` over a file that it reads."""

    def invoke(self, ctx: Any) -> Any:
        given = ctx.params
        if any("last" in _values(given.get(name)) for name in _RECORDINGS):
            _replace_last(given, last_path())
        if given.get("output") and self.name != "rerun":  # that replaces its recording, but only after it has passed
            _refuse_to_replace_an_input(given)
        return super().invoke(ctx)


def last_path() -> str:
    """Find the recording that `last` means, and say which it is."""
    from ratatoskr.recording import store

    path = str(store.last())
    say(f"ratatoskr: last is {path}")
    return path


def is_same_file(file: str, output: str | os.PathLike[str]) -> bool:
    """`file` may also be a name that `ls` shows."""
    from ratatoskr.recording.importers.sources import path_of

    with suppress(OSError, ValueError, RatatoskrError):
        return path_of(file).samefile(output)
    return False


def _replace_last(given: dict[str, Any], path: str) -> None:
    for name in _RECORDINGS:
        if given.get(name) == "last":
            given[name] = path
        elif isinstance(given.get(name), list | tuple):
            given[name] = [path if file == "last" else file for file in given[name]]


def _refuse_to_replace_an_input(given: dict[str, Any]) -> None:
    inputs = [os.fspath(file) for name in (*_RECORDINGS, *_OTHER_INPUTS) for file in _values(given.get(name))]
    inputs += [body[1:] for body in _values(given.get("data")) if body.startswith("@")]
    if any(is_same_file(file, given["output"]) for file in inputs):
        raise RatatoskrError(f"{given['output']} is the file being read; choose another name")


def _values(value: Any) -> list[Any]:
    """The values of a parameter, which may be absent or repeatable."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []
