import pytest

from ratatoskr.analysis.check.damage import damage_to, describe_damage

SAID = "High tide in Bodø is at noon today."


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ("High tide in Oban is at dusk today.", "with 2 words changed"),
        ("High tide in Bodø is at noon.", "with 1 word missing"),
        (f"{SAID} Take care.", "with 2 words added"),
        ("High tide in Bodø is at noon today!", "with some characters changed"),
        (f"{SAID}\n", "with different white space"),
        ("HightideinBodøisatnoontoday.", "with different white space"),
        ("High tide", "cut short, with 9 of its 35 characters"),
        ("High tide in Bod? is at noon today.", "with its non-ASCII characters garbled"),
        (SAID * 2, "with its text repeated"),
        ("", "empty"),
    ],
)
def test_a_change_is_put_into_words(sent, words):
    assert describe_damage(damage_to(SAID, sent), SAID, sent) == words
