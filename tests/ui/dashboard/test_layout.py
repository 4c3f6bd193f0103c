import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.ui.dashboard.layout import markdown
from ratatoskr.ui.dashboard.layout.code import highlighted
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock, Viewport
from ratatoskr.ui.dashboard.layout.lines import DECORATION, Fragment, Line, fragments_of, with_details, wrap
from ratatoskr.ui.dashboard.layout.long_text import LongText


def laid_out(text, length):
    block = text.block(length)
    return [line for piece in range(block.count) for line in block.lines(piece)]


def lines_of(text, width=40, form="markdown"):
    return laid_out(LongText(text, width, form), len(text))


def texts(lines):
    return [line.text.rstrip() for line in lines]


def styled(fragments):
    return [(character, fragment.role.split()) for fragment in fragments for character in fragment.text]


def prose(count, vocabulary=("oak", "squirrel", "and", "the", "木の実", "runs,")):
    return " ".join(random.Random(1).choices(vocabulary, k=count))


def test_markdown_reads_as_a_chat_client_shows_it():
    source = (
        "\n\n## Nuts\nSome **bold**, `code`, <b>html</b> and [a link](http://a.test).\n"
        "- one item that is long enough to wrap round\n  2. two\n> quoted\n\n---\n"
        "| nut | count |\n| --- | ---: |\n| acorn | 12 |\n```python\nx = 1\n```\nafter"
    )
    assert texts(lines_of(source)) == [
        "Nuts",
        "Some bold, code, <b>html</b> and a link",
        "(http://a.test).",
        "• one item that is long enough to wrap",
        "  round",
        "  2. two",
        "▎ quoted",
        "",
        "─" * 40,
        "nut   │ count",
        "──────┼──────",
        "acorn │ 12",
        " python",
        " x = 1",
        "after",
    ]


@pytest.mark.parametrize("form", ["plain", "markdown"])
def test_one_endless_line_wraps_with_no_seams(form):
    text = prose(4000)
    assert texts(lines_of(text, 37, form)) == texts(wrap(fragments_of(text), 37))


def test_emphasis_and_a_list_margin_carry_across_pieces():
    text = "- " + prose(2500, ("oak", "**very bold words**", "`some code`", "the", "elm"))
    whole = markdown.prose_line(text, 0, 40)
    assert [styled(line.fragments) for line in lines_of(text)] == [styled(line.fragments) for line in whole]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", 'def f():\n    """Start\n' + "    if this were code\n" * 40 + '    """\n    return "#" # it\'s\n'),
        ("js", "/* start\n" + "let a = 1\n" * 40 + "*/\nconst b = `x\n" + "let c\n" * 30 + "`\nlet d = '`'\n"),
        ("html", "<script>\n" + "let a = 1;\n" * 40 + "</script>\n<p>hi</p>\n"),
    ],
)
def test_highlighting_has_no_seams(language, code):
    code *= 2
    pieces = lines_of(f"```{language}\n{code}```", 80)[1:]
    whole = highlighted(code.removesuffix("\n"), 0, language)
    assert [styled(line.fragments)[1:] for line in pieces] == [styled(fragments) for fragments in whole]
    assert len({fragment.role for fragments in whole for fragment in fragments}) > 2


markup = st.sampled_from(
    ["\n", "\n\n", "```", "```py\n", "| a | b |\n", "|---|---|\n", "- ", "# ", "> ", "**", "`", "[a](b)", "\t", "\r\n",
     "\x1b[31m", "木", "🐿", "word ", "x" * 90, "word " * 500, "line\n" * 17, '"""', "\\*", "&amp;", "|"]
)  # fmt: skip


@given(st.lists(markup, max_size=25), st.sampled_from(["plain", "markdown", "code"]), st.integers(8, 60), st.data())
def test_scrubbing_back_shows_what_streaming_showed(deltas, form, width, data):
    whole, cut = "".join(deltas), data.draw(st.integers(0, len(deltas)))
    growing = GrowingText()
    streamed = LongText(growing, width, form)
    for position, delta in enumerate(deltas[:cut]):
        growing.add(position, delta)
        Viewport(tail=True).show(Document.of(streamed.block(growing.length)), 1)
    scrubbed = LongText(whole, width, form)
    at_the_end = laid_out(scrubbed, len(whole))
    assert texts(laid_out(scrubbed, growing.length)) == texts(laid_out(streamed, growing.length))
    assert not any("\x1b" in text or "\t" in text or "\r" in text for text in texts(at_the_end))
    if form != "markdown":
        assert all(cell_len(text) <= width for text in texts(at_the_end))
        shown = [
            fragment.offset + n
            for line in at_the_end
            for fragment in line.fragments
            if fragment.offset != DECORATION
            for n in range(len(fragment.text))
        ]
        assert shown == [at for at, character in enumerate(whole) if character not in "\n\t"]


def test_a_column_leads_back_to_its_source_character():
    source = "- 木 **bold** end"
    (line,) = lines_of(source)
    assert [source[line.offset_at(column)] for column in (2, 3, 5, 10, 99)] == ["木", "木", "b", "e", "d"]


def numbers(groups):
    def blocks(group):
        return [
            LazyBlock(0, list),
            LazyBlock(2, lambda piece: [Line([Fragment(str(group * 4 + piece * 2 + n))]) for n in range(2)]),
        ]

    return Document(groups, blocks)


def test_a_viewport_stays_at_the_end_until_it_is_scrolled_away():
    viewport = Viewport(tail=True)
    assert texts(viewport.show(numbers(3), 3)) == ["9", "10", "11"]
    viewport.scroll(-4)
    assert texts(viewport.show(numbers(5), 3)) == ["5", "6", "7"]
    viewport.scroll(99)
    assert texts(viewport.show(numbers(6), 3)) == ["21", "22", "23"]
    viewport.scroll_to(0.5)
    assert (texts(viewport.show(numbers(6), 3)), viewport.thumb) == (["12", "13", "14"], (0.5, 0.625))


def test_only_what_is_on_screen_is_laid_out():
    made = []
    document = Document(10**9, lambda group: made.append(group) or [LazyBlock(1, lambda piece: [Line()])])
    Viewport(tail=True).show(document, 5)
    assert len(made) == 6


def test_facts_break_between_one_another():
    lines = with_details([Fragment("done")], ["stop", "4.47 s"], 20, [Fragment("✔ ")])
    assert [line.text for line in lines] == ["✔ done · stop", "  4.47 s"]


def test_wrapped_json_hangs_from_its_indent():
    text = '{\n  "a": "one two three four five"\n}'
    lines = laid_out(LongText(text, 18, "code", "json"), len(text))
    rows = [line.text.rstrip() for line in lines]
    assert rows == ["{", '  "a": "one two', "    three four", '    five"', "}"]
