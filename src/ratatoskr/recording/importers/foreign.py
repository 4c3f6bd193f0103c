"""Any file that is not a recording, as masked records."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain

from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json, as_object, as_text
from ratatoskr.core.records import Header, Record
from ratatoskr.core.version import __version__
from ratatoskr.core.wire.eventstream import frame_size
from ratatoskr.core.wire.sse import BOM
from ratatoskr.recording.importers.conversion import Blocks, Conversion, Unreadable, read_whole
from ratatoskr.recording.importers.curl import curl_records, with_line_ends
from ratatoskr.recording.importers.har import har_records
from ratatoskr.recording.importers.logs import log_records
from ratatoskr.recording.importers.mitmproxy import flow_entries
from ratatoskr.recording.importers.recognise import EXPECTED, Kind, describe, is_logged, kind_of, may_be_log
from ratatoskr.recording.importers.recorders import recorded_entries
from ratatoskr.recording.importers.terminal import Afterword, LeadIn, has_meter, lead_in, without_meter
from ratatoskr.recording.masking import Masker

_SURELY_A_CONTAINER = re.compile(
    rb'\s*\{\s*(?:"version"\s*:\s*\d+\s*,\s*)?"(log|(?:http_)?interactions|mappings)"|\s*\[\s*\{\s*"scope"'
)


def convert(blocks: Blocks, conversion: Conversion) -> tuple[Header, Iterator[Record]]:
    blocks = _in_utf8(blocks, conversion)
    if has_meter(blocks.peek(4096)):
        conversion.warn("curl's progress meter was mixed in, and was taken out as far as it could be; use `curl -s`")
        blocks = Blocks(without_meter(blocks))
    is_marked = kind_of(start := blocks.peek()) == "flows" or is_logged(start)
    lead = LeadIn() if is_marked else lead_in(start)
    if above := blocks.read(lead.size):
        lines = units.counted(above.count(b"\n"), "line")
        if lead.titles:
            conversion.warn(f"left out {lines} of unknown text above the response")
        else:
            conversion.remark(f"left out {lines} of terminal text above the response")
    blocks.unread(lead.head)
    start = blocks.peek()
    kind = kind_of(start)
    if may_be_log(start):
        if found := log_records(text := read_whole(blocks), conversion):
            return _imported(found, conversion)
        blocks.unread(text)
    if kind is None:
        raise Unreadable(f"cannot be opened: expected {EXPECTED}, but found {describe(start)}")
    if kind == "flows":
        return _imported(har_records(flow_entries(read_whole(blocks), conversion), conversion), conversion)
    if kind == "response":
        blocks.read(start.index(b"HTTP/"))
    afterword = Afterword(lead)
    blocks = Blocks(afterword.removed_from(blocks))
    records = None
    if kind in ("json-container", "yaml-container"):
        text = read_whole(blocks)
        records = _container_records(text, kind, conversion)
        blocks.unread(b"" if records else text)
    elif kind == "body":
        blocks = with_line_ends(blocks, conversion)
    return _imported(records or curl_records(blocks, lead.request, afterword, conversion), conversion)


def _imported(records: Iterator[Record], conversion: Conversion) -> tuple[Header, Iterator[Record]]:
    return Header(origin="import", started=conversion.started, tool=__version__), _finished(records, conversion)


def _in_utf8(blocks: Blocks, conversion: Conversion) -> Blocks:
    start = blocks.peek(1024)
    encoding = json.detect_encoding(start)
    if encoding.startswith("utf-8") or frame_size(start) or not re.match(r"[\s -~]", start.decode(encoding, "replace")):
        return blocks
    conversion.warn(
        f"saved as {encoding[:6].upper()}, as PowerShell's > does, and read back as UTF-8; "
        "line ends and non-ASCII characters may not be the server's"
    )
    return Blocks(text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))


def _container_records(text: bytes, kind: Kind, conversion: Conversion) -> Iterator[Record] | None:
    """The records of a HAR or cassette, or None for a JSON body that only looked like one."""
    from ratatoskr.recording.importers.cassettes import cassette_records, interactions_in
    from ratatoskr.recording.importers.yamltext import load_yaml

    text = text.removeprefix(BOM)
    try:
        text.decode()
    except UnicodeDecodeError as error:
        conversion.warn(f"byte {error.start:,} is not UTF-8, so some characters are lost; save the file as UTF-8")
        text = text.decode("utf-8", "replace").encode()
    document = _load_json(text) if kind == "json-container" else load_yaml(text)
    log = as_object(as_object(document).get("log"))
    if isinstance(entries := log.get("entries"), list):
        creator = as_text(as_object(log.get("creator")).get("name"))
        return har_records(list(map(as_object, entries)), conversion, creator)
    if (interactions := interactions_in(document)) is not None:
        return cassette_records(interactions, conversion)
    if recorded := recorded_entries(document):
        return har_records(recorded, conversion)
    if kind == "yaml-container":
        raise Unreadable(f"cannot be opened: expected {EXPECTED}, but found YAML with no recorded request in it")
    return None


def _load_json(text: bytes) -> Json:
    try:
        return jsontext.loads(text)
    except ValueError as error:
        if (key := _SURELY_A_CONTAINER.match(text)) is None:
            return None
        what = "HAR file" if key[1] == b"log" else "cassette"
        raise Unreadable(f"looks like a {what}, but its JSON cannot be read: {error}") from None


def _finished(records: Iterator[Record], conversion: Conversion) -> Iterator[Record]:
    """The records with their credentials masked, and the import's notes in their places among them."""
    masker = Masker()
    for record in records:
        yield from chain.from_iterable(map(masker.records, [*conversion.take_notes(), record]))
    yield from chain.from_iterable(map(masker.records, conversion.take_notes()))
