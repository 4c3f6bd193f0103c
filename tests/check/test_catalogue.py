"""Run this module to rewrite the list of codes in docs/findings.md."""

import ast
import re
from itertools import groupby
from typing import get_args

from ratatoskr.check.catalogue import catalogue
from ratatoskr.dialects.facts import Code
from tests.support import ROOT

PAGE = ROOT / "docs" / "findings.md"
HEADING = "## Codes\n"


def codes_section():
    lines = [HEADING]
    for group, rules in groupby(catalogue().items(), key=lambda pair: pair[1].group):
        lines += [
            f"### {group.capitalize()}",
            "",
            "| code | usually | meaning and likely cause | try |",
            "| --- " * 4 + "|",
        ]
        for code, rule in rules:
            meaning = f"{rule.title[0].upper()}{rule.title[1:]}. {rule.cause}"
            lines.append(f"| `{code}` | {rule.severity} | {meaning} | {rule.advice} |")
        lines.append("")
    return "\n".join(lines)


def codes_that_rules_add():
    calls = [
        node
        for path in (ROOT / "src" / "ratatoskr" / "check").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("add", "_add", "_report") and node.args
    ]
    return {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}


def test_the_catalogue_has_exactly_the_codes_that_can_be_reported():
    assert catalogue().keys() == {*get_args(Code), *codes_that_rules_add()}


def test_every_mark_is_a_pattern_that_needs_something_to_match():
    assert not [code for code, rule in catalogue().items() if rule.mark and re.search(rule.mark, "")]


def test_the_docs_list_every_code():
    assert PAGE.read_text("utf-8").endswith(codes_section()), "run: python -m tests.check.test_catalogue"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADING)[0] + codes_section(), "utf-8")
