import csv
import json

import pytest

from ratatoskr.cli.analysis import stats_command
from tests.support import chat_reply, exchange, saved

REPLY = chat_reply("a", "b", "c")


@pytest.fixture
def files(tmp_path):
    """Replies with events 10, 20 and 30 ms apart, a slow failure, a cancel, and a request that is no reply."""
    first = exchange(REPLY) + exchange(REPLY, stream=1, start=10**6, step=20_000)
    second = exchange(REPLY, step=30_000) + exchange(REPLY[:3], stream=1, start=10**6, step=900_000, how="cut")
    second += exchange(REPLY[:2], stream=2, start=10**7, step=20_000, how="client-closed")
    second += exchange([b"{}"], stream=3, start=10**8, content_type="application/json")
    second[-4].method = "GET"
    return [str(saved(tmp_path / name, records)) for name, records in (("a.sse.zst", first), ("b.sse.zst", second))]


def test_json_across_files(files, capsys):
    stats_command(files, as_json=True)
    figures = json.loads(capsys.readouterr().out)
    summary = figures["summary"]
    assert (figures["samples"], figures["failures"]) == (5, 1)
    assert [turn["first_token"] for turn in figures["turns"]] == [0.03, 0.06, 0.09, 2.7, 0.06]
    assert summary["first_token"] == {"count": 4, "min": 0.03, "p50": 0.06, "p95": 0.0855, "p99": 0.0891, "max": 0.09}
    assert (summary["close"]["count"], summary["gap"]["count"], summary["gap"]["p50"]) == (3, 6, 0.02)
    assert summary["tokens_per_second"] == {"count": 0, "min": None, "p50": None, "p95": None, "p99": None, "max": None}


def test_the_table(files, capsys):
    stats_command(files)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "first token (TTFT) 4 60 ms 86 ms 89 ms 30 ms ▄·····█····▄ 90 ms" in lines
    assert "tokens a second not measured" in lines
    assert lines[-1] == "5 turns, 1 failed, 1 cancelled; --turns shows each one"


def test_csv_of_percentiles(files, capsys):
    stats_command(files, as_csv=True)
    rows = {row["marker"]: row for row in csv.DictReader(capsys.readouterr().out.splitlines())}
    assert (rows["first_token"]["p95"], rows["first_token"]["failures"]) == ("0.0855", "1")
    assert rows["time_per_token"]["p50"] == ""


def test_csv_of_turns_defuses_formulas(tmp_path, capsys):
    chunks = [chunk.replace(b'"elm"', b'"=SUM(1,2)"') for chunk in REPLY]
    stats_command([str(saved(tmp_path / "f.sse.zst", exchange(chunks)))], as_csv=True, turns=True)
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["model"], row["first_token"], row["tokens_per_second"]) == ("'=SUM(1,2)", "0.03", "")


def test_a_file_with_no_times_says_so(tmp_path, capsys):
    (tmp_path / "body.sse").write_bytes(b"".join(REPLY))
    stats_command([str(tmp_path / "body.sse")])
    text = capsys.readouterr().out
    assert text.count("not measured") == 11
    assert "no times were recorded" in text
