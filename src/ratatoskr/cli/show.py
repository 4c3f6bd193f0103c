"""`show`, `context` and `events`: a recording as text and as JSON."""

import sys
from typing import Annotated

import typer

from ratatoskr.cli.console import ProgressLine, say, warn, working
from ratatoskr.cli.loading import loaded, open_reader
from ratatoskr.cli.options import AsJson, At, DialectName, File, ProfileName
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.printing import terminal
from ratatoskr.core.safetext import safe
from ratatoskr.share.export.terminal import RunPrinter
from ratatoskr.timeline.chooser import chooser_for
from ratatoskr.timeline.describe import PROFILE_HINT
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.opening import index_to_end, warn_of_losses
from ratatoskr.timeline.places import parse_place, resolve
from ratatoskr.timeline.timeline import Timeline


def show_command(
    file: File,
    at: At = None,
    as_json: AsJson = False,
    turn: Annotated[
        int | None, typer.Option("--turn", metavar="N", min=0, help="Include only this turn, counted from 0.")
    ] = None,
    thread: Annotated[
        int | None, typer.Option("--thread", metavar="N", min=0, help="Include only this thread, counted from 0.")
    ] = None,
    overview: Annotated[bool, typer.Option("--overview", help="Print one line for each thread and turn.")] = False,
    program: Annotated[
        bool, typer.Option("--program", help="Print the program's output, exceptions and exit status.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Do not shorten a long run on a terminal.")] = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Print the conversation, or an overview of the run.

    \b
    Examples:
      ratatoskr show last
      ratatoskr show agent.sse.zst --overview
      ratatoskr show chat.sse.zst --at 3.5s --json
    """
    parse_place(at or "end")
    with loaded(file, dialect, profile) as timeline:
        printer, out = RunPrinter(timeline, resolve(timeline, at or "end"), turn, thread), terminal()
        if as_json:
            with working("writing JSON"):
                document = jsontext.dumps(printer.as_json(), indent=2)
            print(document)
        elif program:
            out.write(printer.program())
        elif overview:
            out.write(printer.overview(out))
        else:
            out.write(printer.bounded(out) if sys.stdout.isatty() and not everything else printer.transcript())
        if not as_json and any(shown.wants_profile(timeline.last) for shown in timeline.turns):
            say(PROFILE_HINT)


def print_conversation(timeline: Timeline, at: str | None) -> None:
    terminal().write(RunPrinter(timeline, resolve(timeline, at or "end")).transcript())


def context_command(
    file: File,
    turn: Annotated[
        int | None,
        typer.Option(
            "--turn", metavar="N", min=0, help="The turn to show. [default: the last one whose request can be read]"
        ),
    ] = None,
    as_json: AsJson = False,
    everything: Annotated[bool, typer.Option("--all", "-a", help="List every part that was kept, too.")] = False,
    system: Annotated[bool, typer.Option("--system", help="Print only the system prompt, whole.")] = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Show what the model was given in a turn, and what changed.

    \b
    Examples:
      ratatoskr context last --turn 5
      ratatoskr context last --system > prompt.txt
      ratatoskr context last --turn 5 --json | jq '.elements[] | select(.state != "kept")'
    """
    from ratatoskr.share.export.terminal import context_table
    from ratatoskr.timeline.context import context_view
    from ratatoskr.timeline.system_prompts import whole_system_prompt

    if system and as_json:
        raise RatatoskrError("--system prints plain text; with --json alone, the prompt is in the key `text`")
    with loaded(file, dialect, profile) as timeline:
        last = next((later.number for later in reversed(timeline.turns) if later.request.is_parsed), 0)
        shown, out = timeline.turn_with_context(last if turn is None else turn), terminal()
        if as_json:
            print(jsontext.dumps(context_view(timeline, shown), indent=2))
        elif system:
            if not (prompt := whole_system_prompt(shown.request)):
                raise RatatoskrError(f"turn {shown.number} has no system prompt")
            out.write([safe(prompt)])
        else:
            out.write(context_table(timeline, shown, out, in_full=everything or not sys.stdout.isatty()))


def events_command(file: File, dialect: DialectName = None, profile: ProfileName = None) -> None:
    """Print every event as a line of JSON.

    \b
    Examples:
      ratatoskr events last
      ratatoskr events chat.sse | jq -r .data
    """
    from ratatoskr.timeline.events import watch_events

    with open_reader(file) as reader:
        indexer = Indexer(reader, chooser_for(reader.header, dialect, profile))
        watch_events(indexer, lambda event: print(jsontext.dumps(event)))
        with ProgressLine() as progress:
            # On a terminal, a progress line would land among the events.
            index_to_end(indexer, None if sys.stdout.isatty() else progress.bar)
        warn_of_losses(indexer.timeline, warn)
