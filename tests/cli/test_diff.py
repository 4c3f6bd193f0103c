import json

import pytest
import typer

from ratatoskr.cli.analysis import diff_command
from tests.support import chat_reply, exchange, run, saved


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "late", exchange(chat_reply("It is ", "late.")))
    saved(tmp_path / "slow", exchange(chat_reply("It is ", "late."), step=20_000))
    saved(tmp_path / "early", exchange(chat_reply("It ", "is ", "early\x1b.")))


def test_timing_is_shown_and_is_no_difference(runs, capsys):
    diff_command("late", "slow")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "first token (TTFT) 30 ms → 60 ms +100%" in lines
    assert lines[2] == "no difference in 1 turn"


def test_a_difference_names_the_event_and_exits_1(runs, capsys):
    with pytest.raises(typer.Exit) as exit:
        diff_command("late", "early")
    lines = capsys.readouterr().out.splitlines()
    assert exit.value.exit_code == 1
    assert lines[5:8] == [
        "  text: from character 6, at event 2 of A and event 3 of B",
        '    - "It is late."',
        '    + "It is early\\u001b."',
    ]
    assert lines[2] == "1 of 1 turn changed; the first difference is at turn 0, event 2 of A and event 3 of B (text)"


@pytest.mark.parametrize(("files", "side", "sign"), [(("late", "more"), "B", "+"), (("more", "late"), "A", "-")])
def test_a_turn_that_one_run_lacks_is_shown_with_its_run_and_its_reply(runs, tmp_path, capsys, files, side, sign):
    extra = exchange(chat_reply("Good night."), stream=1, start=90_000)
    saved(tmp_path / "more", exchange(chat_reply("It is ", "late.")) + extra)
    with pytest.raises(typer.Exit):
        diff_command(*files)
    assert capsys.readouterr().out.splitlines()[2:6] == [
        f"1 of 2 turns changed; the first difference is turn 1 of {side}, which the other run lacks",
        "",
        f"turn 1 of {side}: only in {side}",
        f"  {sign} Good night.",
    ]


def test_shape_ignores_what_was_said_but_not_a_missing_event(runs, tmp_path):
    ran = run("diff", "late", "early", "--shape", "--json")
    assert ran.returncode == 0 and json.loads(ran.stdout).items() >= {"same": True, "first": None}.items()
    saved(
        tmp_path / "unfinished", exchange([b"".join(chat_reply("It is ", "late.")).replace(b"data: [DONE]\n\n", b"")])
    )
    ran = run("diff", "late", "unfinished", "--shape")
    assert ran.returncode == 1 and b"event type: [DONE]" in ran.stdout
