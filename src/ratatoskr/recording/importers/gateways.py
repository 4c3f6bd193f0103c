"""Import a gateway's log of one request, as CLIProxyAPI writes it.

The log is in sections, each under a line such as `=== API RESPONSE 1 ===`. Those that start with `API` are the
gateway's tries upstream, and the others are what its client sent and got.
"""

import re
from collections.abc import Iterator

from ratatoskr.core import jsontext
from ratatoskr.core.records import Close, Headers, Record, Request, Response
from ratatoskr.recording.importers.bodies import as_one_chunk, to_bytes, to_headers, to_text
from ratatoskr.recording.importers.conversion import read_whole
from ratatoskr.recording.importers.foreign import ForeignFile
from ratatoskr.recording.importers.logged_values import values_in

_TITLE = re.compile(r"^=== ([A-Z][A-Z ]*?)(?: \d+)? ===$", re.MULTILINE)
_FIELD = re.compile(r"([\w-]+(?: \w+)?):(?: (.*))?")
_NOT_HEADERS = ("Timestamp", "Status", "Upstream URL", "HTTP Method", "Auth", "Headers", "Error")
_GATEWAY = 1  # stands for its process id, by which the timeline links its two sides


class _Exchange:
    def __init__(self, method: str = "", url: str = "", headers: Headers | None = None, body: str = "") -> None:
        self.method, self.url, self.headers, self.body = method, url, headers or [], body
        self.reply: _Section | None = None

    def request(self, stream: int) -> Request:
        body = b"" if self.body == "<empty>" else to_bytes(self.body)
        return Request(None, stream, self.method or ("POST" if body else ""), self.url, self.headers, body)

    def response(self, stream: int) -> Iterator[Record]:
        reply = self.reply or _Section("")
        status, error = reply.fields.get("Status", ""), reply.fields.get("Error", "")
        if re.fullmatch(r"[1-5][0-9][0-9]", status):
            yield Response(None, stream, int(status), headers=reply.headers)
        yield from as_one_chunk([_reframed(reply.body)], stream)
        yield Close(None, stream, "error" if error else "unknown", error)


class _Section:
    """Lines of `Name: value`, and then a body."""

    def __init__(self, text: str) -> None:
        self.fields: dict[str, str] = {}
        lines = text.strip().split("\n")
        start = 0
        for line in lines:
            field = _FIELD.fullmatch(line.strip())
            if line.strip() and (field is None or field[1] in ("data", "event")):
                break
            start += 1
            if field and field[1] == "Body":
                break
            if field:
                self.fields[field[1]] = field[2] or ""
        self.body = "\n".join(lines[start:]).strip()
        self.headers = to_headers(pair for pair in self.fields.items() if pair[0] not in _NOT_HEADERS)


def _reframed(body: str) -> bytes:
    """The log puts a blank line after every line of a stream, even between an event's name and its data."""
    data = to_bytes(body)
    if jsontext.loads_or(data) is not None or not re.search(r"^data:", body, re.MULTILINE):
        return data
    lines = (
        b"data: %b\n\n" % found.data if found.data else f"event: {found.name}\n".encode() for found in values_in(data)
    )
    return b"".join(lines)


def read(file: ForeignFile) -> Iterator[Record]:
    _, *parts = _TITLE.split(to_text(read_whole(file.blocks)).removeprefix("\ufeff").replace("\r\n", "\n"))
    served: list[tuple[_Exchange, list[_Exchange]]] = [(_Exchange(), [])]  # what a client sent, and the tries for it
    for title, text in zip(parts[::2], parts[1::2], strict=True):
        section, (inbound, tries) = _Section(text), served[-1]
        match title:
            case "REQUEST INFO":
                served.append((_Exchange(section.fields.get("Method", ""), section.fields.get("URL", "")), []))
            case "HEADERS":
                inbound.headers = section.headers
            case "REQUEST BODY":
                inbound.body = text.strip()
            case "API REQUEST":
                method, url = (section.fields.get(name, "") for name in ("HTTP Method", "Upstream URL"))
                tries.append(_Exchange(method, url, section.headers, section.body))
            case "API RESPONSE":
                if not tries or tries[-1].reply:
                    tries.append(_Exchange())
                tries[-1].reply = section
            case "RESPONSE":
                inbound.reply = section
    file.conversion.warn(
        "the replies were rebuilt from a gateway's log, so the framing is not the server's and there are no times"
    )
    return _records(served)


def _records(served: list[tuple[_Exchange, list[_Exchange]]]) -> Iterator[Record]:
    stream = 0
    for inbound, tries in served:
        own, is_logged = stream, bool(inbound.body or (inbound.reply and inbound.reply.body))
        if is_logged:
            request = inbound.request(own)
            request.server_process = _GATEWAY if inbound.body and tries else None
            yield request
            stream += 1
        for sent in tries:
            request = sent.request(stream)
            request.process = _GATEWAY
            yield request
            yield from sent.response(stream)
            stream += 1
        if is_logged:
            yield from inbound.response(own)
