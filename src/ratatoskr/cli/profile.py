"""`profile list`, `profile show` and `profile new`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.options import Force
from ratatoskr.core.safetext import safe

profile_command = typer.Typer(
    no_args_is_help=True,
    help="""List or print profiles, or write one from a recording.

    \b
    Examples:
      ratatoskr profile list
      ratatoskr profile show worldtree > mine.toml
      ratatoskr profile new --from last -o mine.toml
      ratatoskr live http://127.0.0.1:8000 --profile mine.toml
    """,
)


@profile_command.command("list")
def list_profiles() -> None:
    """List the built-in profiles."""
    from ratatoskr.core.printing import columns
    from ratatoskr.dialects.profiles.loading import sound_profiles
    from ratatoskr.dialects.profiles.registry import profile_names

    rows = [
        [each.name, f"${each.key_env}" if each.key_env else "", each.description]
        for each in sound_profiles(profile_names())
    ]
    print(*columns([["NAME", "KEY FROM", "SERVER"], *rows], "<<<"), sep="\n")


@profile_command.command("show")
def show_profile(
    name: Annotated[str, typer.Argument(metavar="NAME|PATH", help="A built-in profile, or a TOML file to check.")],
) -> None:
    """Check a profile and print its TOML."""
    from ratatoskr.dialects.profiles.loading import load_profile

    sys.stdout.write(safe(load_profile(name).source))


@profile_command.command("new")
def new_profile(
    file: Annotated[str, typer.Option("--from", metavar="FILE", help="A recording of the backend, or last, or -.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT.toml", help="Write it here. [default: stdout]")
    ] = None,
    force: Force = False,
) -> None:
    """Write a profile from a recording of a backend.

    A saved reply is enough to read others like it. To talk to the backend too, record a conversation through `proxy`:
    two turns, one of them with a tool call.

    \b
    Examples:
      ratatoskr proxy http://127.0.0.1:8000 -- python client.py {url}
      ratatoskr profile new --from last -o mine.toml
    """
    from ratatoskr.analysis.inference.drafting import UNSURE, draft_profile
    from ratatoskr.cli.console import say
    from ratatoskr.cli.export import write_text
    from ratatoskr.cli.loading import loaded
    from ratatoskr.core import units
    from ratatoskr.dialects.profiles.loading import key_variables, parse_profile

    with loaded(file) as timeline:
        source = draft_profile(timeline, output.stem if output else "backend")
        say(f"read {units.counted(len(timeline.turns), 'turn')} in {timeline.reader.name}")
    write_text([source], output, force)
    profile = parse_profile(source, "new.toml", str(output or "the new profile"))
    doubts = units.counted(source.count(UNSURE), "guess", "guesses")
    say(f"it can {'read and talk' if profile.turn else 'read, but not talk'}; {doubts} marked unsure")
    for variable in key_variables(profile):
        say(f"it takes a key from ${variable}")
    if output and profile.turn:
        say(f"try it with: ratatoskr conform URL --profile {shlex.quote(str(output))}")
