"""How a program ended, and every place that shows it."""

import json

import pytest
from msgspec.structs import replace

from ratatoskr import open_recording
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.records import Exit, Frame, Output, Raised, Start
from ratatoskr.recording.packing import pack
from ratatoskr.share.library import reading
from ratatoskr.timeline.outcome import outcome_of
from tests.share.export.support import asking, command, tool_conversation, user
from tests.support import chat_reply, exchange, saved, timeline_of

LINE = Frame("agent.py", 12, "main", "order = json.loads(reply)")
CRASH = Raised(
    9_000_000,
    "JSONDecodeError",
    "Expecting value",
    'Traceback (most recent call last):\n  File "agent.py", line 12, in main\nJSONDecodeError: Expecting value',
    [Frame("/usr/lib/python3.11/json/decoder.py", 3, library=True), LINE],
    process=7,
)


def turn(number, **fields):
    reply, body = ([b"{}"], {}) if fields.get("tool") else (chat_reply("Sure!"), asking(user(f"q{number}")))
    request, *rest = exchange(reply, body=body, stream=number, start=number * 10**6)
    return [replace(request, **fields), *rest]


def crashed_run():
    printed = Output(2_000_000, "writing to ash@acme-shop.com\n100%\n")
    return [Start(0, "/home/ash/shop", "/home/ash"), *turn(0), printed, CRASH, Exit(9_100_000, 1)]


@pytest.fixture
def crashed(tmp_path):
    return saved(tmp_path / "crashed.sse.zst", crashed_run())


@pytest.mark.parametrize(
    ("records", "status"),
    [
        ([Exit(1, 0)], None),
        ([CRASH, Exit(1, 0)], None),
        ([Exit(1, 2)], "failed"),
        ([replace(CRASH, caught=True), Exit(1, 2)], "failed"),
        ([Exit(1, signal="SIGINT")], "crashed"),
        ([Exit(1, signal="SIGTERM", stopped_by="SIGTERM")], "stopped"),
        ([Exit(1, signal="SIGTERM")], "stopped"),
        ([Exit(1, 143)], "stopped"),
        ([Exit(1, signal="SIGHUP", stopped_by="SIGHUP")], "stopped"),
        ([Exit(1, signal="SIGKILL", stopped_by="SIGTERM")], "crashed"),
        ([CRASH, Exit(1, 1, stopped_by="SIGTERM")], "crashed"),
        ([Raised(1, "KeyboardInterrupt"), Exit(1, signal="SIGINT", stopped_by="SIGINT")], "stopped"),
        ([CRASH, Exit(1, 1, stopped_by="SIGINT")], "crashed"),
    ],
)
def test_how_it_ended(records, status):
    with timeline_of(records) as timeline:
        outcome = outcome_of(timeline, timeline.last)
        assert (outcome and outcome.status) == status
        assert outcome_of(timeline, timeline.last - 1) is None


@pytest.mark.parametrize(
    ("traffic", "severity"),
    [
        (turn(0), "warning"),
        (exchange([], body=asking(user("q")), how="client-closed"), "error"),
        ([record for record in tool_conversation() if record.stream == 0], "error"),
    ],
    ids=["an idle server", "waiting for the model", "in a tool"],
)
def test_sigterm_is_no_crash_but_a_time_limit_in_the_middle_of_work_still_fails(traffic, severity):
    with timeline_of([*traffic, Exit(9_000_000, signal="SIGTERM", stopped_by="SIGTERM")]) as timeline:
        findings = Checker(timeline).reports(timeline.last)
    assert [(found.code, found.severity) for found in findings if "program" in found.code] == [
        ("program-stopped", severity)
    ]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"process": 7}, 1),
        ({"process": 8}, 0),
        ({"test": "test_other"}, 0),
        ({"tool": True, "frames": [Frame("tools.py", 3, "stock")]}, 0),
        ({"tool": True, "frames": [replace(LINE, line=11)]}, 1),
    ],
)
def test_the_reply_in_hand_is_the_last_that_this_code_received(later, expected):
    with timeline_of([*turn(0, process=7), *turn(1, **later), CRASH, Exit(9_100_000, 1)]) as timeline:
        assert outcome_of(timeline, timeline.last).turn.number == expected


def test_check_and_show_give_the_line_the_traceback_and_the_reply(crashed):
    checked = command("check", crashed)
    assert checked.exit_code == 1
    for words in ("error[program-crashed]", "--> agent.py:12", "| Traceback (most recent call last):", '"Sure!"'):
        assert words in checked.stdout
    assert json.loads(command("show", crashed, "--json").stdout)["program"] == {
        "exit": 1,
        "signal": None,
        "exception": {"type": "JSONDecodeError", "message": "Expecting value", "file": "agent.py", "line": 12},
    }
    for flags in ([], ["--overview"], ["--turn", 0]):
        assert "after turn 0, the program crashed with JSONDecodeError" in command("show", crashed, *flags).stdout
    assert "crashed" not in command("show", crashed, "--at", "turn:0").stdout
    assert "    writing to ash@acme-shop.com\n    100%\n" in command("show", crashed, "--program").stdout


@pytest.mark.parametrize("name", ["html", "markdown"])
def test_an_export_has_the_traceback(crashed, name):
    assert "line 12, in main" in command("export", crashed, "--format", name).stdout


def test_the_library_knows_the_crash_and_the_output(crashed):
    row, parts = reading.read_recording(crashed, to_search=True)
    assert (row.status, row.exception) == ("crashed", "JSONDecodeError: Expecting value")
    texts = {part.kind: part.text for part in parts}
    assert "line 12, in main" in texts["exception"] and texts["output"] == "writing to ash@acme-shop.com 100%"


def test_ls_sees_the_crash_of_a_run_that_it_reads_only_the_start_of(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_MOST_ENTRIES", 1)
    start, *rest = crashed_run()
    path = saved(tmp_path / "long.sse.zst", [start, *(Output(1, "line\n") for _ in range(30_000)), *rest])
    row, _ = reading.read_recording(path, to_search=False)
    assert (row.partial, row.status) == (True, "crashed")


def test_copies_keep_the_program_and_redact_cleans_it(crashed, tmp_path):
    pack(crashed)
    command("export", crashed, "-o", tmp_path / "copy.sse.zst")
    command("make-test", crashed, "-o", tmp_path / "test_a.py")
    for path in (crashed, tmp_path / "copy.sse.zst", tmp_path / "recordings" / "test_a.sse.zst"):
        with open_recording(path) as recording:
            assert recording.program().exception.line == 12 and "100%" in recording.output()

    def redacted(*flags):
        command("redact", crashed, "-o", tmp_path / "clean.sse.zst", "--force", *flags)
        return command("show", tmp_path / "clean.sse.zst", "--program").stdout

    assert "writing to" in (plain := redacted()) and "ash@acme-shop.com" not in plain
    assert "writing to" not in redacted("--drop", "output")
    assert not [words for words in ("writing to", "Expecting", "/home/ash") if words in redacted("--prose")]
