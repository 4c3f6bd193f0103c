"""Writes shell commands that repeat requests. Nothing recorded is run, expanded or read as a file name."""

import re
import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import HTTP_TOKEN, Request, header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.codings import is_compressed
from ratatoskr.core.wire.headers import SET_BY_THE_CLIENT, with_header
from ratatoskr.dialects.keys import ANY_SERVERS_KEY, vendor_running
from ratatoskr.dialects.vendors import KEY_PLACES
from ratatoskr.share.export.exchanges import request_as_stored
from ratatoskr.share.export.selection import ExportJob, Warn
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_URL = re.compile(r"https?://(?:[^/?#]*@)?([^/?#]*)", re.IGNORECASE)
_MAY_NEED_SPELLING = re.compile(r"[^ -$&-\[\]-~]")  # all but printable ASCII, and % and the backslash
_LONGEST_ARGUMENT = 64 * 1024  # Linux refuses one of 128 KiB


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(curl(timeline, turns, job.warn))


def curl(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    keys = _KeyVariables()
    count = 0
    for turn in turns:
        stream = turn.first_stream
        log = timeline.reader.header.log
        if reason := f"{log} does not have the request" if log else _obstacle(stream.request):
            warn(f"turn {turn.number} cannot be repeated: {reason}")
            continue
        request = request_as_stored(timeline, stream)
        if count:
            yield "\n"
        if len(turns) > 1:
            yield f"# turn {turn.number}\n"
        yield _command(request, request.body, keys, warn) + "\n"
        count += 1
    if not count:
        raise RatatoskrError(
            f"{timeline.reader.name} has no request to repeat; `ratatoskr run -- COMMAND` records requests"
        )
    if keys.variables:
        warn(f"credentials are not recorded; the command takes them from {', '.join(keys.variables.values())}")


def _obstacle(request: Request) -> str | None:
    if not request.method:
        return "its request was not recorded"
    if request.socket is not None:
        return "it was sent on a socket, which curl cannot do"
    if not HTTP_TOKEN.fullmatch(request.method):
        return f"{safe_line(request.method, 40)} is not an HTTP method"
    return None if _URL.match(request.url) else "its URL is not http or https"


class _KeyVariables:
    """A shell variable for each masked credential. A vendor's own variable stands only for the key to its own host."""

    def __init__(self) -> None:
        self.variables: dict[tuple[str, str], str] = {}  # by the mask and the usual name
        self._usual_names: dict[str, str] = {}  # for the masks of the request that is being written

    def start(self, request: Request) -> None:
        vendor = vendor_running(request.url)
        parameters = (pair.partition("=")[::2] for pair in request.url.partition("?")[2].split("&"))
        keys = (value for name, value in [*request.headers, *parameters] if name.lower() in KEY_PLACES)
        self._usual_names = dict.fromkeys(MASK.findall(" ".join(keys)), vendor.key_variables[0]) if vendor else {}

    def expansion(self, mask: str) -> str:
        name = self._usual_names.get(mask, ANY_SERVERS_KEY)
        if (mask, name) not in self.variables:
            taken = name in self.variables.values()
            self.variables[mask, name] = f"{name}_{len(self.variables) + 1}" if taken else name
        return f'"${{{self.variables[mask, name]}:?}}"'


def _command(request: Request, body: bytes, keys: _KeyVariables, warn: Warn) -> str:
    host = next(_URL.finditer(request.url))[1].lower()
    keys.start(request)
    url = re.sub(r"[\x00-\x20\x7f]", lambda match: f"%{ord(match[0]):02X}", request.url)
    if not is_compressed(request.headers, body):
        request = replace(request, headers=with_header(request.headers, "content-encoding", None))
    for name, value in request.headers:  # the key, and not a cookie before it, gets the usual variable
        if "cookie" not in name.lower() and (mask := MASK.search(value)):
            keys.expansion(mask[0])
    headers = [f"-H {_word(header, keys)}" for header in _headers(request, host, warn)]
    lines = [" ".join(["curl", *_flags(request, url, body), _word(url, keys)]), *headers]
    if not body:
        return " \\\n  ".join(lines)
    if not header_value(request.headers, "content-type"):
        lines.append("-H Content-Type:")  # or curl would add one
    text = body.decode("utf-8", "surrogateescape")
    if len(body) <= _LONGEST_ARGUMENT and text.replace("\n", "").isprintable():
        return " \\\n  ".join([*lines, f"--data-raw {_word(text, keys)}"])
    template = "%s".join(map(_printf_format, MASK.split(text)))
    printf = " ".join(["printf --", shlex.quote(template), *map(keys.expansion, MASK.findall(text))])
    return f"{printf} |\n" + " \\\n  ".join([*lines, "--data-binary @-"])


def _flags(request: Request, url: str, body: bytes) -> list[str]:
    flags = ["-sSiN"]
    if re.search(r"[\[\]{}]", MASK.sub("", url)):
        flags.append("--globoff")
    if "/." in url:
        flags.append("--path-as-is")
    if header_value(request.headers, "accept-encoding") not in ("", "identity"):
        flags.append("--compressed")
    if request.method != ("POST" if body else "GET"):
        flags.append("--head" if request.method == "HEAD" and not body else f"-X {shlex.quote(request.method)}")
    return flags


def _headers(request: Request, host: str, warn: Warn) -> Iterator[str]:
    for name, value in request.headers:
        if name in SET_BY_THE_CLIENT or (name.lower(), value.lower()) == ("host", host):
            continue
        if not HTTP_TOKEN.fullmatch(name) or re.search(r"[\r\n\0]", value):
            warn(f"the header {safe_line(name, 40)} is not valid HTTP, so it is left out")
            continue
        sent = value.encode("latin-1" if max(value, default="") <= "\xff" else "utf-8", "replace")
        yield f"{name}: {sent.decode('utf-8', 'surrogateescape')}" if value.strip() else f"{name};"


def _word(text: str, keys: _KeyVariables) -> str:
    """Quote a text as one shell word, with a variable for each mask."""
    expansions = [*map(keys.expansion, MASK.findall(text)), ""]
    return "".join(_literal(part) + after for part, after in zip(MASK.split(text), expansions, strict=True))


def _literal(text: str) -> str:
    if text.replace("\n", "").isprintable():
        return shlex.quote(text) if text else ""
    return f'"$(printf -- {shlex.quote(_printf_format(text))})"'


def _printf_format(text: str) -> str:
    """Make a format that prints `text`, and that holds nothing that a terminal would act on."""

    def spelled(character: str) -> str:
        if character.isprintable():
            return character * 2 if character in "%\\" else character
        handler = "surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass"
        return "".join(f"\\{byte:03o}" for byte in character.encode("utf-8", handler))

    return _MAY_NEED_SPELLING.sub(lambda match: spelled(match[0]), text)
