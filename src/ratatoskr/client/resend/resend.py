"""`resend`: one turn again, changed, and how its reply differs from the first."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.diff.report import difference_lines
from ratatoskr.analysis.diff.tries import codes_in_turn, describe_recurrence, describe_try
from ratatoskr.analysis.diff.turns import ComparedTurn, reply_differences
from ratatoskr.client.capture import Capture
from ratatoskr.client.resend.sending import RecordedRequest
from ratatoskr.core import jsontext, units
from ratatoskr.core.credentials.requests import in_body
from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.textfile import editor_command, read_text
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn


def parse_edits(sets: list[str], inserts: list[str], drops: list[str]) -> list[JsonEdit]:
    """Every pointer is into the request as it was recorded, so the edits that move items come last, from the end."""

    def parsed(flag: str, given: str) -> tuple[str, Json]:
        pointer, equals, text = given.partition("=")
        try:
            return pointer, jsontext.loads(text)
        except ValueError:
            example = shlex.quote(f"{pointer}={jsontext.dumps(text)}") if equals else "/temperature=0"
            raise RatatoskrError(f"--{flag} takes POINTER=JSON, as in --{flag} {example}") from None

    def place(edit: JsonEdit) -> list[str]:
        return ["~" if step == "-" else step.zfill(12) for step in edit.pointer.split("/")]

    moving = [JsonEdit("drop", pointer) for pointer in dict.fromkeys(drops)]
    moving += [JsonEdit("insert", *parsed("insert", given)) for given in inserts]
    return [JsonEdit("set", *parsed("set", given)) for given in sets] + sorted(moving, key=place, reverse=True)


def repair_of(checker: Checker, turn: Turn) -> list[JsonEdit]:
    """The edits of the turn's gravest finding that knows any."""
    for report in checker.gravest_first(turn):
        if report.blame and report.blame.repair:
            return list(report.blame.repair)
    raise RatatoskrError(
        f"no finding in turn {turn.number} knows a repair; use --set, --drop or --edit to change the request yourself"
    )


def in_editor(body: Json) -> Json:
    editor = editor_command()
    with tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8", delete=False) as file:
        file.write(jsontext.dumps(body, indent=2))
    with cannot(f"run the editor {editor[0]}"):
        status = subprocess.run([*editor, file.name]).returncode
    try:
        changed = jsontext.loads(read_text(Path(file.name)))
    except ValueError as error:
        raise RatatoskrError(f"the edited request is not JSON ({error}); it is kept in {file.name}") from None
    os.unlink(file.name)
    if status:
        raise RatatoskrError(f"the editor exited with {status}, so nothing was sent")
    return changed


def resend(capture: Capture, request: RecordedRequest, body: Json, times: int) -> Timeline:
    request.check(body)
    if request.warning:
        capture.feedback.warn(request.warning)
    capture.feedback.say(f"sending {units.counted(times, 'request')} to {request.place}")
    given = [found.value for found in in_body(jsontext.dumps(body))]  # to be masked in our command line too
    writer = capture.open(request.url.netloc.decode(), None, [*request.secrets, *given])

    async def send_all() -> None:
        for _ in range(times):
            await request.send(writer, body)

    def show() -> None:
        capture.indexer.advance(0.004)
        capture.feedback.update(
            f"request {len(capture.indexer.timeline.turns)} of {times} · {writer.now() / 1e6:.1f} s"
        )

    return capture.run(send_all(), show)


def outcome_lines(checker: Checker, recorded: Turn, again: Timeline, out: Terminal) -> Iterator[str]:
    """How the first new reply differs from the recorded one, and how often each finding came."""
    first = ComparedTurn(checker.timeline, recorded)
    for title, side in [("recorded", first), *((f"try {t.number + 1}", ComparedTurn(again, t)) for t in again.turns)]:
        facts = [describe_try(side.timeline, side.turn)]
        facts += [error.message] if (error := side.turn.error.at(side.timeline.last)) else []
        yield f"{out.paint(f'{title}:'.ljust(9), bold=True)} {safe_line(' · '.join(facts), out.width - 10)}"
    if not again.turns:
        return
    differences = reply_differences(first, ComparedTurn(again, again.turns[0]))
    yield (
        f"the reply differs ({out.paint('- recorded', 'red')}, {out.paint('+ try 1', 'green')}):"
        if differences
        else "the reply is the same"
    )
    for difference in differences:
        yield from difference_lines(difference, out)
    yield from describe_recurrence(codes_in_turn(checker, recorded), again)
