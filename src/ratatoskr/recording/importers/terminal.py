"""Find the response in text copied from a terminal: prompts, code fences and curl's own messages lie around it."""

import re
from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.wire.sse import BOM
from ratatoskr.recording.importers.recognise import SSE_LINE, STATUS_LINE, kind_of

_PROMPT = re.compile(r"(?!# |<)(?P<prompt>[^\"{]{0,160}?[$%#>❯➜λ›»]) {1,2}[\w./\\&].*")
_CURL = re.compile(r"(?:^|[\s>/\\])curl(?:\.exe)?\s")
_QUOTES_CLOSED = re.compile(r"""(?:[^'"\\]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+")*+""", re.DOTALL)
_HEREDOC = re.compile(r"<<-?\s*['\"]?(\w+)")
_NOISE = re.compile(
    rb"\s*\Z|```[\w-]*\s*\Z|\* |[{}] \[\d+ bytes data\]|Note: |Warning: Binary|Script started"
    rb"| *% Total +%| *Dload +Upload"
)
_METER_TITLE = re.compile(rb"^ +% Total +% Received", re.MULTILINE)
_METER = re.compile(rb"\r[ \d]{2}\d [-\d .:kMGTPdh]{74}(?:\n(?=\* |curl: |\Z))?")
_LONGEST_METER = 100
_CURL_MESSAGE = re.compile(
    rb"(?:curl: \((?P<code>\d+)\) (?P<error>[^\n\"]*)|\* (?:Connection #\d|Closing conn|transfer closed)[^\n\"]*)\n?\Z"
)
_END_OF_A_PASTE = re.compile(rb"(?<=\n)(?:```|\^C)\s*\Z")
_MOST_TITLE_LINES, _LONGEST_COMMAND = 10, 400
_TAIL_BYTES = 2048


class TerminalPrefix(Struct):
    """This is what a terminal printed above the response."""

    size: int = 0
    prompt: bytes = b""
    request: list[bytes] = []  # the lines that `curl -v` marks with >
    head: bytes = b""  # and those it marks with <
    titles: int = 0  # lines that are nothing known


def has_meter(start: bytes) -> bool:
    return bool(_METER_TITLE.search(start))


def without_meter(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Return the blocks without curl's progress meter, which `2>&1` puts in the middle of the body."""
    held = b""
    for block in blocks:
        data = held + block
        cut = data.find(b"\r", max(len(data) - _LONGEST_METER, 0))
        data, held = (data[:cut], data[cut:]) if cut >= 0 else (data, b"")
        yield _METER.sub(b"", data)
    yield _METER.sub(b"", held)


def find_prefix(start: bytes) -> TerminalPrefix:
    prefix = TerminalPrefix()
    lines = re.findall(rb"[^\n]*\n|[^\n]+", start.removeprefix(BOM))
    at = 0
    while at < len(lines):
        line = lines[at]
        if line[:2] in (b"> ", b"< ") and (prefix.request or prefix.head or b"HTTP/" in line):
            _keep_verbose_line(line, prefix)
            is_printed_twice = line.startswith(b"<") and lines[at + 1 : at + 2] == [line[2:]]  # by -v and by -i
            at += 2 if is_printed_twice else 1
        elif _NOISE.match(line):
            at += 1
        elif taken := _command_lines(lines[at : at + _LONGEST_COMMAND], prefix):
            at += taken
        else:
            break
    if STATUS_LINE.match(b"".join(lines[at : at + 1])):  # -i printed the heads again
        prefix.head = b""
    if not prefix.head and kind_of(b"".join(lines[at:])) in (None, "body"):
        prefix.titles = _title_lines(lines[at:])
    above = b"".join(lines[: at + prefix.titles])
    if above.strip() and (prefix.head or kind_of(b"".join(lines[at + prefix.titles :]))):
        prefix.size = len(above) + (len(BOM) if start.startswith(BOM) else 0)
        return prefix
    return TerminalPrefix()


def _keep_verbose_line(line: bytes, prefix: TerminalPrefix) -> None:
    """Keep a line that `curl -v` marks as sent (`> `) or received (`< `)."""
    if line.startswith(b">"):
        if b" HTTP/" in line:  # a new request, as after a redirect
            prefix.request = []
        prefix.request.append(line[2:].strip())
        return
    is_head_open = prefix.head and not prefix.head.endswith((b"\n\r\n", b"\n\n"))
    if line.startswith(b"< HTTP/") and is_head_open:
        prefix.head += b"\r\n"  # curl shows no blank line after a 100
    prefix.head += line[2:]


class TerminalSuffix:
    """Takes what the terminal added off the end of the text. `error` is curl's, with its exit code."""

    def __init__(self, prefix: TerminalPrefix) -> None:
        self.error: tuple[int, str] | None = None
        self._prompt, self._is_pasted = prefix.prompt, prefix.size > 0

    def removed_from(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        held = b""
        for block in blocks:
            if len(block) >= _TAIL_BYTES:
                yield held
                held = block
            else:
                yield held[:-_TAIL_BYTES]
                held = held[-_TAIL_BYTES:] + block
        yield held[:-_TAIL_BYTES] + self._trimmed(held[-_TAIL_BYTES:])

    def _trimmed(self, tail: bytes) -> bytes:
        while True:
            if found := _CURL_MESSAGE.search(tail):
                if found["code"]:
                    self.error = int(found["code"][:3]), found["error"].decode("utf-8", "replace").strip()
                tail = tail[: found.start()]
            elif self._is_pasted and (found := _END_OF_A_PASTE.search(tail)):
                tail = tail[: found.start()]
            elif self._prompt and (rest := tail.rstrip()).endswith((b"\n" + self._prompt, b"}" + self._prompt)):
                tail = rest.removesuffix(self._prompt)
            else:
                return tail


def _command_lines(lines: list[bytes], prefix: TerminalPrefix) -> int:
    """Count how many lines a typed command takes, with its continuations, quoted JSON and here-document."""
    command = lines[0].decode("utf-8", "replace").strip()
    prompt = _PROMPT.fullmatch(command)
    if SSE_LINE.match(lines[0]) or kind_of(lines[0]) or not (prompt or _CURL.search(command)):
        return 0
    prefix.prompt = prompt["prompt"].encode() if prompt else b""
    heredoc_end = None
    for count, line in enumerate(lines[1:], 1):
        heredoc_end = heredoc_end or _HEREDOC.search(command)
        goes_on = not _QUOTES_CLOSED.fullmatch(command) or command.endswith(("`", "^", "|"))
        is_open = command.split()[-1] != heredoc_end[1] if heredoc_end else goes_on
        if not is_open or line.startswith((b"data:", b"event:", b"HTTP/")):
            return count
        command += "\n" + line.decode("utf-8", "replace").strip()
    return len(lines)


def _title_lines(lines: list[bytes]) -> int:
    """Count how many unknown lines stand above a head or JSON. Above SSE none count: they show as stray lines."""
    for count, line in enumerate(lines[: _MOST_TITLE_LINES + 1]):
        if SSE_LINE.match(line) or (count == 0 and kind_of(line)):
            break
        if STATUS_LINE.match(line) or (line.startswith(b'{"') and jsontext.loads_or(line)):
            return count
    return 0
