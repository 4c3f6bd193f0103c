"""Hide a secret in what was stored before anything showed it to be one.

A user may write "log in with Hq72LmZx91Pw", and only a later command says `PGPASSWORD=Hq72LmZx91Pw`. By then the first
request is on the disk. So when a recording is packed or an import ends, the records up to the last such discovery are
searched again, for known values only. A reply keeps its bytes, and gets a note as a model's stream does.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ratatoskr.core.records import (
    Chunk,
    Close,
    Header,
    Note,
    Record,
    Request,
    RequestChunk,
    Response,
    Sent,
    with_texts_changed,
)
from ratatoskr.recording.covers import place_in
from ratatoskr.recording.masking import Masker
from ratatoskr.recording.replies import ReplySearch, Sighting


class Hindsight:
    """One more pass over the records that have been through `masker`."""

    def __init__(self, masker: Masker) -> None:
        self.has_changed_any = False
        self._masker = masker
        self._searches: dict[int, ReplySearch] = {}
        self._sighted: dict[int, list[Sighting]] = {}  # by stream, until the stream goes on
        self._noted: set[tuple[int | None, tuple[int, int]]] = set()  # the stream and first span of the file's notes

    def header(self, header: Header) -> Header:
        return replace(header, command=list(map(self._text, header.command)))

    def records(self, records: Iterable[Record]) -> Iterator[Record]:
        rest = iter(records)
        for record, is_new in self._earlier(rest):
            self.has_changed_any |= is_new
            yield record
        yield from rest

    def changes_any_of(self, records: Iterable[Record]) -> bool:
        return any(is_new for _, is_new in self._earlier(iter(records)))

    def _earlier(self, records: Iterator[Record]) -> Iterator[tuple[Record, bool]]:
        """Yield what to store up to the last discovery, and whether each record is new or changed."""
        requests_left = self._masker.requests_before_last_secret
        self._searches, self._sighted = {}, {}
        if requests_left is None:
            return
        for record in records:
            if isinstance(record, Request) and (requests_left := requests_left - 1) < 0:
                yield from ((note, True) for stream in list(self._sighted) for note in self._notes(stream, record.t))
                yield record, False
                return
            yield from ((note, True) for note in self._search(record))
            masked = record if isinstance(record, Chunk) else self._masked(record)
            yield masked, masked != record

    def _search(self, record: Record) -> Iterator[Note]:
        """Yield the notes that go before a record. Each waits for the stream to go on, as the file may have it too."""
        match record:
            case Request():
                self._searches[record.stream] = self._masker.search_again_for(record)
                self._searches[record.stream].take_request_body(record.body)
            case Response() if record.stream in self._searches:
                self._searches[record.stream].take_response(record)
            case Note() if (place := place_in(record)) and place.spans:
                self._noted.add((record.stream, place.spans[0]))
            case Chunk() if search := self._searches.get(record.stream):
                yield from self._notes(record.stream, record.t)
                lost = record.offset - search.size
                self._keep(record.stream, [*(search.finish(lost) if lost else ()), *search.feed(record)])
            case Close() if record.stream in self._searches:
                self._keep(record.stream, self._searches.pop(record.stream).finish())
                yield from self._notes(record.stream, record.t)

    def _keep(self, stream: int, sightings: list[Sighting]) -> None:
        if sightings:
            self._sighted.setdefault(stream, []).extend(sightings)

    def _notes(self, stream: int, t: int | None) -> Iterator[Note]:
        for sighting in self._sighted.pop(stream, ()):
            is_new = (stream, sighting.place.spans[0]) not in self._noted
            if is_new and (note := Sighting(sighting.place).note(t, stream, is_masked=False)):
                yield note

    def _masked(self, record: Record) -> Record:
        record = with_texts_changed(record, lambda _, text: self._text(text))
        if isinstance(record, Request):
            record = replace(record, body=self._masker.without_known(record.body))
        if isinstance(record, Request | Response):
            return replace(record, headers=[(name, self._text(value)) for name, value in record.headers])
        if isinstance(record, RequestChunk | Sent):
            return replace(record, data=self._masker.without_known(record.data))
        return record

    def _text(self, text: str) -> str:
        data = text.encode("utf-8", "replace")
        masked = self._masker.without_known(data)
        return text if masked == data else masked.decode("utf-8", "replace")
