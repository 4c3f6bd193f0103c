import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.worddiff import excerpts, marked, word_diff

TEXTS = st.lists(st.sampled_from(["oak", "elm", " ", "\n", "0.5", ".", "木"]), max_size=12).map("".join)


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        ("It takes 48 hours.", "It takes 5 minutes.", "It takes [-48 hours-]{+5 minutes+}."),
        ("Be kind.", "Be kind. Be brief.", "Be kind.{+ Be brief.+}"),
        ("at 09:30\nin 0.25 s", "at 09:31\nin 0.25 s", "at [-09:30-]{+09:31+}\nin 0.25 s"),
        ("橡树很高", "榆树很高", "[-橡-]{+榆+}树很高"),
    ],
)
def test_whole_words_are_marked(before, after, shown):
    assert marked(word_diff(before, after)) == shown


@given(TEXTS, TEXTS)
def test_the_segments_spell_both_texts(before, after):
    segments = word_diff(before, after)
    assert "".join(segment.text for segment in segments if segment.kind != "added") == before
    assert "".join(segment.text for segment in segments if segment.kind != "removed") == after
    assert all(after.startswith(segment.text, segment.offset) for segment in segments if segment.kind != "removed")


def test_each_change_of_a_long_text_has_an_excerpt():
    lines = [f"line {number} of the poem\n" for number in range(5000)]
    changed = [line.replace("poem", "song") if number in (7, 4000) else line for number, line in enumerate(lines)]
    found = excerpts(word_diff("".join(lines), "".join(changed)), around=12)
    assert list(map(marked, found)) == [
        "…ne 7 of the [-poem-]{+song+}\nline 8 of t…",
        "…4000 of the [-poem-]{+song+}\nline 4001 o…",
    ]


def test_changes_far_apart_in_one_long_line_are_each_found():
    before = " ".join(f"w{n}" for n in range(5000))
    after = before.replace("w10 ", "").replace("w2500 ", "oak elm ").replace("w4990", "ash")
    changes = [segment.text.strip() for segment in word_diff(before, after) if segment.kind != "same"]
    assert changes == ["w10", "w2500", "oak elm", "w4990", "ash"]
