"""How often an inferred profile reads a reply as the dialect written for it does.

python tools/benchmarks/inference.py FILE...

Inference uses no dialect. Each file gets a profile of its own, and is right if all of its streamed turns are.
"""

import sys
import time
from collections import Counter

from ratatoskr.analysis.inference.drafting import draft_profile
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.profiles.loading import parse_profile
from ratatoskr.dialects.profiles.registry import dialect_of
from ratatoskr.recording.importers.sources import open_source
from ratatoskr.timeline.chooser import DialectChooser
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.timeline import Timeline


def indexed(path: str, chooser: DialectChooser) -> Timeline:
    indexer = Indexer(open_source(path), chooser)
    indexer.advance()
    return indexer.timeline


def meanings(timeline: Timeline) -> dict[str, object]:
    turns = [turn for turn in timeline.view() if turn.events]
    calls = [[(call.name, call.arguments) for call in turn.tool_calls] for turn in turns]
    return {"calls": calls} | {key: [getattr(turn, key) for turn in turns] for key in ("text", "thinking", "status")}


def main(paths: list[str]) -> None:
    right, tried, slowest = Counter[str](), 0, 0.0
    for path in paths:
        known = indexed(path, DialectChooser())
        if not any(turn.events for turn in known.turns):
            continue
        tried, start = tried + 1, time.perf_counter()
        try:
            profile = parse_profile(draft_profile(known, "new"), "new.toml", path)
        except RatatoskrError as error:
            print(f"{path}: {error}")
            continue
        slowest = max(slowest, time.perf_counter() - start)
        wanted, found = meanings(known), meanings(indexed(path, DialectChooser(dialect_of(profile))))
        for key in wanted:
            right[key] += found[key] == wanted[key]
            if found[key] != wanted[key]:
                print(f"{path}: {key}: {found[key]!r:.90}, not {wanted[key]!r:.90}")
    print(f"right, of {tried}: {dict(right)}; the slowest took {slowest:.2f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
