"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

File: TypeAlias = Annotated[
    str,
    typer.Argument(metavar="FILE", help="A recording, `last` for the newest, `-` for stdin, or another tool's file."),
]
At: TypeAlias = Annotated[
    str | None, typer.Option("--at", metavar="POS", help="Go to this event (120), time (3.5s) or turn (turn:2).")
]
DialectName: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--dialect", metavar="NAME", help="Read replies in this API's format, such as openai-chat. [default: detected]"
    ),
]
ProfileName: TypeAlias = Annotated[
    str | None,
    typer.Option(
        "--profile",
        metavar="NAME|PATH",
        help="The profile that describes the server's API: a built-in name or a TOML file.",
    ),
]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Raw: TypeAlias = Annotated[bool, typer.Option("--raw", help="Show text as it came, without Markdown.")]
Output: TypeAlias = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="FILE", help="Where to record. [default: the recordings directory]"),
]
Force: TypeAlias = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
Port: TypeAlias = Annotated[
    int, typer.Option("--port", metavar="N", min=0, max=65535, help="The port to listen on; 0 picks one.")
]
Bind: TypeAlias = Annotated[str, typer.Option("--bind", metavar="ADDRESS", help="The address to listen on.")]
AllowHost: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host", metavar="NAME", help="Let clients reach this server by this host name too. Repeatable."
    ),
]
IgnoredPointers: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore", metavar="POINTER", help="Let this part of each request differ, as in /messages/*/name. Repeatable."
    ),
]


def typed_text(argument: str) -> str:
    """Prepare an argument to be sent to a server. Bytes that the locale could not decode are read as UTF-8."""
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
    Path | None,
    typer.Option(
        "--server-log",
        metavar="PATH",
        dir_okay=False,
        help="Also record the lines that the server adds to this log file.",
    ),
]
CaCert: TypeAlias = Annotated[
    Path | None, typer.Option("--cacert", metavar="FILE", help="Also trust the CA certificates in this PEM file.")
]
IdleTimeout: TypeAlias = Annotated[
    float | None,
    typer.Option(
        "--timeout",
        metavar="SECONDS",
        min=0.001,
        help="Give up if the server is silent for this long. [default: never]",
    ),
]
