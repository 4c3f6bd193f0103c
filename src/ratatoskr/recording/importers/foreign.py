"""Prepare another tool's file for its importer, and make a recording of what the importer returns."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from ratatoskr.core import jsontext, units
from ratatoskr.core.credentials.detector import keys_in_environment
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Header, Record
from ratatoskr.core.version import __version__
from ratatoskr.core.wire.eventstream import frame_size
from ratatoskr.core.wire.sse import BOM
from ratatoskr.recording.hindsight import Hindsight
from ratatoskr.recording.importers import IMPORTERS
from ratatoskr.recording.importers.conversion import Blocks, Conversion, Unreadable, read_whole
from ratatoskr.recording.importers.recognise import EXPECTED, describe, is_logged, kind_of
from ratatoskr.recording.importers.terminal import TerminalPrefix, TerminalSuffix, find_prefix, has_meter, without_meter
from ratatoskr.recording.masking import Masker
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.recording.reader import RecordingReader


class ForeignFile:
    """A file on its way to an importer: it is in UTF-8, and what a terminal printed above it has been taken off.

    An importer reads `blocks`, or `document` if the format is JSON or YAML. One that reads `blocks` and then declines
    the file must put the bytes back with `blocks.unread`.
    """

    def __init__(self, blocks: Blocks, conversion: Conversion) -> None:
        self.conversion = conversion
        self.blocks: Blocks = _in_utf8(blocks, conversion)
        if has_meter(self.blocks.peek(4096)):
            conversion.warn(
                "curl's progress meter was mixed in, and was taken out as far as it could be; use `curl -s`"
            )
            self.blocks = Blocks(without_meter(self.blocks))
        self.prefix = self._take_prefix()
        self.start = self.blocks.peek()
        self.kind = kind_of(self.start)
        self._suffix: TerminalSuffix | None = None

    def _take_prefix(self) -> TerminalPrefix:
        start = self.blocks.peek()
        if kind_of(start) == "signed" or is_logged(start):
            return TerminalPrefix()
        prefix = find_prefix(start)
        if above := self.blocks.read(prefix.size):
            lines = units.counted(above.count(b"\n"), "line")
            if prefix.titles:
                self.conversion.warn(f"left out {lines} of unknown text above the response")
            else:
                self.conversion.remark(f"left out {lines} of terminal text above the response")
        self.blocks.unread(prefix.head)
        return prefix

    def drop_suffix(self) -> TerminalSuffix:
        """Make `blocks` leave out what a terminal printed below the file, which is known once they have been read."""
        if self._suffix is None:
            self._suffix = TerminalSuffix(self.prefix)
            self.blocks = Blocks(self._suffix.removed_from(self.blocks))
        return self._suffix

    @cached_property
    def document(self) -> Json:
        """This is the whole file, parsed. It is None for broken JSON that may be only a reply's body."""
        self.drop_suffix()
        text = read_whole(self.blocks)
        self.blocks.unread(text)
        text = text.removeprefix(BOM)
        try:
            text.decode()
        except UnicodeDecodeError as error:
            self.conversion.warn(
                f"byte {error.start:,} is not UTF-8, so some characters are lost; save the file as UTF-8"
            )
            text = text.decode("utf-8", "replace").encode()
        if self.kind == "json-container":
            return _load_json(text)
        from ratatoskr.recording.importers.yamltext import load_yaml  # PyYAML is slow to import

        return load_yaml(text)

    def unsupported(self) -> Unreadable:
        """Return the error for a file that no importer takes."""
        found = "YAML with no recorded request in it" if self.kind == "yaml-container" else describe(self.start)
        return Unreadable(f"cannot be opened: expected {EXPECTED}, but found {found}")


def as_recording(records: Iterator[Record], conversion: Conversion, name: str) -> RecordingReader:
    """Give an importer's records a header, mask their credentials, and put the import's notes among them."""
    masker = Masker(keys_in_environment())

    def masked() -> Iterator[Record]:
        for record in records:
            yield from chain.from_iterable(map(masker.records, [*conversion.take_notes(), record]))
        yield from chain.from_iterable(map(masker.records, conversion.take_notes()))
        yield from masker.held_back()

    header = Header(
        origin="import",
        started=conversion.started,
        tool=__version__,
        secrets_noted=True,
        exact=not conversion.log,
        log=conversion.log,
    )
    hindsight = Hindsight(masker)
    with in_temporary_file(header, masked(), name) as first:
        if not hindsight.changes_any_of(first.records()):
            return first.reopened()
        with first.reopened() as again:
            return in_temporary_file(header, hindsight.records(again.records()), name)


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


def _load_json(text: bytes) -> Json:
    try:
        return jsontext.loads(text)
    except ValueError as error:
        for row in IMPORTERS:
            if row.json_opening and re.match(rb"\s*(?:%b)" % row.json_opening, text):
                raise Unreadable(f"looks like a {row.called}, but its JSON cannot be read: {error}") from None
        return None
