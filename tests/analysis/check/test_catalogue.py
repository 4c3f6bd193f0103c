"""Run this module to rewrite the reference in docs/findings.md."""

import re
import sys
from itertools import groupby

import pytest

from ratatoskr.analysis.check import rules
from ratatoskr.analysis.check.candidates import RequestRule
from ratatoskr.analysis.check.catalogue import catalogue, kind_of, rules_of
from ratatoskr.analysis.check.explain import explanation_of
from ratatoskr.analysis.check.rule import RunRule, TextRule, TurnRule
from ratatoskr.core.wire.faults import FAULT_HELP
from tests.analysis.check.support import check, reply, saying
from tests.support import ROOT

PAGE = ROOT / "docs" / "findings.md"
SOURCE = ROOT / "src" / "ratatoskr"
HEADING = "## Codes\n"


def codes_section():
    lines = [HEADING, "<!-- Generated from the rules' files by: python -m tests.analysis.check.test_catalogue -->\n"]
    in_order = sorted(catalogue().values(), key=lambda kind: (kind.group, kind.code))
    groups = {group.capitalize(): list(kinds) for group, kinds in groupby(in_order, key=lambda kind: kind.group)}
    lines += ["| group | codes |", "| --- | --- |"]
    for group, kinds in groups.items():
        lines.append(f"| {group} | {', '.join(f'[{kind.code}](#{kind.code})' for kind in kinds)} |")
    for group, kinds in groups.items():
        lines.append(f"\n### {group}")
        for kind in kinds:
            lines += entry_for(explanation_of(kind))
    return "\n".join(lines) + "\n"


def entry_for(explanation):
    title = explanation.title[0].upper() + explanation.title[1:]
    yield f"\n#### {explanation.code}\n\n**{title}** ({explanation.severity})."
    yield from (f"\n{paragraph}" for paragraph in explanation.paragraphs)
    yield f"\n```text\n{explanation.example}\n```\n"
    yield from (f"- {remedy.cause} **Try:** {remedy.advice}" for remedy in explanation.causes)


def test_every_code_that_a_reader_reports_is_in_the_catalogue():
    """test_explain.py shows the reverse: that every code in the catalogue can be reported."""
    first_argument = re.compile(r'(?:inding\(|\._once\(|Code = )\s*"([a-z0-9-]+)"')
    paths = [*(SOURCE / "dialects").rglob("*.py"), *(SOURCE / "timeline").rglob("*.py")]
    reported = {code for path in paths for code in first_argument.findall(path.read_text("utf-8"))}
    assert "doubled-start" in reported
    assert reported <= catalogue().keys()


def test_rules_run_in_the_declared_order_and_the_others_after_them_by_name():
    names = {base: [rule.__name__ for rule in rules_of(base)] for base in (RunRule, TurnRule, TextRule, RequestRule)}
    assert names[TurnRule][:3] == ["Endings", "Stalls", "Bursts"]
    assert names[RunRule] == sorted(names[RunRule])
    assert set(rules.ORDER) <= {name for group in names.values() for name in group}


def test_every_mark_is_a_pattern_that_needs_something_to_match():
    assert not [code for code, kind in catalogue().items() if kind.mark and re.search(kind.mark, "")]


def test_a_finding_is_injected_only_by_faults_that_exist():
    assert {fault for kind in catalogue().values() for fault in kind.injected_by} <= set(re.findall(r"\w+", FAULT_HELP))


def test_a_code_from_another_package_s_dialect_is_a_warning():
    assert (kind_of("acorn-dropped").code, kind_of("acorn-dropped").severity) == ("acorn-dropped", "warning")


def test_the_docs_list_every_code():
    assert PAGE.read_text("utf-8").endswith(codes_section()), "run: python -m tests.analysis.check.test_catalogue"


NEW_FILE = """
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule, TextRule, TurnRule

WORDS = dict(group="content", severity="note", explanation="It is rude.", example="", cause="Haste.", advice="Wait.")
SAID_BEFORE = FindingKind(code="said-before", title="a reply is repeated", **WORDS)
SHOUTING = FindingKind(code="shouting", title="the text shouts", **WORDS)
SHORT = FindingKind(code="short", title="the reply is short", **WORDS)


class Repeats(RunRule):
    before = None

    def close(self, stream, position):
        text = self.timeline.turns[stream.turn].view(position).text
        if text == self.before:
            self.findings.add(SAID_BEFORE, text, position)
        self.before = text


class Shouts(TextRule):
    def grow(self, new, start, upto):
        if "!" in new:
            self.findings.add(SHOUTING, "!", self.text.position_of(start + new.index("!")))


class Short(TurnRule):
    def terminal(self, position):
        if len(self.turn.view(position).text) < 3:
            self.findings.add(SHORT, "", position)
"""


@pytest.fixture
def new_file(tmp_path, monkeypatch):
    (tmp_path / "manners.py").write_text(NEW_FILE)
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
    catalogue.cache_clear(), rules_of.cache_clear()
    yield
    del sys.modules[f"{rules.__name__}.manners"]
    catalogue.cache_clear(), rules_of.cache_clear()


def test_one_new_file_adds_findings_and_their_manual(new_file):
    replies = [saying("High ", "tide!"), saying("No"), saying("No")]
    records = [each for n, facts in enumerate(replies) for each in reply("anthropic", facts, stream=n, start=n * 10**6)]
    found = [(report.turn, report.code) for report in check(records)]
    assert found == [(0, "shouting"), (1, "short"), (2, "short"), (2, "said-before")]
    assert "#### shouting\n\n**The text shouts** (note).\n\nIt is rude." in codes_section()


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADING)[0] + codes_section(), "utf-8")
