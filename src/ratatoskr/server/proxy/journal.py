"""Where a proxy's exchanges are recorded and reported."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import Struct

from ratatoskr.core.errors import crash_site
from ratatoskr.core.records import Close, Header, Note, NoteKind, Raised, Record
from ratatoskr.recording.writer import Writer

if TYPE_CHECKING:
    from ratatoskr.dialects.profiles.schema import Profile


class ExchangeOutcome(Struct, frozen=True):
    """How an exchange went. `description` is its line in a log, with credentials masked."""

    status: int | None
    close: Close
    description: str


Reporter: TypeAlias = Callable[[ExchangeOutcome | Note], None]
Tap: TypeAlias = Callable[[Sequence[Record]], None]


class Journal:
    """Stores a proxy's records, and reports what happens. It never raises, so a bug in recording cannot end a stream.

    `tap` is shown the records before they are masked.
    """

    def __init__(self, writer: Writer, report: Reporter, tap: Tap | None) -> None:
        self.writer = writer
        self.report = report
        self._tap = tap
        self.has_streams = False
        self.has_uncaught_exception = False
        self.generated_ids: set[int] | None = None  # the probe keeps this, for the record of the command's exit
        self.trouble: str | None = None

    def next_stream(self) -> int:
        self.has_streams = True
        return self.writer.next_stream()

    def append(self, *records: Record) -> None:
        if any(type(record) is Raised and not record.caught for record in records):
            self.has_uncaught_exception = True
        try:
            if self._tap:
                self._tap(records)
            self.writer.append(*records)
        except Exception as error:
            if self.trouble is None:
                self.trouble = f"a bug in the recorder ({crash_site(error)}) left part of a stream unrecorded"
                self.report(Note(None, "task-failed", self.trouble, "error"))

    def note(
        self, kind: NoteKind, text: str, level: str = "warning", stream: int | None = None, data: Any = None
    ) -> None:
        """Report a note and store it."""
        note = Note(self.writer.now(), kind, self.writer.masker.text(text), level, stream, data=data)
        self.report(note)
        self.append(note)


class NullJournal(Journal):
    """Stores and reports nothing. It serves an exchange that is passed on without being recorded."""

    def __init__(self, like: Journal) -> None:
        super().__init__(like.writer, lambda news: None, None)

    def next_stream(self) -> int:
        return 0

    def append(self, *records: Record) -> None:
        pass


def open_journal(
    output: Path | None,
    *,
    force: bool,
    command: Sequence[str],
    label: str,
    report: Reporter,
    tap: Tap | None = None,
    profile: "Profile | None" = None,
) -> Journal:
    def on_trouble(trouble: str) -> None:
        report(Note(None, "trouble", trouble, "error"))

    header, secrets = Header(origin="proxy", command=[*command]), list[str]()
    if profile:  # these bring in every dialect, for which the start of a `run` should not wait
        from ratatoskr.dialects.profiles.loading import header_for, keys_of

        header, secrets = header_for(profile, "proxy", [*command]), [*keys_of(profile).values()]
    return Journal(
        Writer(output, header, force=force, label=label, secrets=secrets, on_trouble=on_trouble), report, tap
    )
