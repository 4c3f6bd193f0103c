"""`show` and `events`: a recording as text and as JSON."""

import sys

from ratatoskr import jsontext
from ratatoskr.cli.loading import index_all, loaded, open_indexer, open_reader, warn_of_losses
from ratatoskr.cli.options import AsJson, At, DialectName, File, ProfileName
from ratatoskr.export.text import transcript
from ratatoskr.timeline.places import parse_place, resolve
from ratatoskr.timeline.timeline import Timeline


def show_command(
    file: File, at: At = None, as_json: AsJson = False, dialect: DialectName = None, profile: ProfileName = None
) -> None:
    """Print the assembled conversation.

    \b
    Examples:
      ratatoskr show last
      ratatoskr show chat.sse.zst --at 3.5s --json
    """
    parse_place(at or "end")
    with loaded(file, dialect, profile) as timeline:
        print_conversation(timeline, at, as_json=as_json)


def print_conversation(timeline: Timeline, at: str | None, *, as_json: bool = False) -> None:
    position = resolve(timeline, at or "end")
    if as_json:
        print(jsontext.dumps({"turns": timeline.view(position)}, indent=2))
    else:
        sys.stdout.writelines(f"{line}\n" for line in transcript(timeline, position))


def events_command(file: File, dialect: DialectName = None, profile: ProfileName = None) -> None:
    """Print every event as a line of JSON.

    \b
    Examples:
      ratatoskr events last
      ratatoskr events chat.sse | jq -r .data
    """
    from ratatoskr.timeline.events import watch_events

    with open_reader(file) as reader:
        indexer = open_indexer(reader, dialect, profile)
        watch_events(indexer, lambda event: print(jsontext.dumps(event)))
        if sys.stdout.isatty():  # a progress line would land among the events
            indexer.advance()
        index_all(indexer)
        warn_of_losses(indexer.timeline)
