"""Which dialect reads a request or a reply."""

from itertools import chain
from urllib.parse import parse_qsl, urlsplit

from ratatoskr import jsontext
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.elements import Ask
from ratatoskr.jsontext import Json
from ratatoskr.profiles.registry import dialects
from ratatoskr.recording.records import Header
from ratatoskr.wire.body import Framing
from ratatoskr.wire.items import Item


class Reading:
    """`forced` reads everything. Otherwise the content decides."""

    def __init__(self, forced: Dialect | None = None) -> None:
        self.forced = forced

    def detect(self, name: str, value: Json) -> Dialect | None:
        if not isinstance(value, dict):
            return None
        return next((dialect for dialect in dialects() if dialect.detects(name, value)), None)

    def detect_event(self, item: Item, framing: Framing | None) -> Dialect | None:
        for dialect in DIALECTS.values() if framing == "ndjson" else ():
            if dialect.own_line and dialect.own_line.match(item.data):
                return dialect
        return self.detect(item.name, jsontext.loads_or(item.data))

    def ask(self, url: str, body: bytes) -> tuple[Dialect, Ask] | None:
        """What a request asks, and the dialect that could read it."""
        value = jsontext.loads_or(body) if body else dict(parse_qsl(url.partition("?")[2]))
        if not value or not isinstance(value, dict):
            return None
        path = url_path(url)
        for dialect in chain([self.forced] if self.forced else [], dialects()):
            if ask := dialect.read_request(path, value):
                return dialect, ask
        return None


def reading_for(header: Header, dialect: str | None = None, profile: str | None = None) -> Reading:
    """How to read a recording, given `--dialect` and `--profile`."""
    if dialect in DIALECTS:
        return Reading(DIALECTS[dialect])
    if dialect is None and profile is None and not header.profile:
        return Reading()
    from ratatoskr.profiles.reading import chosen_dialect  # parsing TOML would slow every start

    return Reading(chosen_dialect(header, dialect, profile))


def url_path(url: str) -> str:
    try:
        return urlsplit(url).path
    except ValueError:
        return url
