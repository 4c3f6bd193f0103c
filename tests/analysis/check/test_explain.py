"""`check --explain`, and the examples that it shows. Each example is its rule's test."""

import json
from contextlib import ExitStack

import pytest

from ratatoskr.analysis.check.catalogue import catalogue
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.explain import explanation_of
from ratatoskr.cli.analysis import check_command
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.timeline.indexer import index
from tests.analysis.check.notation import runs_in
from tests.analysis.check.support import opened

# An example shows its own finding and no other, except for those that always come with it.
REFUSALS = "context-overflow field-changed futile-retry malformed-request refused-change refused-part"
REFUSALS += " result-misplaced retry-storm session-lost stale-reference"
COMPANIONS = {code: {"http-error"} for code in REFUSALS.split()}
COMPANIONS |= {"idle-timeout": {"connection-lost"}, "done-twice": {"request-failed"}, "resume-misplaced": {"resumed"}}


def findings_in(example):
    with ExitStack() as files:
        timeline, *good = (index(files.enter_context(opened(run, origin="record"))) for run in runs_in(example))
        return Checker(timeline, against=good).reports(timeline.last)


@pytest.mark.parametrize("code", catalogue())
def test_a_finding_fires_on_its_example(code):
    found = findings_in(explanation_of(catalogue()[code]).example)
    assert {finding.code for finding in found} == {code} | COMPANIONS.get(code, set()), [f.message for f in found]


def test_a_reruns_miss_is_not_taken_for_a_refusal():
    """On this route a rerun answers a miss with 400, and its message quotes the request."""
    example = """\
request POST /v1/responses {"model": "elm", "previous_response_id": "resp_1", "temperature": 1, "input": "Wind?"}
(in the recording, the temperature was 0)
reply 400
  error: ratatoskr: the recording cannot answer this request: Invalid 'temperature'; resp_1 was not found
"""
    assert [finding.code for finding in findings_in(example)] == ["not-in-recording"]


def test_an_explanation_has_the_meaning_the_example_and_the_fix(capsys):
    check_command(explain="result-misplaced")
    kind, lines = catalogue()["result-misplaced"], capsys.readouterr().out.splitlines()
    assert lines[0] == f"warning[result-misplaced]: {kind.title}"
    assert lines[2].startswith("Another message comes between") and max(map(len, lines)) <= 100
    assert lines[lines.index("Example") + 2 :][:2] == ["  request", "    user: When is high tide?"]
    assert lines[-4:] == ["How to fix it", "", f"  cause: {kind.cause}", f"  try:   {kind.advice}"]


def test_an_explanation_as_json_lists_every_cause(capsys):
    check_command(explain="cut-by-limit", as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert list(printed) == ["code", "severity", "title", "paragraphs", "example", "causes"]
    assert len(printed["causes"]) == 1 + len(catalogue()["cut-by-limit"].when)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("histroy-lost", "did you mean history-lost?"),
        ("HISTORY_LOST", "did you mean history-lost?"),
        ("warning[stall]", "did you mean stall?"),
        ("loop", "did you mean call-loop, compaction-loop or text-loop?"),
        ("", "shown in brackets"),
        ("zzz", "shown in brackets"),
    ],
)
def test_a_near_miss_suggests_the_code(typed, hint):
    with pytest.raises(RatatoskrError) as refusal:
        check_command(explain=typed)
    assert hint in str(refusal.value)


def test_check_needs_a_file_or_a_code():
    with pytest.raises(RatatoskrError, match="ratatoskr check last"):
        check_command()
