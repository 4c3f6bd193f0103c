import io
import json
from contextlib import contextmanager

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.recording.importers.sources import open_bytes, open_source
from ratatoskr.timeline.context import context_view
from ratatoskr.timeline.opening import open_timeline


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def at(second):
    return f"2026-03-01T09:00:{second:02}Z"


@contextmanager
def timeline_of(source, warn):
    """`source` is a path, a file's text or bytes, or a list of its JSON lines."""
    source = lines(source) if isinstance(source, list) else source
    source = source.encode() if isinstance(source, str) else source
    reader = open_bytes(io.BytesIO(source), "log") if isinstance(source, bytes) else open_source(source)
    with reader, open_timeline(reader, warn=warn) as timeline:
        yield timeline


class Opened:
    def __init__(self, source):
        self.warnings = []
        with timeline_of(source, self.warnings.append) as timeline:
            self.log, self.turns = timeline.reader.header.log, timeline.view()
            self.spend = Ledger(timeline).of_run(timeline.last)
            self.findings = Checker(timeline).reports(timeline.last)
            self.contexts = [context_view(timeline, turn) for turn in timeline.turns if turn.request.is_parsed]
            self.asides = [aside.text.at(timeline.last) for turn in timeline.turns for aside in turn.passages("aside")]
        self.serious = [finding.code for finding in self.findings if finding.severity != "note"]
        self.calls = [(call.name, call.arguments, call.result) for turn in self.turns for call in turn.tool_calls]

    def column(self, field):
        return [getattr(turn, field) for turn in self.turns]

    def given(self, turn):
        """The start of each part of the turn's context."""
        return [element.preview for element in self.contexts[turn].elements]
