from ratatoskr.analysis.check.answer import as_one_answer
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.path import path_of
from ratatoskr.timeline.versions import as_word_diff
from tests.agents import LONG_THINKING, Agent, altering_its_thinking, one_by_one
from tests.support import timeline_of


def paths_of(agent):
    with timeline_of(one_by_one(agent)) as timeline:
        answer = as_one_answer(timeline, Checker(timeline).reports(timeline.last))
        return [path_of(timeline, answer, index, file="my run.sse.zst") for index in range(len(answer))]


def test_a_cause_has_both_versions_whole_and_its_consequence_shares_its_proof():
    cause, consequence = paths_of(altering_its_thinking())
    assert (cause.causes, cause.consequences, consequence.causes, consequence.text) == ([], [1], [0], None)
    assert "".join(stretch.before for stretch in cause.text.stretches) == LONG_THINKING.replace(" \n", "·↵\n")
    assert (cause.text.summary, cause.text.after_title) == ("2 differences", "sent (turn 1)")
    assert cause.proof == consequence.proof
    assert cause.proof.command == "ratatoskr resend 'my run.sse.zst' --turn 1 --repair"
    assert "ratatoskr" not in cause.advice


def test_a_fault_with_one_version_is_marked_in_its_whole_text():
    (path,) = paths_of(Agent(system="You help {customer_name} shop.").say("Hi").reply("Hello."))
    assert (path.text.before_title, as_word_diff(path.text.stretches)) == ("", "You help {+{customer_name}+} shop.")
