"""A vendor is one description, and the pools are made of the descriptions."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ratatoskr
from ratatoskr.dialects import vendors
from ratatoskr.dialects.demands import demands_of
from ratatoskr.dialects.facts import Usage
from ratatoskr.dialects.tokens import tokens_in

MANUAL = (Path(__file__).parents[2] / "docs/maintainers/architecture.md").read_text("utf-8")


def test_the_manuals_vendor_is_found_without_a_list_to_edit(tmp_path):
    package = shutil.copytree(Path(ratatoskr.__file__).parent, tmp_path / "ratatoskr")
    (package / "dialects/vendors/acme.py").write_text(
        re.search("(?s)## Adding a vendor.*?```python\n(.*?)```", MANUAL)[1]
    )
    usage = '"usage": {"prompt_tokens": 900, "completion_tokens": 1, "reused_tokens": 777}'
    body = (
        '{"choices": [{"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "out_of_room"}], '
        + usage
        + "}"
    )

    def output_of(*arguments):
        command = [sys.executable, "-m", "ratatoskr", *arguments, "-"]
        return subprocess.run(command, cwd=tmp_path, input=body, capture_output=True, text=True).stdout

    assert "note[cut-by-limit]" in output_of("check")
    assert re.search(r'"cached": ?777', output_of("show", "--json"))


def test_no_finish_reason_has_two_meanings():
    pairs = {
        (word, meaning)
        for vendor in vendors.VENDORS
        for meaning, words in vendor.finish_reasons.items()
        for word in words
    }
    assert len(pairs) == len(dict(pairs))


def test_no_host_belongs_to_two_vendors():
    for vendor in vendors.VENDORS:
        assert all(vendors.vendor_at(host.replace("*", "x")) is vendor for host in vendor.hosts)


@pytest.mark.parametrize("patterns", [vendors.THINKING_MARKUP, vendors.CALL_MARKUP, vendors.CONTROL_MARKUP])
def test_markup_starts_with_a_literal_character_and_has_no_group(patterns):
    for pattern in patterns:
        assert re.match(r"\\\W|[^\\(\[.^]", pattern) and not re.compile(pattern).groups


def test_the_lower_rank_counts_where_a_gateway_sends_two_vendors_fields():
    usage = {"cache_read_input_tokens": 2, "cached_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}
    assert tokens_in(Usage(10, 1, usage)).cached == 1
    limits = {"max_tokens": 5, "max_completion_tokens": 7}
    assert (demands_of(limits).limit.value, vendors.sampling_settings(limits)["max_tokens"]) == (7, 7)
