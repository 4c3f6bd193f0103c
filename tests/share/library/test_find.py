import json
import shlex
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from ratatoskr.recording.writer import Writer
from ratatoskr.share.library import reading
from ratatoskr.share.library.index import index_path
from ratatoskr.share.library.listing import listed
from ratatoskr.share.library.search import Filters, find
from tests.agents import Agent, one_by_one
from tests.recording.support import LIVE
from tests.share.export.support import command
from tests.support import chat_reply, exchange, saved


def recorded(path, *agents, **header):
    store.remember_as_last(saved(path, one_by_one(*agents), **header))
    return path


def found(*arguments):
    matches = json.loads(command("find", *arguments, "--json").stdout)["matches"]
    return [(match["path"].rpartition("/")[2][0], match["turn"]) for match in matches]


@pytest.fixture
def two(tmp_path):
    tides, trees = Agent(), Agent("anthropic", host="trees.example")
    tides.say('Is "low\ntide" at 5%?').reply(calls=[("look", "Škarvik 潮")], result="dry rocks").reply("Go at noon.")
    trees.extra = {"model": "rowan-2"}
    trees.say("Name a tree \x1b[2J\ud83c").reply("A quince.", thinking="Or a medlar?").say("More").refuse(
        message="Worn out"
    )
    return (
        recorded(tmp_path / "a it's.sse.zst", tides, started="2026-03-01T12:00:00"),
        recorded(tmp_path / "b.sse.zst", trees, started="2026-03-05T12:00:00"),
    )


def test_what_is_found(two):
    a0, a1, b0, b1 = ("a", 0), ("a", 1), ("b", 0), ("b", 1)
    expected = {
        "'\"LOW tide\" at'": [a0],
        "go at noon": [a1],  # across deltas
        "s\u030ckarv": [a0],  # sent as a JSON escape, and typed with a combining accent
        "潮": [a0],
        "%": [a0],
        "'dry rocks'": [a1],
        "medlar": [b0],
        "worn": [b1],
        "'quince OR tide*'": [],
        "--code http-error": [b1],
        "quince --code http-error": [],
        "more --code http-error": [b1],
        "--model ROWAN": [b0, b1],
        "--host https://trees.example/v1": [b0, b1],
        "--host :8000 noon": [a1],
        "--until 2026-03-01": [a0, a1],
        "--since 2026-03-02": [b0, b1],
        "--since 3h": [],
    }
    assert {line: found(*shlex.split(line)) for line in expected} == expected


def test_the_printed_line_replays_the_turn_and_text_stays_text(two):
    first, replay = command("find", "noon").stdout.splitlines()
    assert first == "2026-03-01 12:00 assistant: Go at noon."
    assert "Go at noon." in command(*shlex.split(replay)[1:]).stdout
    assert "tree ␛[2J" in command("find", "a tree").stdout


@pytest.mark.parametrize(
    ("line", "words"), [("", "say what to find"), ("--since soon", "takes a date"), ("--code stal", "mean stall")]
)
def test_a_bad_question_is_named(line, words):
    with pytest.raises(RatatoskrError, match=words):
        command("find", *line.split())


def test_a_warm_search_or_listing_reads_no_recording(two, monkeypatch):
    found("noon")
    monkeypatch.delattr(reading, "read_recording")
    assert found("quince") == [("b", 0)]
    assert [row["tokens"]["input"] for row in json.loads(command("ls", "--json").stdout)["recordings"]] == [20, 10]
    assert index_path().stat().st_mode & 0o077 == 0


def test_a_deleted_recording_leaves_no_text_and_a_replaced_one_is_read_again(two):
    assert found("quince")
    two[1].unlink()
    two[0].unlink()
    recorded(two[0], Agent().say("Hello").reply("A sloe."))
    assert (found("quince"), found("noon"), found("sloe")) == ([], [], [("a", 0)])
    assert b"quince" not in index_path().read_bytes()


def test_a_growing_recording_is_searched_as_it_stands():
    with Writer(None, LIVE) as writer:
        assert found("acorn") == []
        writer.append(*exchange(chat_reply("acorn")))
        assert len(found("acorn")) == 1
    assert [row.status for row in listed(store.known_with_status())] == ["done"]


@pytest.mark.parametrize("harm", ["deleted", "garbled", "cut", "a folder"])
def test_the_index_is_only_a_cache(two, harm):
    found("noon")
    data = index_path().read_bytes()
    index_path().unlink()
    if harm == "a folder":
        index_path().mkdir()
    elif harm != "deleted":
        index_path().write_bytes(data[:9000] if harm == "cut" else b"oak" * 999)
    assert found("noon") == [("a", 1)]


def test_an_unreadable_file_is_named_and_the_rest_are_searched(two):
    two[1].write_text("PASSWORD=noon")
    result = command("find", "noon")
    assert ("not searched" in result.stderr, "1 match in 1 recording" in result.stderr) == (True, True)


def test_searches_and_listings_at_once_agree(two):
    def work(number):
        files = store.known_with_status()
        return len(listed(files)) if number % 2 else find(files, Filters("tide"), None).total + 1

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == [2] * 16
    index = sqlite3.connect(index_path())
    assert index.execute("SELECT count(*) FROM parts WHERE text LIKE '%noon%'").fetchone() == (1,)
    index.close()
