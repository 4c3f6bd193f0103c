"""Gather a reply's deltas into passages, and take back what the server withdraws."""

from ratatoskr.dialects.facts import Into, OtherChoice, Withdraw
from ratatoskr.timeline.turn import Part, Passage, PassageKind


class PassageBuilder:
    def __init__(self, parts: list[Part]) -> None:
        self.current: Passage | None = None
        self._parts = parts
        self._into = Into("")
        self._by_key: dict[str, list[Passage]] = {}
        self._choices: dict[int, Passage] = {}
        self._mark: tuple[int, Passage | None, int] = (0, None, 0)  # how many parts there were, and the open passage

    def extend(self, kind: PassageKind, text: str, position: int) -> None:
        if not text:
            return
        voice = self._into.voice if kind == "text" else ""
        kind = kind if voice in ("", "commentary") else "aside"
        if self.current is None or self.current.kind != kind:
            self.current = Passage(kind, position, voice=voice)
            self._parts.append(self.current)
            if self._into.key:
                self._by_key.setdefault(self._into.key, []).append(self.current)
        self.current.text.add(position, text)

    def extend_choice(self, fact: OtherChoice, position: int) -> None:
        if fact.index not in self._choices:
            self._choices[fact.index] = Passage("choice", position, fact.index)
            self._parts.append(self._choices[fact.index])
        self._choices[fact.index].text.add(position, fact.text)

    def enter(self, into: Into) -> None:
        """A message that has only been interrupted by others goes on where it stopped."""
        earlier = self._by_key.get(into.key, [])
        goes_on = earlier and earlier[-1].withdrawn is None and isinstance(self._parts[-1], Passage)
        self._into, self.current = into, earlier[-1] if goes_on else None

    def mark(self) -> None:
        self._mark = (len(self._parts), self.current, self.current.text.length if self.current else 0)

    def withdraw(self, fact: Withdraw, position: int) -> None:
        count, shared, kept = self._mark
        self.current = None
        for part in self._by_key.pop(fact.key, []) if fact.key else self._parts[count:]:
            part.withdrawn = part.withdrawn or position
        if not fact.key and shared and shared.text.length > kept:  # what it held at the mark still stands
            shared.withdrawn = position
            self.extend(shared.kind, shared.text.slice(0, kept), position)
        self.mark()
