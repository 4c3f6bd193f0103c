from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.timing.glance import Glance
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import name_of
from ratatoskr.core.records import Exit
from tests.agents import Agent, delegating, one_by_one
from tests.support import timeline_of


def glance_at(*turns):
    with timeline_of(one_by_one(*turns)) as timeline:
        return Glance(timeline, Ledger(timeline), Checker(timeline).reports_of_each_turn()), timeline


def names(rows):
    return [" " * row.depth + name_of(row.node) for row in rows]


def test_threads_fold_and_sort_and_the_dearest_turn_marks_its_thread():
    glance, timeline = glance_at(*delegating("gpt-4o"))
    assert names(glance.rows()) == ["thread 0", " turn 0", "  thread 1", "   turn 1", " turn 2"]
    assert names(glance.rows(is_folded=lambda thread: thread.number == 1))[2:] == ["  thread 1", " turn 2"]
    assert names(glance.rows("cost")) == ["thread 0", " turn 0", " turn 2", "thread 1", " turn 1"]
    assert glance.describe_marks()["dearest"] == "dearest: turn 0, $0.0035"
    assert ["dearest" in glance.marks_of(thread) for thread in timeline.threads] == [True, False]
    assert glance.why_no_cost() == ""


def test_each_moment_counts_once():
    glance, timeline = glance_at(*delegating())
    split = glance.time_split
    assert sum(split) == timeline.clock_at(timeline.last) - glance.start
    assert (split.idle, split.tools > split.model > 0, split.waiting > 0) == (0, True, True)
    assert glance.why_no_cost().startswith("no cost for 3 turns: elm has no listed price")


def test_the_waterfall_ends_with_the_last_turn_and_not_with_the_program():
    records = one_by_one(*delegating())
    with timeline_of([*records, Exit(60_000_000, 0)]) as timeline:
        assert Glance(timeline, Ledger(timeline), []).end == records[-1].t


def test_a_loop_covers_all_of_its_rounds():
    agent = Agent().say("Go.").reply(calls=[("look", "up")])
    for _ in range(4):
        agent.reply(calls=[("look", "down")])
    glance, timeline = glance_at(agent)
    assert [glance.severity_of(turn) for turn in timeline.turns] == [None, *["warning"] * 4]
    assert glance.severity_of(timeline.threads[0]) == "warning"
