"""`resend` and `shrink`: one turn of a recording, sent again."""

import tempfile
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from ratatoskr.cli import sending as talking
from ratatoskr.cli.console import ProgressLine, command_line, say, warn
from ratatoskr.cli.options import File, Force, Output
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store

TurnNumber: TypeAlias = Annotated[int, typer.Option("--turn", metavar="N", min=0, help="The turn to send.")]
To: TypeAlias = Annotated[
    str | None, typer.Option("--to", metavar="URL", help="A server's base URL. [default: where it first went]")
]


def resend_command(
    file: File,
    turn: TurnNumber,
    to: To = None,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="POINTER=JSON", parser=talking.typed_text, help="Set a value. Repeatable."),
    ] = None,
    inserts: Annotated[
        list[str] | None,
        typer.Option(
            "--insert", metavar="POINTER=JSON", parser=talking.typed_text, help="Add an item before this one."
        ),
    ] = None,
    drops: Annotated[list[str] | None, typer.Option("--drop", metavar="POINTER", help="Leave a value out.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Make the repair that `check` found.")] = False,
    edit: Annotated[bool, typer.Option("--edit", help="Change the request in $EDITOR.")] = False,
    times: Annotated[int, typer.Option("--times", metavar="K", min=1, max=1000, help="Send it K times.")] = 1,
    headers: talking.HeaderLines = None,
    cacert: talking.CaCert = None,
    quiet: talking.Quiet = None,
    output: Output = None,
    force: Force = False,
) -> None:
    """Send one turn again, changed, and show how the reply differs. Exits as `record` does.

    \b
    Examples:
      ratatoskr resend last --turn 5 --repair
      ratatoskr resend last --turn 3 --set /temperature=0 --drop /tools/2
      ratatoskr resend last --turn 3 --to http://127.0.0.1:8080 --times 10
    """
    from ratatoskr.analysis.diff.turns import ComparedTurn
    from ratatoskr.cli.export import refuse_to_replace_source
    from ratatoskr.cli.loading import loaded
    from ratatoskr.client.resend.resend import in_editor, outcome_lines, parse_edits, repair_of, resend
    from ratatoskr.client.resend.sending import Resendable, SendOptions
    from ratatoskr.client.single import parse_headers
    from ratatoskr.core.pointer import edited
    from ratatoskr.core.printing import terminal

    edits, file = parse_edits(sets or [], inserts or [], drops or []), store.original_of(file, ["resend"])
    if output:
        refuse_to_replace_source(file, output)
    with loaded(file) as timeline, talking.capturing(output, force) as capture:
        chosen = timeline.turn_numbered(turn)
        edits = [*(repair_of(timeline, chosen) if repair else []), *edits]
        request = Resendable(timeline, chosen, SendOptions(to, parse_headers(headers or []), cacert, quiet))
        if request.body is None and (edits or edit):
            raise RatatoskrError(f"the request of turn {turn} is not JSON, so it can be sent only as it is")
        body = edited(request.body, edits)
        again, out = resend(capture, request, in_editor(body) if edit else body, times), terminal()
        out.write(outcome_lines(ComparedTurn(timeline, chosen), again, out))
        has_failed = any(each.status_at(again.last) in ("error", "cut") for each in again.turns)
    talking.say_where(capture.writer.path, capture.writer.loss)
    raise typer.Exit(capture.signal_code or int(has_failed))


def shrink_command(
    file: File,
    turn: TurnNumber,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="Where to write the smallest turn.")],
    to: To = None,
    until: Annotated[
        str | None, typer.Option("--until", metavar="CODE", help="Keep this finding. [default: the turn's own failure]")
    ] = None,
    budget: Annotated[int, typer.Option("--budget", metavar="K", min=1, help="Send at most K requests.")] = 100,
    headers: talking.HeaderLines = None,
    cacert: talking.CaCert = None,
    quiet: talking.Quiet = None,
    force: Force = False,
) -> None:
    """Cut a failing request down to the smallest that fails alike.

    It prints that request as a curl line, for a bug report.

    \b
    Examples:
      ratatoskr shrink last --turn 41 -o small.sse.zst
      ratatoskr shrink last --turn 7 --until tool-markup --budget 40 -o small.sse.zst
    """
    from ratatoskr.cli.check import known_codes
    from ratatoskr.cli.export import refuse_to_replace_source, write_text
    from ratatoskr.cli.loading import loaded, open_reader
    from ratatoskr.client.resend.sending import Resendable, SendOptions
    from ratatoskr.client.resend.shrink import Shrinker, failure_of
    from ratatoskr.client.single import parse_headers
    from ratatoskr.share.export.curl import curl
    from ratatoskr.share.export.writing import save_copy

    known_codes([until] if until else [], "--until")
    file = store.original_of(file, ["resend", "shrink"])
    refuse_to_replace_source(file, output)
    store.check_free(output, force=force)
    with loaded(file) as timeline, tempfile.TemporaryDirectory() as folder:
        chosen = timeline.turn_numbered(turn)
        request = Resendable(timeline, chosen, SendOptions(to, parse_headers(headers or []), cacert, quiet))
        with ProgressLine() as progress:
            shrinker = Shrinker(request, Path(folder), budget, progress, command_line())
            shrinker.run(failure_of(timeline, chosen), until)
        with open_reader(str(shrinker.best)) as reader:
            save_copy(reader, None, output, warn, force=force)
    store.remember_as_last(output)
    if shrinker.stopped:
        warn(f"it may shrink further: {shrinker.stopped}")
    before, after = (units.size(len(jsontext.dumps(each, compact=True))) for each in (request.body, shrinker.body))
    say(f"{before} → {after} in {units.counted(shrinker.sent, 'request')}; wrote {output}")
    with loaded(str(output)) as smallest:
        write_text(curl(smallest, smallest.turns, warn), None, force)
