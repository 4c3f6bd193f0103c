"""Read back by DuckDB."""

import re
import sys

import duckdb
import pytest

from ratatoskr.core.errors import RatatoskrError
from tests.agents import Agent, one_by_one
from tests.share.export.support import command
from tests.support import ROOT, chat_reply, exchange, saved


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config" / "ratatoskr").mkdir(parents=True)
    (tmp_path / "config" / "ratatoskr" / "prices.toml").write_text("[elm]\ninput = 1000\noutput = 2000")
    (tmp_path / "runs" / "old").mkdir(parents=True)
    agent = Agent().say("A secret \ud83c").reply(calls=[("look", "up")]).reply("Quince.").say("More").refuse()
    saved(tmp_path / "runs" / "a.sse.zst", one_by_one(agent), started="2026-03-01T12:00:00+01:00")
    (tmp_path / "runs" / "old" / "b.sse").write_bytes(b"".join(chat_reply("Oak.")))


def query(sql):
    with duckdb.connect() as connection:
        return connection.sql(sql).fetchall()


def test_the_query_in_the_manual_runs_over_a_folder(runs):
    command("export", "runs", "runs/a.sse.zst", "-o", "turns.parquet")
    (sql,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs" / "sharing.md").read_text(), re.DOTALL)
    assert query(sql) == [("elm", 4, pytest.approx(0.03, abs=0.011), 0.04, 1)]
    columns = "recording, turn, parent, epoch(started), input_tokens, tools, findings, http_status"
    assert query(f"SELECT {columns} FROM 'turns.parquet'") == [
        ("runs/a.sse.zst", 0, None, 1772362800, 10, ["look"], [], 200),
        ("runs/a.sse.zst", 1, 0, 1772362801, 10, [], [], 200),
        ("runs/a.sse.zst", 2, 1, 1772362802, None, [], ["malformed-request", "http-error"], 400),
        ("runs/old/b.sse", 0, None, None, None, [], [], None),
    ]
    assert not re.search("secret|Quince|'up'|No\\.", str(query("FROM 'turns.parquet'")))


def test_content_comes_on_request(runs):
    command("export", "runs/a.sse.zst", "--content", "-o", "turns.parquet")
    rows = query("SELECT prompt, text, tool_calls ->> '$[0].arguments.input', error FROM 'turns.parquet'")
    assert (rows[0], rows[1][1], rows[2][3]) == (("A secret ?", "", "up", None), "Quince.", "HTTP 400: No.")


def test_a_bad_file_costs_only_its_own_rows_and_no_turns_still_make_a_table(runs, tmp_path):
    result = command(
        "export", "absent", saved(tmp_path / "idle.sse.zst", exchange([], role="tools")), "-o", "t.parquet"
    )
    assert (result.exit_code, "left out: cannot read absent" in result.stderr) == (2, True)
    assert query("SELECT count(cost) FROM 't.parquet'") == [(0,)]


def test_what_cannot_be_done_is_named(runs, monkeypatch):
    with pytest.raises(RatatoskrError, match="only --format parquet takes several"):
        command("export", "runs/a.sse.zst", "runs/old/b.sse", "--format", "html")
    monkeypatch.delitem(sys.modules, "ratatoskr.share.export.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "arro3.io", None)
    with pytest.raises(RatatoskrError, match="needs the parquet extra"):
        command("export", "runs", "-o", "turns.parquet")
