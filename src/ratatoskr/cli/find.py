"""`find` and `mcp`: every known recording, for a person and for a coding agent."""

from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.console import ProgressLine, say, warn
from ratatoskr.cli.options import AsJson
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import missing_extra
from ratatoskr.core.printing import terminal
from ratatoskr.recording import store

_SHOWN, _MOST_WARNINGS = 20, 3


def find_command(
    words: Annotated[list[str] | None, typer.Argument(metavar="TEXT", help="Matched as typed, in any case.")] = None,
    code: Annotated[str | None, typer.Option("--code", metavar="CODE", help="Turns with this finding.")] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="NAME", help="Part of the model's name.")] = None,
    host: Annotated[str | None, typer.Option("--host", metavar="HOST", help="Part of the host and port.")] = None,
    since: Annotated[
        str | None, typer.Option("--since", metavar="WHEN", help="A date (2026-01-31), a time, or an age (3h, 2d).")
    ] = None,
    until: Annotated[str | None, typer.Option("--until", metavar="WHEN", help="Likewise; a day is included.")] = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help=f"Every match, not just the last {_SHOWN}.")] = False,
    as_json: AsJson = False,
) -> None:
    """Search all recordings: prompts, replies, calls and findings.

    \b
    Examples:
      ratatoskr find 'low tide'
      ratatoskr find --code stall --host api.openai.com --since 2d
    """
    from ratatoskr.share.library.search import Wanted, find, match_lines

    wanted, files = Wanted(" ".join(words or []), code, model, host, since, until), store.known_with_status()
    with ProgressLine() as progress:
        result = find(files, wanted, None if everything or as_json else _SHOWN, progress.bar)
    if code and not result.total:
        from ratatoskr.analysis.check.catalogue import require_known

        require_known(code, "--code")
    for row in result.unreadable[:_MOST_WARNINGS]:
        warn(f"not searched: {row.error}")
    if as_json:
        print(jsontext.dumps({"matches": result.matches}, indent=2))
        return
    (out := terminal()).write(match_lines(result.matches, wanted.text, out))
    rest = f"; these are the last {_SHOWN}, and --all lists the rest" * (len(result.matches) < result.total)
    searched = units.counted(len(files) - len(result.unreadable), "recording")
    say(f"{units.counted(result.total, 'match', 'matches')} in {searched}{rest}")


def mcp_command(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FOLDER", exists=True, file_okay=False, help="Also offer the recordings in these folders."
        ),
    ] = None,
) -> None:
    """Serve recordings to a coding agent, read-only, over MCP.

    \b
    Examples:
      claude mcp add ratatoskr -- ratatoskr mcp tests/snapshots
    """
    try:
        from ratatoskr.cli.mcp_server.server import build_server
    except ModuleNotFoundError as error:
        raise missing_extra("`mcp`", "mcp", error) from None

    build_server(folders or []).run()
