"""Rules about assembled text. Each looks only at what is new, and is run by a regular expression or a search."""

import re
from bisect import bisect_right

from ratatoskr import jsontext
from ratatoskr.check.cumulative import Cumulative
from ratatoskr.check.findings import Findings
from ratatoskr.check.keys import check_for_keys, keys_in, report_key
from ratatoskr.check.markup import Markup
from ratatoskr.safetext import safe_line
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Part, Passage, ToolCall, Turn, text_of

_MOST_REPLACEMENTS = 1000  # deltas in one part; the count stops there
_LONGEST_KEY = 4096
_SEARCHED_BYTES = 256 * 1024  # of a body
_KEY_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
_AFTER_A_KEY = re.compile(r"[^\w.-]", re.ASCII)
_REPLACEMENT_SENT = re.compile(rb"\xef\xbf\xbd|\\u(?i:fffd)")
_ABOUT_REPLACEMENT = re.compile(r"(?i)fffd|replacement char|mojibake")


class Content:
    def __init__(self, findings: Findings, turn: Turn) -> None:
        self._findings = findings
        self._turn = turn
        self._parts = 0
        self._scans: list[_Scan] = []  # of the parts that can still grow
        self._ended: list[_Scan] = []
        self._calls: list[ToolCall] = []  # those with no result yet

    def advance(self, upto: int) -> None:
        parts = self._turn.parts
        while self._parts < len(parts) and parts[self._parts].position <= upto:
            part = parts[self._parts]
            self._scans.append(_Scan(self._findings, self._turn, part))
            self._parts += 1
            if isinstance(part, ToolCall):
                self._calls.append(part)
        for scan in self._scans:
            scan.advance(upto)
        if len(self._scans) > 1:
            self._retire()
        if self._calls:
            self._check_results(upto)

    def close(self, stream: Stream, position: int) -> None:
        for scan in (*self._ended, *self._scans):
            scan.close(position)
        self._ended = []
        is_generic = self._turn.dialect_at(position).is_generic
        # A recorder notes an echo of the key that was sent. Nothing has looked through a saved body.
        if is_generic or not stream.request.method:
            self._check_body(stream, position, is_generic)

    def _retire(self) -> None:
        """A passage is over once another follows it, but calls and other choices interleave."""
        runs = [scan for scan in self._scans if isinstance(scan.part, Passage) and scan.part.kind != "choice"]
        if over := set(runs[:-1]):
            self._ended += runs[:-1]
            self._scans = [scan for scan in self._scans if scan not in over]

    def _check_results(self, upto: int) -> None:
        waiting = []
        for call in self._calls:
            if not call.result or call.result[0][0] > upto:
                waiting.append(call)
                continue
            position, result = call.result[0]
            if self._findings.timeline.event_number(position) is not None:  # else it is the client's, and masked
                check_for_keys(self._findings, jsontext.display(result.result), position, "a tool's result")
        self._calls = waiting

    def _check_body(self, stream: Stream, close: int, is_generic: bool) -> None:
        findings, timeline, events = self._findings, self._findings.timeline, self._turn.events
        first, last = bisect_right(events, stream.position), bisect_right(events, close)
        if first == last:
            return

        def event_at(offset: int) -> int:
            return events[bisect_right(events, offset, first, last - 1, key=timeline.ends.__getitem__)]

        body = stream.body(0, min(stream.size, _SEARCHED_BYTES))
        if is_generic and (match := _REPLACEMENT_SENT.search(body)):
            findings.add("replacement-character", "it is in the event's data", event_at(match.start()), known=close)
        if not findings.has(self._turn.number, "key-echoed") and (key := next(keys_in(body.decode("latin-1")), None)):
            report_key(findings, key, "the body", event_at(key.start()), close)


class _Scan:
    """One part's text, and how much of it has been read."""

    __slots__ = ("_cumulative", "_findings", "_keys_read", "_markup", "_read", "_replaced", "_text", "_turn", "part")

    def __init__(self, findings: Findings, turn: Turn, part: Part) -> None:
        self.part = part
        self._findings = findings
        self._turn = turn
        self._text = text_of(part)
        self._read = self._keys_read = 0
        self._replaced: list[int] = []
        self._cumulative = Cumulative(findings, part.text) if isinstance(part, Passage) else None
        is_answer = isinstance(part, Passage) and part.kind in ("text", "choice")
        self._markup = Markup(findings, turn, self._text) if is_answer else None

    def advance(self, upto: int) -> None:
        start, end = self._read, self._text.length_at(upto)
        if end == start:
            return
        self._read = end
        new = self._text.slice(start, end)
        if "\ufffd" in new:
            self._check_replacements(new, start)
        # A key is judged once it is whole, so the last word waits.
        whole = start + len(new.rstrip(_KEY_CHARACTERS))
        if whole > start or end - self._keys_read > _LONGEST_KEY:
            self._check_keys(whole if whole > start else end, upto)
        if self._markup:
            self._markup.advance(start, end)
        if self._cumulative:
            self._cumulative.advance(end)

    def close(self, position: int) -> None:
        if self._keys_read < self._read:
            self._check_keys(self._read, position)
        if self._cumulative:
            self._cumulative.close(self._read, position)

    def _check_keys(self, end: int, position: int) -> None:
        start, self._keys_read = self._keys_read, end
        text = self._text.slice(start, end)
        for key in keys_in(text):
            after = _AFTER_A_KEY.search(text, key.end())
            known = self._text.position_of(start + after.start()) if after else position
            where = "the text" if isinstance(self.part, Passage) else "a tool call"
            report_key(self._findings, key, where, self._text.position_of(start + key.start()), known)

    def _check_replacements(self, new: str, base: int) -> None:
        text, at = self._text, new.find("\ufffd")
        while at >= 0 and len(self._replaced) < _MOST_REPLACEMENTS:
            position = text.position_of(base + at)
            self._replaced.append(position)
            delta_end = text.length_at(position)
            before = text.slice(max(base + at - 200, 0), base + at)
            if self._was_sent_so(position) and not self._is_on_purpose(before, position):
                around = before[-24:] + text.slice(base + at, min(delta_end, base + at + 24))
                self._findings.add("replacement-character", f'"{safe_line(around)}"', position)
            at = new.find("\ufffd", delta_end - base)

    def _was_sent_so(self, position: int) -> bool:
        """Bytes that are not UTF-8 read as U+FFFD too, and have their own finding."""
        item = self._findings.timeline.entry(position).item
        return bool(item and _REPLACEMENT_SENT.search(item.data))

    def _is_on_purpose(self, before: str, position: int) -> bool:
        asked = self._turn.asked.at(position)
        prompt = (asked and asked.prompt) or ""
        is_alone_in_code = before.endswith("`") and not before.endswith("``")
        return is_alone_in_code or "\ufffd" in prompt or bool(_ABOUT_REPLACEMENT.search(before + prompt))
