import json
from datetime import UTC, datetime

import pytest

from ratatoskr import RatatoskrError, open_recording
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.stats import covered
from ratatoskr.dialects import facts
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.tokens import Tokens, charges_in
from tests.agents import Agent, delegating, one_by_one
from tests.share.export.support import command
from tests.support import saved, timeline_of

DAY = datetime(2026, 6, 1, tzinfo=UTC)
COMPACTION = {"type": "compaction", "input_tokens": 900, "output_tokens": 70, "cache_read_input_tokens": 1}


@pytest.mark.parametrize(
    ("dialect", "counts", "raw", "expected"),
    [
        ("openai-chat", (9, 4), {}, Tokens(9, None, None, 4, None)),
        ("openai-chat", (9, 4), {"prompt_cache_hit_tokens": 8}, Tokens(9, 8, None, 4, None)),
        ("openai-chat", (9, 4), {"reasoning_tokens": 3, "total_tokens": 13}, Tokens(9, None, None, 4, 3)),
        ("openai-chat", (9, 4), {"reasoning_tokens": 3, "total_tokens": 16}, Tokens(9, None, None, 7, 3)),
        ("openai-chat", (9, 4), {"cached_tokens": True, "prompt_tokens_details": []}, Tokens(9, None, None, 4, None)),
        ("openai-chat", (9, 4), {"cached_tokens": "8", "reasoning_tokens": 3.0}, Tokens(9, 8, None, 4, 3)),
        ("openai-responses", (9, 4), {"input_tokens_details": {"cached_tokens": 0}}, Tokens(9, 0, None, 4, None)),
        ("anthropic", (9, 4), {"cache_read_input_tokens": 20, "cache_creation_input_tokens": 1}, Tokens(30, 20, 1, 4)),
        ("anthropic", (9, 4), {"iterations": [COMPACTION, {"input_tokens": 9}]}, Tokens(910, 1, None, 74)),
        ("gemini", (9, 4), {"toolUsePromptTokenCount": 90, "thoughtsTokenCount": 3}, Tokens(99, None, None, 4, 3)),
    ],
)
def test_tokens_mean_the_same_in_every_dialect(dialect, counts, raw, expected):
    charges = charges_in(facts.Usage(*counts, raw), DIALECTS[dialect].tokens)
    assert sum((charge.tokens for charge in charges), Tokens()) == expected


def test_kept_sums_equal_fresh_ones_at_any_position():
    agent = Agent()
    for number in range(70):
        agent.history = []
        agent.say(f"Number {number}?").reply("Yes.", usage=(number, 1))
    with timeline_of(one_by_one(agent)) as timeline:
        ledger = Ledger(timeline)
        for position in range(timeline.last, 0, -13):
            turns = timeline.turns[: timeline.turn_count(position)]
            assert ledger.of_run(position) == Ledger(timeline).of_turns(turns, position)


def test_tools_that_ran_in_parallel_count_once():
    assert covered([("a", 0, 3_000_000), ("b", 1_000_000, 2_000_000), ("c", 5_000_000, 6_000_000), ("d", 0, None)]) == 4


@pytest.fixture
def run(tmp_path):
    return saved(tmp_path / "run.sse.zst", one_by_one(*delegating("gpt-4o")), started=DAY.isoformat())


def test_show_has_threads_and_totals(run):
    shown = json.loads(command("show", run, "--json").stdout)
    threads = [(each["turns"], each["parent"], each["tool"], each["tokens"]["input"]) for each in shown["threads"]]
    assert threads == [([0, 2], None, None, 2200), ([1], 0, "ask", 500)]
    assert [turn["cost"] for turn in shown["turns"]] == [0.0035, 0.00175, 0.0032]
    assert (shown["totals"]["cost"], shown["totals"]["tokens"]["output"]) == (0.00845, 170)
    assert [turn["turn"] for turn in json.loads(command("show", run, "--json", "--thread", 0).stdout)["turns"]] == [
        0,
        2,
    ]
    with pytest.raises(RatatoskrError, match="there is no thread 2"):
        command("show", run, "--thread", 2)
    with open_recording(run) as recording:
        assert ([each.cost for each in recording.threads()], recording.context(2).parent) == ([0.0067, 0.00175], 0)


def test_the_overview_is_a_tree(run):
    lines = command("show", run, "--overview").stdout.splitlines()
    assert [line[:12].rstrip() for line in lines[1:6]] == [
        "thread 0",
        "  turn 0",
        "    thread 1",
        "      turn 1",
        "  turn 2",
    ]
    assert lines[2].endswith("$0.0035  calls ask")
    assert lines[6].endswith("2,700 in · 170 out · an estimated $0.0084")


def test_stats_reports_by_thread_and_model(run):
    stats = json.loads(command("stats", run, "--json").stdout)
    assert [(each["thread"], each["turns"]) for each in stats["threads"]] == [(0, 2), (1, 1)]
    assert [(each["model"], each["cost"]) for each in stats["models"]] == [("gpt-4o", 0.00845)]


def test_context_lists_each_part_with_its_state_and_origin(tmp_path):
    agent = Agent().say("One?").reply("An oak.").say("Two?")
    agent.system, agent.tools = "Be very brief.", []
    source = saved(tmp_path / "run.sse.zst", one_by_one(agent.reply("An elm.")))
    context = json.loads(command("context", source, "--turn", 1, "--json").stdout)
    assert [(each["pointer"], each["state"], each["bytes"], each["origin"]) for each in context["elements"]] == [
        ("/messages/0/content", "changed", 14, {"turn": 0, "event": None}),
        ("/messages/1/content", "kept", 4, {"turn": 0, "event": None}),
        ("/messages/2/content", "kept", 7, {"turn": 0, "event": 1}),
        ("/messages/3/content", "new", 4, {"turn": 1, "event": None}),
    ]
    assert ([each["pointer"] for each in context["dropped"]], context["shared_prefix"]) == (["/tools/0"], 0)
    assert "1 dropped, 1 changed, 1 new" in command("context", source).stdout
