import re
from pathlib import Path
from typing import get_args

import zstandard

from ratatoskr import open_recording
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.records import Close, Note, NoteKind
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import index
from tests.recording.support import read
from tests.support import ROOT, saved

# The proxy of 0.1.0 wrote it, with a fault on each request, and was killed; its `pack` closed it. Never make it again.
RELEASED = Path(__file__).with_name("version-1-faults.sse.zst")


def test_a_released_file_gains_the_fields_that_it_said_in_prose():
    records, _ = read(RELEASED)
    faults = [(note.stream, note.data) for note in records if isinstance(note, Note) and note.kind == "fault"]
    assert faults == [(0, "cut"), (1, "status"), (2, None), (3, "stall")]
    assert [close.how for close in records if isinstance(close, Close)] == ["cut", "complete", "complete", "died"]


def test_a_released_file_has_the_findings_that_it_had():
    with RecordingReader.open(RELEASED) as reader:
        timeline = index(reader)
        found = [(report.code, "on purpose" in report.cause) for report in Checker(timeline).reports(timeline.last)]
    assert found == [("connection-lost", True), ("http-error", True), ("recorder-died", False)]


def test_the_cut_that_conform_made_is_known_and_a_field_outranks_the_words(tmp_path):
    notes = [Note(0, "fault", "cutting the connection after 2 events"), Note(1, "fault", "injected cut@1", data="drop")]
    assert [note.data for note in read(saved(tmp_path / "f", notes))[0][:2]] == ["cut", "drop"]


def test_the_docs_list_every_kind_of_note():
    table = (
        (ROOT / "docs/maintainers/format.md").read_text("utf-8").partition("| note `kind` |")[2].partition("\n\n")[0]
    )
    listed = re.findall(r"`([a-z-]+)`", "".join(re.findall(r"(?m)^\|[^|]*", table)))
    assert sorted(listed) == sorted(get_args(NoteKind))


def test_a_real_file_of_format_1_2_opens_whole():
    # `run` wrote it, from a Python program that calls a tool over HTTP and then crashes. Never make it again.
    path = Path(__file__).with_name("version-1.2-program.sse.zst")
    records, reader = read(path)
    assert (reader.version, records[0].folder, records[0].time_zone) == ((1, 2), "/tmp/shop", "Europe/Oslo")
    with open_recording(path) as recording:
        program, turns, (crash,) = recording.program(), recording.turns(), recording.findings()
        assert (program.exit, program.exception.type, program.exception.line) == (1, "KeyError", 31)
        assert (crash.code, crash.turn, crash.source.file, crash.source.line) == ("program-crashed", 2, "agent.py", 31)
        assert [(turn.parent, turn.site.function) for turn in turns] == [(None, "post"), (0, "post"), (0, "post")]
        assert recording.output("stdout") == "ordering {'tree': 'oak', 'count': 2}\n"
        assert recording.output("stderr").startswith("using [masked-2]\nTraceback")
        bodies = b"".join(recording.body(stream) for stream in range(3))
    with zstandard.open(path) as plain:
        assert plain.read() == bodies
