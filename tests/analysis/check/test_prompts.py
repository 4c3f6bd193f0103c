import pytest

from tests.agents import Agent, one_by_one
from tests.analysis.check.support import check


def found(system="Be brief.", user="Hi"):
    return check(one_by_one(Agent(system=system).say(user).reply("Hello.")))


PLACEHOLDERS = [
    "{name}",
    "{{ user.name }}",
    "{{name}}",
    "${user.name}",
    "#{name}",
    "%(name)s",
    "%s",
    "{0}",
    "{{.Name}}",
]
PLACEHOLDERS += ["<%= name %>", "$user_name", "{price:.2f}", "{{USER}}", "{{$input}}"]
VALUES = ["undefined", "None", "null", "NaN", "<nil>", "<no value>", "[object Object]", "<shop.User object at 0x7f3a>"]
VALUES += ["<coroutine object load at 0x7f3a>"]


@pytest.mark.parametrize("slip", PLACEHOLDERS + VALUES)
def test_a_slip_is_found_in_system_and_user_text(slip):
    text = f"You work in a shop. The customer is {slip}. Be kind."
    code = "unfilled-placeholder" if slip in PLACEHOLDERS else "pasted-value"
    for (finding,) in (found(system=text), found(user=text)):
        assert (finding.code, finding.severity) == (code, "warning")
        assert finding.blame.offset == text.index(slip)


@pytest.mark.parametrize(
    "text",
    [
        "Use only this context.\n\n{context}\n\nQuestion: {question}",
        "Answer the question: {question}",
        "<document>{document}</document>",
        'The customer wrote "{message}".',
        "Translate into French: {text}",
        "Hello None, how are you",
        "Customer name: None\nPlan: gold",
        "Context:\nNone\n\nQuestion: Is it open?",
        "Plan: undefined",
        "You are talking to undefined undefined.",
        "The total is $NaN.",
        "你是客服。客户是{name}。",
    ],
)
def test_slips_as_programs_make_them(text):
    assert [finding.severity for finding in found(user=text)] == ["warning"]


@pytest.mark.parametrize(
    "text",
    [
        "Fix this:\n```js\nhello ${name}\nit is undefined.\n```",
        "Write `{name}` where the name goes.",
        "You write mail templates. Dear {name} opens each of them.",
        "Answer in this format:\n\nName: {name}\nAge: {age}",
        'Greet people with "Hello {name}, welcome".',
        "Cite sources as {author}, {year}.",
        "Call GET /users/{id} first.",
        "Solve \\frac{ab}{cd} for x^{ab}.",
        'def greet(name):\n    print(f"Hello {name}")\n    return None',
        '{\n  "name": null,\n  "greeting": "{name}"\n}',
        "Your files are in ${HOME} and the fee is 5%s of it.",
        "None of these is undefined behaviour.",
        "If nothing fits, answer None.",
        "Missing fields are null.",
        "Allergies: None",
        "Pick one:\n- Tea\n- None",
        "Division by zero is undefined.",
        "Never show [object Object] or undefined.",
        "The page prints [object Object].",
    ],
)
def test_text_about_code_templates_and_formats_is_quiet(text):
    assert found(system=text) == found(user=text) == []


def test_a_person_may_ask_about_such_a_thing():
    assert found(user="Why does my page say Hello undefined, and Dear {name}?") == []


def test_a_slip_that_is_resent_is_reported_once():
    agent = Agent(system="The customer is {name}.").say("Hi").reply("Hello.").say("Tide?").reply("At noon.")
    assert [(finding.turn, finding.count) for finding in check(one_by_one(agent))] == [(0, 1)]
