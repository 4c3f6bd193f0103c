import pytest

from ratatoskr.client.evaluation.prompts import word_errors, words


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Hello, World!", "hello world"),
        ("Don’t stop", "dont STOP."),
        ("Forty-two", "42"),
        ("one hundred and five", "105"),
        ("a thousand", "1,000"),
        ("two million three hundred thousand and twelve", "2300012"),
        ("three point five zero", "3.50"),
        ("one two three", "1, 2, 3"),
        ("twenty, one", "20 1"),
        ("nine and ten", "9 and 10"),
        ("pages 3-5", "pages three five"),
        ("50%", "fifty percent"),
        ("**Ｏｓｌｏ**", "oslo"),
        ("Straße", "STRASSE"),
    ],
)
def test_texts_that_are_the_same(one, other):
    assert words(one) == words(other) != []


@pytest.mark.parametrize(
    ("reference", "answer", "errors"),
    [
        ("the ferry is late", "the boat is late", (1, 4)),
        ("the ferry is late", "ferry is very late", (2, 4)),
        ("the ferry is late", "", (4, 4)),
        ("Oslo", "It is Oslo, I think.", (4, 1)),
        ("-5", "5", (1, 1)),
        ("3.5", "35", (1, 1)),
        ("東京です", "京都です", (2, 4)),
        ("नमस्ते दुनिया", "नमस्ते", (1, 2)),
    ],
)
def test_errors(reference, answer, errors):
    assert word_errors(reference, answer) == errors
