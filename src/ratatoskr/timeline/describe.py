"""Entries in a few words, the same on the screen and in print. The text is not yet sanitised."""

from ratatoskr.core import units
from ratatoskr.core.records import Close, Exit, Gap, Output, Raised, Request, Response, Sent
from ratatoskr.core.records import describe_close as describe_close
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.timeline.timeline import EntryRecord, Timeline
from ratatoskr.timeline.turn import Turn

_SHOWN_OF_A_MESSAGE = 4096

PROFILE_HINT = "no dialect knows these events; `ratatoskr profile new --from FILE` writes a profile that reads them"


def describe_request(request: Request) -> str:
    return f"{request.method} {request.url}" if request.method else "request not recorded"


def describe_response(response: Response) -> str:
    return f"{response.version} {response.status} {response.reason}".rstrip()


def describe_gap(gap: Gap) -> str:
    return gap.reason if gap.stream is None else f"{gap.size:,} bytes of stream {gap.stream} are lost: {gap.reason}"


def describe_tokens(tokens: Tokens) -> str:
    sides = [(tokens.input, "in"), (tokens.output, "out")]
    return ", ".join(f"{count:,} {side}" for count, side in sides if count is not None)


def describe_exit(ending: Exit) -> str:
    return f"was killed by {ending.signal}" if ending.signal else f"exited with status {ending.status}"


def describe_exception(raised: Raised) -> str:
    return ": ".join(filter(None, [raised.type, raised.message]))


def describe_output(output: Output) -> str:
    return f"… {units.size(output.skipped)} of output left out …\n{output.text}" if output.skipped else output.text


def describe_record(record: EntryRecord) -> str:
    match record:
        case Output():
            return describe_output(record)
        case Raised():
            return record.traceback or describe_exception(record)
        case Exit():
            return f"the program {describe_exit(record)}"
        case Request():
            return describe_request(record)
        case Response():
            return describe_response(record)
        case Close():
            return describe_close(record)
        case Gap():
            return describe_gap(record)
        case Sent():
            is_text = not record.binary or record.data.startswith(b"{")
            return (
                record.data[:_SHOWN_OF_A_MESSAGE].decode("utf-8", "replace").strip()
                if is_text
                else units.size(len(record.data))
            )
    return record.text


def turn_summary(timeline: Timeline, turn: Turn, position: int) -> list[str]:
    """What follows a turn's status: how it finished, and how much it held."""
    streams = turn.streams_at(position)
    facts = []
    close, response = streams[-1].close_at(position), streams[-1].response_at(position)
    if response and turn.is_plain_http(position) and not turn.error.at(position):
        facts.append(f"{response.status} {response.reason}".rstrip())
    if close and turn.status_at(position) in ("cut", "cancelled") and not turn.is_over(position):
        facts.append("no terminal event" if close.how in ("complete", "unknown") else describe_close(close))
    if finish := turn.finish.at(position):
        facts.append(finish)
    if count := turn.event_count(position):
        facts.append(units.counted(count, "event"))
    if repeats := turn.repeat_count(position):
        facts.append(f"{repeats:,} repeated and left out")
    if len(streams) > 1:
        facts.append(units.counted(len(streams) - 1, "resume"))
    if usage := describe_tokens(turn.tokens_at(position)):
        facts.append(usage if turn.is_paid_for(position) else f"{usage}, not counted again")
    if (source := turn.first_stream.source) and source[0] <= position:
        facts.append(source[1])
    start = timeline.time(turn.position)
    if close and close.t is not None and start is not None:
        facts.append(units.duration(close.t - start))
    return facts
