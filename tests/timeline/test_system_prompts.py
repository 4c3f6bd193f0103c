import json

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.printing import Terminal
from ratatoskr.recording import store
from ratatoskr.share.export.terminal import RunPrinter
from ratatoskr.timeline.system_prompts import SystemPrompts
from tests.share.export.support import asking, command, user
from tests.support import chat_reply, exchange, saved, timeline_of

RULES = "\n".join(f"Rule {number}: answer the customer kindly, and do not guess." for number in range(700))


def conversation(*prompts, question="Is the oak in stock?", first=0):
    """A turn for each system prompt."""
    records, messages = [], []
    for number, prompt in enumerate(prompts, first):
        messages.append(user(f"{question} I ask for time number {number}."))
        body = asking(*([{"role": "system", "content": prompt}] if prompt else []), *messages)
        records += exchange(chat_reply(f"Answer {number}."), stream=number, start=number * 10**6, body=body)
        messages.append({"role": "assistant", "content": f"Answer {number}."})
    return records


def news(records):
    with timeline_of(records) as timeline:
        prompts = SystemPrompts()
        return [[(new.kind, new.text) for new in prompts.news_in(turn, timeline.last)] for turn in timeline.turns]


def test_a_prompt_is_given_once_and_then_only_where_it_changes():
    edited = RULES.replace("Rule 3:", "Law 3:").replace("Rule 600:", "Law 600:")
    first, same, clock, far_apart, gone = news(
        conversation(*[f"{RULES}\nIt is 09:30."] * 2, f"{RULES}\nIt is 09:31.", f"{edited}\nIt is 09:31.", "")
    )
    assert (first, same) == ([("system", f"{RULES}\nIt is 09:30.")], [])
    assert clock == [("system changed", "…, and do not guess.\nIt is [-09:30-]{+09:31+}.")]
    assert [line.partition(":")[0] for line in far_apart[0][1].splitlines()] == [
        "- Rule 3", "+ Law 3", "- Rule 600", "+ Law 600",
    ]  # fmt: skip
    assert gone == [("system changed", "the prompt is no longer sent")]


def test_another_thread_refers_to_the_turn_that_had_its_prompt():
    prompts = {"Which ash?": RULES, "How tall is an elm?": RULES, "Sell me a yew.": f"{RULES} Hurry."}
    records = []
    for number, (question, prompt) in enumerate(prompts.items()):
        records += conversation(prompt, question=question, first=number)
    _, same, alike = news(records)
    assert same == [("system", "(the same as in turn 0)")]
    assert alike[0][1].startswith("(from that of turn 0)\n…") and alike[0][1].endswith("{+ Hurry.+}")


def test_a_system_message_within_the_conversation_is_given_too():
    body = asking(user("Oak?"), {"role": "system", "content": "Be brief."}, user("Well?"))
    assert news(exchange(chat_reply("Yes."), body=body)) == [[("system", "Be brief.")]]


def test_show_context_and_find_all_reach_a_long_prompt(tmp_path):
    later = f"{RULES} Never mention mistletoe."
    path = saved(tmp_path / "run.sse.zst", conversation(RULES, RULES, later))
    store.remember_as_last(path)
    shown = command("show", path).stdout
    assert (shown.count("Rule 350:"), shown.count("{+ Never mention mistletoe.+}")) == (1, 1)
    assert "Rule 350:" in command("show", path, "--turn", 1).stdout
    assert command("context", path, "--system").stdout == f"{later}\n"
    assert json.loads(command("context", path, "--turn", 1, "--json").stdout)["elements"][0]["text"] == RULES
    for text, turn in (("rule 350: answer", 0), ("do not guess. never mention", 2)):
        found = json.loads(command("find", text, "--json").stdout)["matches"]
        assert [(match["turn"], match["kind"]) for match in found] == [(turn, "system")]


def test_on_a_terminal_a_long_prompt_does_not_push_the_conversation_out():
    with timeline_of(conversation(RULES)) as timeline:
        shown = "\n".join(RunPrinter(timeline, timeline.last).bounded(Terminal(80)))
    assert "Rule 0:" in shown and "Rule 350:" not in shown
    assert shown.index("context FILE --turn 0 --system") < shown.index("Answer 0.")


def test_context_says_so_if_there_is_no_prompt(tmp_path):
    with pytest.raises(RatatoskrError, match="turn 0 has no system prompt"):
        command("context", saved(tmp_path / "run.sse.zst", conversation("")), "--system")
