"""Every shortcut for a resent history gives what reading each request whole would give."""

import copy
import json
import random
import sys
from unittest.mock import patch

import pytest

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.verdict import verdict_as_json
from ratatoskr.core import resent
from ratatoskr.dialects import normalise
from ratatoskr.timeline import alignment, digests, request
from tests.agents import RESENDING, Agent, one_by_one
from tests.support import timeline_of

PROMPT = "Be brief. " * 30


def tick(agent, rng):
    agent.system = f"{PROMPT}It is {rng.randrange(24)}:{rng.randrange(60):02}."


def move_cache_marker(agent, rng):
    for message in agent.history:
        message.pop("cache_control", None)
    agent.history[-1]["cache_control"] = {"type": "ephemeral"}


def slide_window(agent, rng):
    del agent.history[: rng.randrange(min(len(agent.history), 3))]


def drop_the_end(agent, rng):
    del agent.history[max(len(agent.history) - rng.randrange(1, 4), 1) :]


def rewrite(agent, rng):
    at = rng.randrange(len(agent.history))
    agent.history[at] = json.loads(json.dumps(agent.history[at]).replace("tree", "bush"))


def double(agent, rng):
    agent.history.append(copy.deepcopy(rng.choice(agent.history)))


def swap(agent, rng):
    agent.history.append(agent.history.pop(rng.randrange(len(agent.history))))


def add_odd_message(agent, rng):
    mixed = {"role": "system", "content": [{"type": "text", "text": "Look."}, {"type": "image_url"}]}
    agent.history.insert(rng.choice([0, len(agent.history)]), rng.choice([{}, mixed]))


EDITS = [tick, tick, move_cache_marker, slide_window, drop_the_end, rewrite, double, swap, add_odd_message]


def interleaved_run(dialect, rng):
    agents = [Agent(dialect, PROMPT).say(f"Count the trees in wood {number}.") for number in range(2)]
    turns = []
    for number in range(30):
        agent = rng.choice(agents)
        if rng.random() < 0.1:
            agent = copy.copy(agent)  # a branch
            agent.history = copy.deepcopy(agent.history)
            agents.append(agent)
        if rng.random() < 0.6:
            rng.choice(EDITS)(agent, rng)
        if rng.random() < 0.1:
            agent.refuse()
        elif rng.random() < 0.6:
            agent.reply(f"I look at tree {number}.", calls=[("look", str(number))], result=f"A tree of {number} m.")
        else:
            agent.say(rng.choice(["Go on.", f"And tree {number}?"])).reply(f"Tree {number} is an elm.")
        turns.append(agent.turns[-1])
    return one_by_one(*turns)


def all_that_is_known(records):
    with timeline_of(records) as timeline:
        known = [timeline.view(), verdict_as_json(timeline, Checker(timeline).reports(timeline.last))]
        for turn in timeline.turns:
            sent = turn.request
            indexes = range(len(sent.digests))
            assert [sent.element(index) for index in indexes] == sent.elements
            assert list(map(digests.digest_of, sent.elements)) == sent.digests
            known += [sent.elements, sent.changes, sent.new_messages, sent.diverges_at, sent.unchanged_history]
            known += [(sent.origin(index), sent.same_message(index)) for index in indexes]
        return known


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("dialect", RESENDING)
def test_the_shortcuts_change_nothing(dialect, seed):
    records = interleaved_run(dialect, random.Random(f"{dialect} {seed}"))
    with (
        patch.object(resent, "SMALLEST_BODY", sys.maxsize),
        patch.object(request, "_MOST_UNSHARED", sys.maxsize),
        patch.object(digests.DigestedRequest, "repeated_spellings", None),
        patch.object(alignment._Aligner, "_has_one_edit", lambda self: False),
    ):
        plain = all_that_is_known(records)
    with patch.object(resent, "SMALLEST_BODY", 0), patch.object(request, "_MOST_UNSHARED", 2):
        assert all_that_is_known(records) == plain


@pytest.mark.parametrize("dialect", RESENDING)
def test_turns_share_their_history_though_each_replaces_a_reminder(dialect):
    agent, rng = Agent(dialect, PROMPT), random.Random(0)
    for number in range(40):
        tick(agent, rng)
        agent.say(f"Question {number}?").say(f"You have {40 - number} turns left.").reply(f"Answer {number}.")
        del agent.history[-2]
    with patch.object(resent, "SMALLEST_BODY", 0), timeline_of(one_by_one(agent)) as timeline:
        earlier, later = timeline.turns[-10].request, timeline.turns[-1].request
        assert later.history._shared is earlier.history._shared
        assert later.history._shared_length > 40
        assert later.parsed.history_section.values[5] is earlier.parsed.history_section.values[5]


def test_volatile_text_is_found_as_if_all_of_the_text_were_searched():
    words = ["Wednesday,", "September", "Sept.", "3rd", "12", "2031", "10:11", "pm", "/private/tmp/a", "/tmp/b", "-"]
    words += ["abcdefab-abcd-abcd-abcd-abcdefabcdef", "/var/folders/a/b/T/c", "\n", " " * 40, "prose " * 8, "xMay"]
    rng = random.Random(0)
    for _ in range(3000):
        text = rng.choice([" ", " ", ""]).join(rng.choices(words, k=6))
        assert normalise.without_volatile_text(text) == normalise._VOLATILE_TEXT.sub("\0", text)
