"""`profile list` and `profile show`."""

import sys
from typing import Annotated

import typer

from ratatoskr.safetext import safe

profile_command = typer.Typer(
    no_args_is_help=True,
    help="""List the built-in profiles, or print one to copy and edit.

    \b
    Examples:
      ratatoskr profile list
      ratatoskr profile show worldtree > mine.toml
      ratatoskr live http://127.0.0.1:8000 --profile mine.toml
    """,
)


@profile_command.command("list")
def list_profiles() -> None:
    """List the built-in profiles."""
    from ratatoskr.printing import columns
    from ratatoskr.profiles.loading import sound_profiles
    from ratatoskr.profiles.registry import profile_names

    rows = [[each.name, f"${each.key_env}", each.description] for each in sound_profiles(profile_names())]
    print(*columns([["NAME", "KEY FROM", "SERVER"], *rows], "<<<"), sep="\n")


@profile_command.command("show")
def show_profile(
    name: Annotated[str, typer.Argument(metavar="NAME|PATH", help="A built-in profile, or a TOML file to check.")],
) -> None:
    """Check a profile and print its TOML."""
    from ratatoskr.profiles.loading import load_profile

    sys.stdout.write(safe(load_profile(name).source))
