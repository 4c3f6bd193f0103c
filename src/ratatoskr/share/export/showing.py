"""What `show` prints: a transcript, an overview or JSON, of the whole run or of part of it."""

from collections.abc import Iterator
from itertools import islice

from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import overview, rows_of, spend_in_words
from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.printing import Terminal
from ratatoskr.share.export.text import transcript
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tree import Branch
from ratatoskr.timeline.turn import Thread

MOST_LINES = 300  # on a terminal


class Showing:
    def __init__(self, timeline: Timeline, position: int, turn: int | None = None, thread: int | None = None) -> None:
        self._timeline, self._position, self._ledger = timeline, position, Ledger(timeline)
        self._thread = None if thread is None else timeline.thread_numbered(thread)
        self._is_one_turn = turn is not None
        chosen = timeline.turns if turn is None else [timeline.turn_numbered(turn)]
        if self._thread:
            chosen = [each for each in chosen if each.lineage and each.thread is self._thread]
            if not chosen:
                raise RatatoskrError(f"turn {turn} is not in thread {thread}")
        self.turns = [each for each in chosen if each.position <= position]

    def as_json(self) -> JsonObject:
        ledger, position = self._ledger, self._position
        threads = dict.fromkeys(turn.thread for turn in self.turns if turn.lineage.at(position))
        return {
            "turns": [ledger.turn_view(turn, position) for turn in self.turns],
            "threads": [ledger.thread_view(each, position) for each in sorted(threads, key=lambda each: each.number)],
            "totals": ledger.of_turns(self.turns, position),
        }

    def transcript(self) -> Iterator[str]:
        return transcript(self._timeline, self.turns, self._position)

    def overview(self, out: Terminal, most: int | None = None) -> Iterator[str]:
        whole = rows_of(self._timeline, self._position, self._thread)
        rows = [Branch(0, turn) for turn in self.turns] if self._is_one_turn else list(whole)
        yield from overview(self._ledger, rows[:most], self._position, out)
        if most and len(rows) > most:
            yield f"and {units.counted(len(rows) - most, 'more row')}"
        turns = [row.node for row in rows if not isinstance(row.node, Thread)]
        yield " · ".join(spend_in_words(self._ledger.of_turns(turns, self._position)))

    def bounded(self, out: Terminal) -> Iterator[str]:
        """The transcript if it is short. Else the overview, or the start of the only turn."""
        lines = list(islice((line for block in self.transcript() for line in block.split("\n")), MOST_LINES + 1))
        if sum(len(line) // out.width + 1 for line in lines) <= MOST_LINES:
            yield from lines
        elif len(self.turns) > 1:
            yield from self.overview(out, MOST_LINES)
            yield out.paint("The transcript is long: pick with --turn N or --thread N, or pass --all.", dim=True)
        else:
            yield from "\n".join(lines[:MOST_LINES])[: MOST_LINES * out.width // 2].split("\n")
            yield out.paint("Cut short here: pass --all, or pipe it.", dim=True)
