"""Send a turn again from the dashboard.

The `resend` command does the sending, in a process of its own, so the dashboard needs no HTTP library and its keys go
on answering. The command makes a recording, and the new reply is read from that, as everything else on screen is.
"""

import asyncio
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from msgspec import Struct

from ratatoskr.analysis.diff.tries import describe_recurrence, describe_try, reply_in_words
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.safetext import escape_in_json
from ratatoskr.recording.importers.sources import require_traffic
from ratatoskr.timeline.opening import open_timeline
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

# Flags that read or write a file of their choice are left out, because under `web` a visitor types them.
_SWITCHES = ("--repair", "--edit")
_WITH_A_VALUE = ("--set", "--insert", "--drop", "--times", "--to", "-H", "--header", "--timeout", "--cacert")
_RECORDED_TO, _ONLY_PROGRESS = "recorded to ", ("sending ", "replay it with: ")  # how lines of its stderr start
_LARGEST_EDITED = 500_000  # bytes


class Try(Struct, frozen=True):
    status: str
    summary: str


class Outcome(Struct, frozen=True, kw_only=True):
    tries: list[Try] = []
    reply: str = ""  # of the first try
    recurrence: list[str] = []
    remarks: list[str] = []  # the command's warnings and errors
    file: str = ""


def parse_flags(typed: str) -> list[str]:
    """Return the flags as the command takes them, each joined to its value."""
    try:
        words = iter(shlex.split(typed))
    except ValueError as error:
        raise RatatoskrError(f"the flags cannot be read: {str(error).lower()}") from None
    flags = []
    for word in words:
        name, equals, value = word.partition("=")
        if word in _SWITCHES:
            flags.append(word)
        elif name not in _WITH_A_VALUE:
            raise RatatoskrError(f"{name} is not one of {' '.join([*_SWITCHES, *_WITH_A_VALUE])}")
        elif value := value if equals else next(words, ""):
            flags.append(f"{'--header' if name == '-H' else name}={value}")
        else:
            raise RatatoskrError(f"{name} needs a value")
    return flags


def file_to_resend_from(timeline: Timeline) -> Path:
    require_traffic(timeline.reader, "sent again")
    file = Path(timeline.reader.name)
    if not file.is_file():
        raise RatatoskrError("resend needs a file, and this recording came from a pipe; save it to a file first")
    return file.absolute()


def body_to_edit(turn: Turn) -> str:
    """Return the request as indented JSON, as it would be sent."""
    request = turn.request
    if request.size > _LARGEST_EDITED:
        raise RatatoskrError(f"a request of {units.size(request.size)} is too large to edit here; use --set or --drop")
    if (body := jsontext.loads_or(request.body())) is None:
        raise RatatoskrError(
            f"the request of turn {turn.number} is not JSON, so it can be sent only as it is; empty the box to send it"
        )
    if request.record.socket is not None and request.dialect.as_post:
        body = request.dialect.as_post(body)
    return escape_in_json(jsontext.dumps(body, indent=2))


async def send_again(file: Path, turn: Turn, flags: list[str], body: str | None, recorded_codes: set[str]) -> Outcome:
    """Run the command to its end. If this is cancelled, the command is stopped, and closes its recording."""
    arguments = ["resend", str(file), "--turn", str(turn.number), *flags, *([] if body is None else ["--data", "@-"])]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "ratatoskr", *arguments, stdin=PIPE, stdout=DEVNULL, stderr=PIPE
    )
    try:
        _, said = await process.communicate((body or "").encode())
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()
        raise
    lines = [line for line in said.decode("utf-8", "replace").splitlines() if line.strip()]
    made = next((line.removeprefix(_RECORDED_TO) for line in lines if line.startswith(_RECORDED_TO)), None)
    remarks = [
        line.removeprefix("ratatoskr: ") for line in lines if not line.startswith((_RECORDED_TO, *_ONLY_PROGRESS))
    ]
    if made is None:
        return Outcome(remarks=remarks or [f"resend stopped with status {process.returncode}"])
    return await asyncio.to_thread(_read_outcome, made, recorded_codes, remarks)


def _read_outcome(file: str, recorded_codes: set[str], remarks: list[str]) -> Outcome:
    with open_timeline(file) as again:
        return Outcome(
            tries=[Try(turn.status_at(again.last), describe_try(again, turn)) for turn in again.turns],
            reply=reply_in_words(again, again.turns[0]) if again.turns else "",
            recurrence=list(describe_recurrence(recorded_codes, again)),
            remarks=remarks,
            file=file,
        )
