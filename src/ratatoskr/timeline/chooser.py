"""Choose the dialect that reads a request or a reply."""

import re
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlsplit

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import CONNECT, TURN, Header, Note, Request
from ratatoskr.core.resent import ResentJson
from ratatoskr.core.wire.body import Framing
from ratatoskr.core.wire.forms import form_fields
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.dialects.profiles.registry import dialects
from ratatoskr.dialects.requests import path_names_an_api
from ratatoskr.dialects.vendors import model_asked_for, session_of

if TYPE_CHECKING:
    from ratatoskr.dialects.profiles.schema import Profile

_DETECTED_WITHOUT_JSON = [dialect for dialect in DIALECTS.values() if dialect.own_line or dialect.own_event]
_FORM = re.compile(rb"--[^\r\n]|[\w.%\[\]-]+=")
_THIS_MACHINE = re.compile(r"^(?:127\.0\.0\.1|\[::1\]|0\.0\.0\.0)(?=:|$)")
_HEALTH_CHECK = re.compile(r"/_?(?:health\w*(?:/\w+)?|read(?:y|yz|iness)|live(?:z|ness)?|ping)/?$")


class DialectChooser:
    """The `forced` dialect, which comes from an option or a profile, reads every reply. Else the content decides."""

    def __init__(
        self, forced: Dialect | None = None, routes: "Profile | None" = None, *, is_recorded: bool = False
    ) -> None:
        self._is_recorded = is_recorded  # by the recording's own profile, not by the user's choice
        self.forced = forced
        self.reads_requests = True  # which is most of the work of indexing an agent's run
        self._routes = routes

    def after(self, note: Note) -> "DialectChooser":
        """Return the chooser for what follows a note, which may hold a reloaded profile."""
        if note.kind != "profile" or not self._is_recorded or not (data := jsontext.as_object(note.data)):
            return self
        name, source = (jsontext.as_text(data.get(key)) for key in ("name", "source"))
        return chooser_for(Header(origin="live", profile=name, profile_source=source))

    def role_of(self, request: Request) -> str:
        """Another client's requests are all recorded as turns, until a profile's routes say what they are."""
        found = self._routes and request.role == TURN and self._routes.role_of(request.method, url_path(request.url))
        return found if found and found != "resume" else request.role

    def detect(self, name: str, value: Json) -> Dialect | None:
        if name and isinstance(value, list):  # a pointer reads a list and this object alike
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return None
        for dialect in dialects():
            if dialect.detects(name, value):
                return dialect
        return None

    def detect_event(self, item: Item, framing: Framing | None, expected: Dialect | None = None) -> Dialect | None:
        """`expected` is the dialect that read the request, which is asked first."""
        value = jsontext.loads_or(item.data)
        if expected and isinstance(value, dict) and expected.detects(item.name, value):
            return expected
        for dialect in _DETECTED_WITHOUT_JSON:
            if framing == "ndjson" and dialect.own_line and dialect.own_line.match(item.data):
                return dialect
            if item.name and item.name == dialect.own_event and item.data.startswith((b"/", b"http", b"?")):
                return dialect
        return self.detect(item.name, value)

    def parse_request(
        self, url: str, body: bytes, bodies: ResentJson | None = None
    ) -> tuple[Dialect, ParsedRequest] | None:
        """What a request asks, and the dialect that could read it. Give `bodies` to parse only what is new to it."""
        if not self.reads_requests:
            return None
        loads_or = bodies.loads_or if bodies else jsontext.loads_or
        value = loads_or(body) if body else dict(parse_qsl(url.partition("?")[2]))
        is_form = value is None and bool(_FORM.match(body))
        value = form_fields(body) if is_form else value
        if not value or not isinstance(value, dict):
            return None
        path = url_path(url)
        for dialect in chain([self.forced] if self.forced else [], dialects()):
            if (dialect.takes_forms or not is_form) and (parsed := dialect.read_request(path, value)):
                return dialect, parsed
        return None


def chooser_for(header: Header, dialect: str | None = None, profile: str | None = None) -> DialectChooser:
    """Return the chooser for a recording, given `--dialect` and `--profile`."""
    if header.log:  # its turns are in a dialect of ours, whichever API the agent used
        return DialectChooser(next(found for found in DIALECTS.values() if found.is_log))
    if dialect in DIALECTS:
        return DialectChooser(DIALECTS[dialect])
    if dialect is None and profile is None and not header.profile:
        return DialectChooser()
    from ratatoskr.dialects.profiles.loading import (
        chosen_dialect,
        load_profile,  # parsing TOML would slow every start
        recorded_profile,
    )

    chosen = load_profile(profile) if profile else recorded_profile(header)
    has_routes = chosen and chosen.events and header.origin in ("proxy", "import")
    return DialectChooser(
        chosen_dialect(chosen, dialect), chosen if has_routes else None, is_recorded=not (dialect or profile)
    )


def is_health_check(request: Request) -> bool:
    return request.method in ("GET", "HEAD") and bool(_HEALTH_CHECK.search(url_path(request.url)))


def may_be_plain_http(request: Request, header: Header) -> bool:
    """Whether a request is taken for ordinary HTTP, unless a dialect turns out to know it or its reply's events."""
    if request.socket is not None or session_of(request.headers):
        return False
    if request.tool or request.server_process is not None or request.method == CONNECT:
        return True
    return header.origin == "proxy" and is_health_check(request)


def only_resembles_a_model_request(url: str, dialect: Dialect, parsed: ParsedRequest) -> bool:
    """Many services take a list of messages. A request to a model also has a model's path, or names a model."""
    return bool(dialect.provider) and not (path_names_an_api(url_path(url)) or model_asked_for(url, parsed.parameters))


def server_of(url: str) -> str:
    """Return a URL's host and port, with one spelling for this machine."""
    return _THIS_MACHINE.sub("localhost", authority_of(url))


@lru_cache(256)
def url_path(url: str) -> str:
    try:
        return urlsplit(url).path
    except ValueError:
        return url
