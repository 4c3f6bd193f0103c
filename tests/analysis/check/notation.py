"""Turn the `example` of a finding into a recording.

Users read these examples in `check --explain`, with no key to the notation, so it has to explain itself.

    request                                  a POST to /v1/chat/completions. A method, a path and a body may follow
      header session-id: s1
      temperature: 3                         any field of the body, as JSON or as plain text
      tools: tide, wind
      user: When is high tide?               a message. The other roles are `system`, `developer` and `assistant`
      call c1: tide {"port": "Oban"}         the model's call, with its id
      result c1: At noon.
      (the conversation so far)              the messages of the latest request to a model, and its reply
    reply 400                                the status is otherwise 200. A body may follow
      header retry-after: 30
      assistant: At noon.                    also `call`, `reasoning`, `finish_reason`, `usage` and `error`
    data: {"tide": 1}                        any other line is sent as it stands. A blank line follows it, unless it is
                                             an `event:` or `id:` line
    (3 seconds pass)                         something that happens. `Recorder.happen` lists them

A line that is indented by four spaces or more continues the line before it. `<--` starts a remark for the reader.
«text × 400» stands for that text 400 times, and «0xf8» for raw bytes. Each record comes 10 ms after the one before.
"""

import json
import re
from contextlib import suppress

from ratatoskr.core.records import Chunk, Close, Exit, Frame, Gap, Note, Raised, Request, Response
from tests.support import SSE

GOOD_RUN, CHECKED_RUN = "(a run that worked)\n", "(the run that is checked)\n"
ROLES = ("system", "developer", "user", "assistant")
ENDINGS = {
    "the connection breaks": "cut",
    "the connection is refused": "error",
    "the client hangs up": "client-closed",
    "and so on": "client-closed",  # which is no fault, however little has come
    "the recorder is killed": "died",
    "the server ends the stream": "complete",
}


def runs_in(example):
    """Return the records of the run to check, and then those of the good run if there is one."""
    runs = example.removeprefix(GOOD_RUN).split(CHECKED_RUN)
    return [Recorder(run).records for run in reversed(runs)]


def blocks_in(example):
    """Yield each line that is not indented, with the lines beneath it."""
    example = re.sub(r"(?m)\s*<--.*", "", example)
    example = re.sub(r"\n {4,}", " ", example)
    for block in re.split(r"\n+(?=\S)", example.strip()):
        first, *rest = block.splitlines()
        yield first, [line.strip() for line in rest]


def to_bytes(text):
    def expand(match):
        if match[1].startswith(b"0x"):
            return bytes.fromhex(match[1][2:].decode())
        repeated, count = match[1].rsplit(" × ".encode(), 1)
        return repeated * int(count.replace(b",", b""))

    return re.sub("«(.*?)»".encode(), expand, text.encode())


def json_or_text(text):
    with suppress(ValueError):
        return json.loads(text)
    return text


class Fields:
    """The lines beneath a request or a reply."""

    def __init__(self, lines, conversation):
        self.headers, self.messages, self.others = [], [], {}
        for line in lines:
            name, _, text = line.partition(": ")
            match name.split():
                case ["(the", "conversation", "so", "far)"]:
                    self.messages += conversation
                case ["header", header]:
                    self.headers.append((header, text))
                case [role] if role in ROLES:
                    self.messages.append({"role": role, "content": json_or_text(text)})
                case ["call", call_id]:
                    tool, _, arguments = text.partition(" ")
                    call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": arguments}}
                    if not (self.messages and "tool_calls" in self.messages[-1]):
                        self.messages.append({"role": "assistant", "tool_calls": []})
                    self.messages[-1]["tool_calls"].append(call)
                case ["result", call_id]:
                    self.messages.append({"role": "tool", "tool_call_id": call_id, "content": json_or_text(text)})
                case ["tools"] if not text.startswith("["):
                    functions = ({"name": tool, "parameters": {"type": "object"}} for tool in text.split(", "))
                    self.others["tools"] = [{"type": "function", "function": function} for function in functions]
                case [field]:
                    self.others[field] = json_or_text(text)
                case _:
                    raise ValueError(f"the notation has no such line: {line}")

    def as_request(self):
        body = self.others | ({"messages": self.messages} if self.messages else {})
        return json.dumps(body, ensure_ascii=False) if body else ""

    def as_reply(self):
        if "error" in self.others:
            return json.dumps({"error": {"message": self.others["error"]}})
        if not self.messages:
            return ""
        (message,), others = self.messages, dict(self.others)
        if "reasoning" in others:
            message = message | {"reasoning_content": others.pop("reasoning")}
        reason = others.pop("finish_reason", "tool_calls" if "tool_calls" in message else "stop")
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return json.dumps({"object": "chat.completion", "choices": [choice], **others}, ensure_ascii=False)


class Recorder:
    def __init__(self, example):
        self.records, self.conversation = [], []
        self.now, self.step = 0, 10_000
        self.request = self.response = None
        self.is_open = self.is_undecoded = False
        if not example.startswith("request"):
            self.begin("POST", "/", "", [])
        for line, beneath in blocks_in(example):
            self.take(line, Fields(beneath, self.conversation))
        self.end("complete")

    def take(self, line, fields):
        if request := re.fullmatch(r"request(?: (GET|POST) (\S+) ?(.*))?", line):
            method, path, body = request.groups()
            self.begin(method or "POST", path or "/v1/chat/completions", body or fields.as_request(), fields.headers)
            self.conversation = fields.messages or self.conversation
        elif reply := re.fullmatch(r"reply ?(\d*) ?(.*)", line):
            self.begin_reply(int(reply[1] or 200), fields.headers)
            self.conversation = self.conversation + fields.messages
            if body := reply[2] or fields.as_reply():
                self.add_to_body(body)
        elif line.startswith("("):
            self.happen(line[1:-1])
        else:
            self.add_to_body(line)

    def happen(self, words):
        stream = self.request.stream
        if words in ENDINGS:
            self.end(ENDINGS[words], "connection refused" if "refused" in words else "")
        elif wait := re.fullmatch(r"(\d+) seconds pass", words):
            self.now += int(wait[1]) * 1_000_000
        elif words == "the rest arrives all at once":
            self.step = 0
        elif words == "no blank line":
            self.records[-1].data = self.records[-1].data.removesuffix(b"\n")
        elif words == "the body ends here":
            self.records[-1].data = self.records[-1].data.removesuffix(b"\n\n")
        elif words == "the body is not compressed":
            self.is_undecoded = True
        elif words == "it goes to a server that the command started":
            self.request.server_process = 1
        elif words == "it goes to the tool's server":
            self.request.tool = True
        elif words == "the disk is full for a moment":
            self.records.append(Gap(self.tick(), stream, 12, "No space left on device"))
        elif words == "the download passes the size limit":
            self.records.append(Gap(self.tick(), stream, 12, "a tool's body is stored only in part", by_limit=True))
        elif printed := re.fullmatch(r"the server prints on stdout: (.*)", words):
            self.records.append(Note(self.tick(), "not-json-rpc", printed[1]))
        elif closed := re.fullmatch(r"the server closes the WebSocket with code (\d+): (.*)", words):
            self.records.append(Note(self.tick(), "socket-closed", closed[2], data=int(closed[1])))
        elif words == "a client refuses the proxy's certificate":
            self.records.append(Note(self.tick(), "not-recorded", words))
        elif words.startswith("in the recording, "):
            self.records.append(Note(self.tick(), "miss", words, stream=stream))
        else:
            self.end("complete")
            self.records.append(self.in_the_program(words))

    def in_the_program(self, words):
        if caught := re.fullmatch(r"the function (\w+) raises (\w+): (.*), and the program catches it", words):
            return Raised(self.tick(), caught[2], caught[3], frames=[Frame("agent.py", 7, caught[1])], caught=True)
        if caught := re.fullmatch(r"the line `(.*)` raises (\w+): (.*), and the program catches it", words):
            return Raised(self.tick(), caught[2], caught[3], frames=[Frame("agent.py", 7, text=caught[1])], caught=True)
        if raised := re.fullmatch(r"(?:the program|a thread) raises (\w+): (.*)", words):
            return Raised(self.tick(), raised[1], raised[2])
        if ended := re.fullmatch(r"the program exits with status (\d+)", words):
            return Exit(self.tick(), int(ended[1]))
        if words == "Ctrl-C stops the program":
            return Exit(self.tick(), 130, stopped_by="SIGINT")
        raise ValueError(f"the notation has no such line: ({words})")

    def tick(self):
        self.now += self.step
        return self.now

    def begin(self, method, path, body, headers):
        self.end("complete")
        stream = self.request.stream + 1 if self.request else 0
        self.request = Request(self.tick(), stream, method, f"http://127.0.0.1:8000{path}", headers, to_bytes(body))
        if "last-event-id" in dict(headers):
            self.request.continues = stream - 1
        self.response, self.is_open = None, True
        self.records.append(self.request)

    def begin_reply(self, status, headers):
        self.response = Response(self.tick(), self.request.stream, status, "", headers)
        self.records.append(self.response)

    def add_to_body(self, line):
        if self.response is None:
            self.begin_reply(200, [])
        if "content-type" not in dict(self.response.headers):
            self.response.headers.append(("content-type", "application/json" if line.startswith("{") else SSE))
        data = to_bytes(line) + (b"\n" if line.startswith(("event:", "id:")) else b"\n\n")
        self.records.append(Chunk(self.tick(), self.request.stream, data, undecoded=self.is_undecoded))

    def end(self, how, reason=""):
        if self.is_open:
            self.records.append(Close(self.tick(), self.request.stream, how, reason))
            self.is_open = False
