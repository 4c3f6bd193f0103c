import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.timeline.versions import as_word_diff, compare, paired_lines, pointing_at, shortened

WORDS = st.lists(st.sampled_from(["oak,", "elm,", "ash," * 200, "木"]), max_size=10).map("".join)
KEY = "sk-ant-api03-" + "x7Qp" * 12


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        ("An oak. \n", "An oak.", "An oak.[-·↵\n-]"),
        ("It is 1\u00a0200 m", "It is 1 200 m", "It is 1[-⟨U+00A0⟩-]{+·+}200 m"),
        ("an old oak tree here", "an odd elm tree here", "an [-old oak-]{+odd elm+} tree here"),
        ("the caf\u00e9 here", "the cafe\u0301 here", "the [-caf⟨U+00E9⟩-]{+cafe⟨U+0301⟩+} here"),
        ("a\u200bb\x1b oak", "a\u200bb\x1b elm", "a⟨U+200B⟩b⟨U+001B⟩ [-oak-]{+elm+}"),
        ("Use the stairs today.", "No signal at all here!", "[-Use the stairs today.-]{+No signal at all here!+}"),
        (f"use {KEY} now", f"use {KEY} later", "use [masked] [-now-]{+later+}"),
        ("oak", None, "[-oak-]"),
    ],
)
def test_every_difference_can_be_seen(before, after, shown):
    assert as_word_diff(compare(before, after)) == shown


@given(WORDS, WORDS)
def test_both_versions_stay_whole_however_they_are_cut_and_grouped(before, after):
    stretches = compare(before, after)
    short = shortened(stretches)
    for view in (stretches, short, [stretch for line in paired_lines(short) for stretch in line]):
        assert ("".join(part.before for part in view), "".join(part.after for part in view)) == (before, after)


def test_a_cut_keeps_what_surrounds_each_difference():
    before = " ".join(f"w{n}" for n in range(3000))
    shown = as_word_diff(shortened(compare(before, before.replace("w1000", "oak").replace("w2000", "elm"))))
    assert "w999 [-w1000-]{+oak+} w1001" in shown
    assert "w1999 [-w2000-]{+elm+} w2001" in shown
    assert len(shown) < 500


def test_a_quote_is_still_marked_after_a_key_before_it_is_masked():
    text = f"{{name}} has {KEY} and {{name}}."
    assert as_word_diff(pointing_at(text, len(text) - 7, len(text) - 1)) == "{name} has [masked] and {+{name}+}."
