"""Report the credentials that the recorder, or the reader of an older file, found and noted in a reply."""

import re
from bisect import bisect_right

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule, TextRule
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import is_jwt, keys_in
from ratatoskr.core.records import Gap, Note
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Passage

KEY_ECHOED = FindingKind(
    code="key-echoed",
    group="content",
    severity="warning",
    title="the reply holds a credential",
    explanation="""
        The reply has an API key or a token in it. Whatever logs, stores or displays the reply now has the key too.

        Obvious samples such as `sk-your-key-here` are not reported. A JWT is only a note, because signed URLs carry
        them.
    """,
    example="""
        request
          user: What is in my .env file?
        reply
          assistant: It has the key sk-proj-«9fQ2xLm7Vb3N × 2»
    """,
    cause="An error message quotes the request's headers, or the key reached the model through a prompt or a tool.",
    advice=(
        "Rotate the key. "
        "The recording keeps the model's stream as it came, so share only what `ratatoskr export` writes."
    ),
    shows_bytes=False,
    survives_gap=True,
)

_LONGEST_KEY = 4096
_KEY_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
_AFTER_A_KEY = re.compile(r"[^\w.-]", re.ASCII)


class KeysNoted(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "key-echoed":
            severity: Severity | None = "note" if note.level == "info" and note.data else None
            self.findings.add(KEY_ECHOED, note.text, self._event_of(note, position), known=position, severity=severity)

    def _event_of(self, note: Note, position: int) -> int:
        """The position of the event in which the credential starts, or else that of the note."""
        timeline, stream = self.findings.timeline, self.findings.timeline.stream_at(position)
        offset = jsontext.as_count(jsontext.as_object(note.data).get("offset"))
        if offset is None or stream is None or stream.turn is None:
            return position
        turn = timeline.turns[stream.turn]
        first, last = turn.event_count(stream.position), turn.event_count(position)
        number = bisect_right(turn.events, offset, first, last, key=timeline.ends.__getitem__)
        return turn.events[number] if number < last else position


class KeysInText(TextRule):
    """A key that is still in a text has escaped hiding, as one does that is split by a reconnection."""

    _searched = 0  # characters

    def grow(self, new: str, start: int, upto: int) -> None:
        end = start + len(new)
        whole = start + len(new.rstrip(_KEY_CHARACTERS))  # a key is judged once it is whole, so the last word waits
        if whole > start or end - self._searched > _LONGEST_KEY:
            self._search(whole if whole > start else end, upto)

    def close(self, stream: Stream, position: int) -> None:
        if self._searched < (end := self.text.length_at(position)):
            self._search(end, position)

    def _search(self, end: int, position: int) -> None:
        start, self._searched = self._searched, end
        text = self.text.slice(start, end)
        for key in keys_in(text):
            after = _AFTER_A_KEY.search(text, key.end)
            known = self.text.position_of(start + after.start()) if after else position
            where = "the text" if isinstance(self.part, Passage) else "a tool call"
            self.findings.add(
                KEY_ECHOED,
                f"{where} holds something shaped like a key, which starts with {key.value[:4]}",
                self.text.position_of(start + key.start),
                known=known,
                severity="note" if is_jwt(key.value) else None,
            )
