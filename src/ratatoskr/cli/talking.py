"""What `live` and `record` share: the options for reaching a server, and the closing summary."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from ratatoskr import units
from ratatoskr.cli.console import say, warn
from ratatoskr.errors import RatatoskrError

if TYPE_CHECKING:
    from ratatoskr.client.backend import Backend
    from ratatoskr.recording.writer import Writer
    from ratatoskr.timeline.timeline import Timeline

HeaderLines: TypeAlias = Annotated[
    list[str] | None, typer.Option("-H", "--header", metavar="'NAME: VALUE'", help="Send this header. Repeatable.")
]
Model: TypeAlias = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="The model or persona. [default: the first that the server lists]"),
]
Session: TypeAlias = Annotated[
    str | None, typer.Option("--session", metavar="ID", help="Reopen this server session instead of starting one.")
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

_MOST_NOTES = 8


def find_server(
    url: str,
    profile: str | None,
    header_lines: list[str] | None = None,
    cacert: Path | None = None,
    quiet: float | None = None,
    session: str | None = None,
) -> "Backend":
    """The server at `url`, with the profile that was named or else the built-in one that fits it."""
    from ratatoskr.client.backend import Backend, parse_url
    from ratatoskr.client.guessing import guess_profile
    from ratatoskr.client.single import parse_headers
    from ratatoskr.net.loopback import is_loopback
    from ratatoskr.profiles.loading import load_profile

    headers, host, send_key = parse_headers(header_lines or []), parse_url(url).host, True
    if profile:
        chosen = load_profile(profile)
    else:
        chosen, why = guess_profile(url, headers, cacert)
        say(f"using the {chosen.name} profile, as {why}; --profile picks another")
        send_key = is_loopback(host) or host in chosen.hosts  # a guess must not hand one vendor's key to another
        if not send_key and os.environ.get(chosen.key_env):
            say(f"${chosen.key_env} is not sent to {host} unless you pass --profile {chosen.name}")
    uses_session = any("session" in route.placeholders for route in chosen.routes().values())
    if session and not uses_session and "{session}" not in "".join(chosen.headers.values()):
        raise RatatoskrError(f"--session does not apply: {chosen.location} has no server sessions")
    return Backend(url, chosen, headers=headers, cacert=cacert, quiet=quiet, send_key=send_key)


def open_writer(server: "Backend", output: Path | None, force: bool, origin: str = "live") -> "Writer":
    from ratatoskr.profiles.reading import header_for
    from ratatoskr.recording import store
    from ratatoskr.recording.writer import Writer

    header = header_for(server.profile, origin, command_line())
    label = "demo" if origin == "synthetic" else server.label
    writer = Writer(output, header, force=force, label=label, secrets=server.secrets)
    store.remember_as_last(writer.path)
    return writer


def command_line() -> list[str]:
    return ["ratatoskr", *sys.argv[1:]]


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGHUP instead of dying, so that the file is always closed and packed."""
    received: list[int] = []
    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    before = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in numbers
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN  # nohup ignores SIGHUP
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def report(timeline: "Timeline") -> bool:
    """Say how each turn ended, and what else went wrong. Returns whether every turn went well."""
    from ratatoskr.recording.records import Note, header_value
    from ratatoskr.timeline.describe import turn_summary

    notes = [note for _, note in timeline.notes if isinstance(note, Note) and note.level != "info"]
    lines = list(dict.fromkeys(f"{note.channel}: {note.text}" if note.channel else note.text for note in notes))
    for line in lines[:_MOST_NOTES]:
        warn(line)
    if len(lines) > _MOST_NOTES:
        warn(f"and {len(lines) - _MOST_NOTES} more; `replay` shows each in its place")
    last = timeline.last
    for turn in timeline.turns:
        facts = [turn.status_at(last), turn.dialect_name(last), *turn_summary(timeline, turn, last)]
        say(f"turn {turn.number}: {' · '.join(filter(None, facts))}")
        if error := turn.error.at(last):
            say(f"  {' '.join(error.message.split())[:300]}")
        if (head := turn.streams[0].response) and head.status // 100 == 3:
            say(f"  redirects are not followed; this one points to {header_value(head.headers, 'location')}")
    is_bad = any(turn.status_at(last) in ("error", "cut") for turn in timeline.turns)
    return not is_bad and not any(note.level == "error" for note in notes)


def say_where(writer: "Writer") -> None:
    """The last words of a command. Raises RatatoskrError if the recording is not whole."""
    if writer.trouble and not writer.lost_bytes:
        raise RatatoskrError(writer.trouble)
    if writer.lost_bytes:
        why = writer.trouble.partition(". The stream")[0] if writer.trouble else "the disk failed for a while"
        raise RatatoskrError(f"{writer.path} lacks {units.counted(writer.lost_bytes, 'byte')} that came: {why}")
    say(f"recorded to {writer.path}")
    say(f"replay it with: ratatoskr replay {shlex.quote(str(writer.path))}")
