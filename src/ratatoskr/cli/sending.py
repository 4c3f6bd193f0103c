"""What the commands that send requests share: their options, their recording and their last words."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from ratatoskr.cli.console import ProgressLine, command_line, say
from ratatoskr.core.errors import RatatoskrError

if TYPE_CHECKING:
    from ratatoskr.client.capture import Capture


def typed_text(argument: str) -> str:
    """An argument with any bytes that the locale could not decode read as UTF-8. It is sent to a server."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


HeaderLines: TypeAlias = Annotated[
    list[str] | None, typer.Option("-H", "--header", metavar="'NAME: VALUE'", help="Send this header. Repeatable.")
]
Model: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="NAME",
        parser=typed_text,
        help="The model or persona. [default: the first that the server lists]",
    ),
]
Session: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--session", metavar="ID", parser=typed_text, help="Reopen this server session instead of starting one."
    ),
]
ServerLog: TypeAlias = Annotated[
    Path | None, typer.Option("--server-log", metavar="PATH", dir_okay=False, help="Also record this log's new lines.")
]
CaCert: TypeAlias = Annotated[
    Path | None, typer.Option("--cacert", metavar="FILE", help="Trust the CA certificates in this PEM file.")
]
Quiet: TypeAlias = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", min=0.001, help="Give up after this much silence. [default: never]"),
]


@contextmanager
def capturing(output: Path | None, force: bool) -> Iterator["Capture"]:
    """A recording to be made by this command, with its progress on stderr."""
    from ratatoskr.client.capture import Capture

    with ProgressLine(after=0.2) as progress, Capture(output, force, command_line(), progress) as capture:
        yield capture


def say_where(path: Path, loss: str | None) -> None:
    """Say where the recording is. Raises RatatoskrError if there was a `loss`."""
    if loss:
        raise RatatoskrError(loss)
    say(f"recorded to {path}")
    say(f"replay it with: ratatoskr replay {shlex.quote(str(path))}")
