"""Which dialect reads a request or a reply."""

from collections.abc import Callable, Iterator
from itertools import chain
from urllib.parse import parse_qsl, urlsplit

from ratatoskr import jsontext
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.facts import Ask
from ratatoskr.dialects.registry import DIALECTS
from ratatoskr.jsontext import Json
from ratatoskr.recording.records import Header
from ratatoskr.wire.body import Framing
from ratatoskr.wire.items import Item
from ratatoskr.wire.jsonbodies import CODED_LINE


class Reading:
    """`forced` reads everything. Otherwise the content decides, and `more` is asked only if none in code fits."""

    def __init__(self, forced: Dialect | None = None, more: Callable[[], list[Dialect]] = list) -> None:
        self.forced = forced
        self._load_more = more
        self._more: list[Dialect] | None = None

    def detect(self, name: str, value: Json) -> Dialect | None:
        if not isinstance(value, dict):
            return None
        return next((dialect for dialect in self._candidates() if dialect.detects(name, value)), None)

    def detect_event(self, item: Item, framing: Framing | None) -> Dialect | None:
        if framing == "ndjson" and CODED_LINE.match(item.data):
            return DIALECTS["vercel-ai"]
        return self.detect(item.name, jsontext.loads_or(item.data))

    def ask(self, url: str, body: bytes) -> tuple[Dialect, Ask] | None:
        """What a request asks, and the dialect that could read it."""
        value = jsontext.loads_or(body) if body else dict(parse_qsl(url.partition("?")[2]))
        if not value or not isinstance(value, dict):
            return None
        path = url_path(url)
        for dialect in chain([self.forced] if self.forced else [], self._candidates()):
            if ask := dialect.read_request(path, value):
                return dialect, ask
        return None

    def _candidates(self) -> Iterator[Dialect]:
        yield from DIALECTS.values()
        if self._more is None:
            self._more = self._load_more()
        yield from self._more


def reading_for(header: Header, dialect: str | None = None, profile: str | None = None) -> Reading:
    """How to read a recording, given `--dialect` and `--profile`."""
    if dialect in DIALECTS:
        return Reading(DIALECTS[dialect])
    if dialect is None and profile is None and not header.profile:
        return Reading(None, _profile_dialects)
    from ratatoskr.profiles.reading import chosen_dialect

    return Reading(chosen_dialect(header, dialect, profile), _profile_dialects)


def _profile_dialects() -> list[Dialect]:
    from ratatoskr.profiles.reading import builtin_dialects  # parsing TOML would slow every start

    return builtin_dialects()


def url_path(url: str) -> str:
    try:
        return urlsplit(url).path
    except ValueError:
        return url
