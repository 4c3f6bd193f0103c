import json
import os
import socket

import pytest

from ratatoskr.cli.backend import eval_command
from ratatoskr.client.evaluation.prompts import load_prompts
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer

PROMPTS = """
version = 1
prompt = [
    { name = "sum", text = "Sum?", reference = "forty-two" },
    { name = "ferry", text = "Ferry?", reference = "The ferry is late." },
    { name = "refused", text = "Refused?", reference = "no" },
    { name = "cut", text = "Cut?" },
    { name = "endless", text = "Endless?" },
]
"""
SCRIPT = """
dialect = "openai-chat"
turn = [
    { when = "Sum", repeat = true, steps = [{ text = "42." }] },
    { when = "Ferry", repeat = true, steps = [{ text = "the boat is late" }] },
    { when = "Refused", repeat = true, status = 429, json = { error = { message = "slow down" } } },
    { when = "Cut", repeat = true, steps = [{ text = "Half" }, { cut = true }] },
    { when = "Endless", repeat = true, steps = [{ text = "On" }, { wait = inf }] },
]
"""


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set.toml").write_text(PROMPTS)
    (tmp_path / "quick.toml").write_text(PROMPTS.replace('{ name = "endless"', "# "))


@pytest.fixture
def stub():
    with StubServer([parse_script(SCRIPT)]) as stub:
        yield stub


def evaluate(capsys, prompt_set, url, **options):
    eval_command(prompt_set, url, **{"profile": "openai-chat", "model": "elm", "as_json": True, **options})
    return json.loads(capsys.readouterr().out)


def test_failures_are_reported_and_never_stop_the_run(prompts, stub, tmp_path, capsys):
    report = evaluate(capsys, "quick.toml", stub.url, repeat=2, concurrency=3, output=tmp_path / "run.sse.zst")
    runs = {run["prompt"]: run for run in report["runs"]}
    assert report == json.loads((tmp_path / "run.report.json").read_bytes())
    assert (report["source"], report["settings"]["profile"], report["model"]) == ("stub", "openai-chat", "elm")
    assert (report["samples"], report["failures"], report["complete"]) == (8, 4, True)
    assert sorted(run["turn"] for run in report["runs"]) == list(range(8))
    assert [runs[name]["word_errors"] for name in ("sum", "ferry", "refused")] == [0, 1, None]
    assert report["word_error_rate"] == 0.2
    assert report["summary"]["first_token"]["count"] == 4
    assert "slow down" in runs["refused"]["error"]
    assert (runs["cut"]["status"], runs["cut"]["answer"], runs["cut"]["findings"]) == (
        "cut",
        "Half",
        ["connection-lost"],
    )


def test_a_sample_that_never_ends_is_given_up(tmp_path, stub, capsys):
    (tmp_path / "set.toml").write_text('prompt = [{ text = "Endless?" }, { text = "Endless?" }]')
    report = evaluate(capsys, str(tmp_path / "set.toml"), stub.url, seconds=0.2)
    assert [run["error"] for run in report["runs"]] == ["not finished after 0.2 s"] * 2
    assert report["failures"] == 2


def test_a_server_that_is_down_fails_every_sample(prompts, capsys):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://user:hunter2hunter2@127.0.0.1:{unheard.getsockname()[1]}"
        report = evaluate(capsys, "quick.toml", url)
    assert (report["source"], report["failures"], report["word_error_rate"]) == ("unknown", 4, None)
    assert "hunter2" not in json.dumps(report)


def test_against_a_baseline(prompts, stub, tmp_path, capsys):
    evaluate(capsys, "quick.toml", stub.url, report_path=tmp_path / "then.json")
    options = {"profile": "openai-chat", "model": "oak", "baseline_path": tmp_path / "then.json", "repeat": 2}
    eval_command("quick.toml", stub.url, report_path=tmp_path / "now.json", **options)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("the stub (not a real model) at http://127.0.0.1")
    assert {"the two runs differ in: model", "failures 2 of 4 4 of 8", "word error rate 20.0% 20.0%"} <= set(lines)
    assert json.loads((tmp_path / "now.json").read_bytes())["baseline"]["failures"] == [2, 4]


def test_bad_files_are_refused_before_anything_is_sent(prompts, stub, tmp_path):
    (tmp_path / "old.json").write_text("{}")
    for options, why in [
        ({"baseline_path": tmp_path / "old.json"}, "is not a report"),
        ({"report_path": tmp_path / "old.json"}, "exists; pass --force"),
        ({"report_path": tmp_path / "no" / "new.json"}, "there is no folder"),
    ]:
        with pytest.raises(RatatoskrError, match=why):
            eval_command("set.toml", stub.url, **options)
    assert not stub.requests


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("[[prompt]\n", "line 1"),
        ("version = 1", "prompt: is missing"),
        ('[[prompts]]\ntext = "a"', "did you mean prompt\\?"),
        ('version = 2\nprompt = [{ text = "a" }]', "version"),
        ('prompt = [{ text = "a", refrence = "b" }]', "refrence: unknown key; did you mean reference"),
        ('prompt = [{ text = "a", reference = "?" }]', "has no words"),
        ('prompt = [{ text = "a", name = "x" }, { text = "b", name = "x" }]', "2 prompts are named 'x'"),
    ],
)
def test_a_bad_prompt_set(tmp_path, text, why):
    (tmp_path / "set.toml").write_text(text)
    with pytest.raises(RatatoskrError, match=why):
        load_prompts(str(tmp_path / "set.toml"))


def test_the_set_that_ships():
    assert any(prompt.reference for prompt in load_prompts("basic").prompts)
    with pytest.raises(RatatoskrError, match="give a TOML file, or basic"):
        load_prompts("basics")


@pytest.mark.real
def test_against_llama_server(tmp_path, capsys):
    url = os.environ.get("RATATOSKR_LLAMA") or pytest.skip("RATATOSKR_LLAMA is not set")
    (tmp_path / "set.toml").write_text('prompt = [{ text = "What is the capital of France?", reference = "Paris" }]')
    report = evaluate(capsys, str(tmp_path / "set.toml"), url, model=None, repeat=2, concurrency=2)
    assert (report["source"], report["samples"], report["failures"]) == ("live", 2, 0)
    assert report["summary"]["tokens_per_second"]["count"] == 2
    assert all("Paris" in run["answer"] for run in report["runs"])
