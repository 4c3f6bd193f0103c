"""Every finding fires on its example in examples.toml.

An example is the transcript of a recording. Each line is one of these, and comes 10 ms after the line before it:

    > POST /path {"a": 1}   a new request, with its body. An example with no such line has one request with no body
    > name: value           a header of the request. `last-event-id` makes it a resume of the request before
    < 400                   the status, which is otherwise 200
    < name: value           a header of the response. The content type is otherwise JSON or SSE, to suit the body
    data: {"a": 1}          an event, or a whole JSON body. A blank line follows it, unless it ends with …
    | data: {"a": 1}        another line of the same event
    ! wait 3                three seconds pass
    ! at once               no time passes between the lines that follow
    ! cut                   how the stream ends, if it is not complete: cut, client-closed, died, or error and a reason
    ! note KIND 7: text     a note of the recorder's, with an optional number
    ! caught FUNCTION TYPE: text    the program caught an exception that was raised in this function
    ! gap REASON            the recorder lost bytes here
    ! limit REASON          the recorder left the rest of the body out on purpose
    ! raise Type: message   the program has an uncaught exception
    ! exit 1 SIGINT         the program ends, with the signal that asked it to stop if there was one
    ! own server            the request went to a server that the command started
    ! tool                  the request went to a host that is not a model's
    ! good run              the lines that follow are another recording, which is given to `--against`
    ! undecoded             the recorder could not decode the body

Within a line, «text × 400» stands for that text 400 times, and «0xf8» for raw bytes.
"""

import re
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

from ratatoskr.analysis.check.catalogue import catalogue
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.records import Chunk, Close, Exit, Frame, Gap, Note, Raised, Request, Response
from ratatoskr.timeline.indexer import index
from tests.analysis.check.support import opened
from tests.support import SSE

EXAMPLES = tomllib.loads(Path(__file__).with_name("examples.toml").read_text("utf-8"))

# An example shows its own finding and no other, except for those that always come with it.
REFUSALS = "context-overflow field-changed futile-retry malformed-request refused-change refused-part"
REFUSALS += " result-misplaced retry-storm session-lost stale-reference"
COMPANIONS = {code: {"http-error"} for code in REFUSALS.split()} | {"idle-timeout": {"connection-lost"}}
COMPANIONS["done-twice"] = {"request-failed"}


def to_bytes(line):
    def expand(match):
        if match[1].startswith(b"0x"):
            return bytes.fromhex(match[1][2:].decode())
        text, count = match[1].rsplit(" × ".encode(), 1)
        return text * int(count)

    return re.sub("«(.*?)»".encode(), expand, line.encode())


class Transcript:
    """Turns the lines of an example into records."""

    def __init__(self, example):
        self.records = []
        self.now, self.step = 0, 10_000
        self.request = self.response = None
        self.is_open = self.is_undecoded = False
        if not example.startswith("> "):
            self.begin("POST", "/")
        for line in example.replace("\n| ", "\0").splitlines():
            self.take(line.replace("\0", "\n"))
        self.end("complete")

    def take(self, line):
        match line.split(" ", 3):
            case [">", "GET" | "POST" as method, path, *body]:
                self.end("complete")
                self.begin(method, path, *body)
            case [">", name, value]:
                self.request.headers.append((name.removesuffix(":"), value))
                if name == "last-event-id:":
                    self.request.continues = self.request.stream - 1
            case ["<", status]:
                self.head().status = int(status)
            case ["<", name, value]:
                self.head().headers.append((name.removesuffix(":"), value))
            case ["!", "wait", seconds]:
                self.now += int(seconds) * 1_000_000
            case ["!", "at", "once"]:
                self.step = 0
            case ["!", "caught", function, exception]:
                self.end("complete")
                kind, message = exception.split(": ", 1)
                self.records.append(
                    Raised(self.tick(), kind, message, frames=[Frame("a.py", 7, function)], caught=True)
                )
            case ["!", "own", "server"]:
                self.request.server_process = 1
            case ["!", "tool"]:
                self.request.tool = True
            case ["!", "undecoded"]:
                self.is_undecoded = True
            case ["!", "note", *_]:
                kind, number, text = re.fullmatch(r"! note ([a-z-]+) ?(\d*): (.*)", line).groups()
                stream = self.request.stream if kind == "miss" else None
                self.records.append(Note(self.tick(), kind, text, stream=stream, data=int(number) if number else None))
            case ["!", "gap" | "limit" as cause, *reason]:
                self.records.append(
                    Gap(self.tick(), self.request.stream, 12, " ".join(reason), by_limit=cause == "limit")
                )
            case ["!", "raise", kind, message]:
                self.end("complete")
                self.records.append(Raised(self.tick(), kind.removesuffix(":"), message))
            case ["!", "exit", status, *stopped_by]:
                self.end("complete")
                self.records.append(Exit(self.tick(), int(status), stopped_by="".join(stopped_by)))
            case ["!", how, *reason]:
                self.end(how, " ".join(reason))
            case _:
                self.add_to_body(line)

    def tick(self):
        self.now += self.step
        return self.now

    def begin(self, method, path, body=""):
        stream = self.request.stream + 1 if self.request else 0
        self.request = Request(self.tick(), stream, method, f"http://127.0.0.1:8000{path}", [], to_bytes(body))
        self.response, self.is_open = None, True
        self.records.append(self.request)

    def head(self):
        if self.response is None:
            self.response = Response(self.tick(), self.request.stream, 200, "", [])
            self.records.append(self.response)
        return self.response

    def add_to_body(self, line):
        headers = self.head().headers
        if "content-type" not in dict(headers):
            headers.append(("content-type", "application/json" if line.startswith("{") else SSE))
        data = to_bytes(line.removesuffix("…") if line.endswith("…") else f"{line}\n\n")
        self.records.append(Chunk(self.tick(), self.request.stream, data, undecoded=self.is_undecoded))

    def end(self, how, reason=""):
        if self.is_open:
            self.records.append(Close(self.tick(), self.request.stream, how, reason))
            self.is_open = False


def test_every_code_has_an_example():
    assert EXAMPLES.keys() == catalogue().keys()


@pytest.mark.parametrize("code", EXAMPLES)
def test_a_finding_fires_on_its_example(code):
    with ExitStack() as files:
        runs = (opened(Transcript(run).records, origin="record") for run in EXAMPLES[code].split("! good run\n"))
        timeline, *good = (index(files.enter_context(run)) for run in runs)
        found = Checker(timeline, against=good).reports(timeline.last)
    assert {finding.code for finding in found} == {code} | COMPANIONS.get(code, set()), [f.message for f in found]
