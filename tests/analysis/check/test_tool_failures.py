import pytest

from ratatoskr.core.records import Frame, Raised, Request
from tests.agents import Agent, one_by_one
from tests.analysis.check.support import check
from tests.programs import fetch, numbered, turn_of

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\nAssertionError: 1 != 2'


def found(result, *caught, tools=("stock",)):
    """The findings of a run in which `caught` come while the tools run, each with its tool and line."""
    agent = Agent(tools=tools).say("Go.").reply(calls=[(name, "a") for name in tools], result=result).reply("Done.")
    records = one_by_one(agent)
    second = max(at for at, record in enumerate(records) if isinstance(record, Request))
    records[second:second] = caught
    return [(finding.code, finding.tool, finding.source and finding.source.line) for finding in check(records)]


def raised(kind, message, function="stock"):
    frames = [Frame("lib/x.py", 1, "get", library=True), Frame("a.py", 7, "helper"), Frame("a.py", 20, function)]
    return Raised(None, kind, message, frames=frames, caught=True)


@pytest.mark.parametrize(
    "result",
    [
        TRACEBACK,
        "Cannot read properties of undefined (reading 'items')",
        "user.load is not a function",
        "Error: KeyError('sku')\n Please fix your mistakes.",
        "An error occurred while running the tool. Please try again. Error: 'str' object has no attribute 'x'",
        '{"error": "TypeError: fetch failed"}',
        "Error: boom\n    at stock (/app/a.js:7:3)",
    ],
)
def test_an_exception_as_a_result_is_a_warning(result):
    assert found(result) == [("tool-exception", "stock", None)]


@pytest.mark.parametrize("tool", ["Bash", "run_tests", "readFile", "exec_command", "search_logs"])
def test_a_tool_that_runs_or_reads_something_may_return_a_traceback(tool):
    assert found(TRACEBACK, tools=[tool]) == [("tool-failed", tool, None)]


def test_a_result_may_speak_of_an_exception():
    assert found("The first answer says that a missing key gives KeyError: use get instead.") == []


def test_the_probe_gives_the_line_even_for_a_tool_that_runs_things():
    bug = raised("TypeError", "cwd must be str", function="execute")
    assert found("cwd must be str", bug, tools=["bash"]) == [("tool-exception", "bash", 7)]


def test_an_error_that_a_tool_raises_on_purpose_is_a_note_with_its_line():
    assert found("no such item", raised("ValueError", "no such item")) == [("tool-failed", "stock", 7)]


@pytest.mark.parametrize("function", ["stock", "Shop.stock", "StockTool._run"])
def test_a_swallowed_exception_goes_to_the_call_that_raised_it(function):
    refused = raised("ConnectionError", "refused", function)
    assert found("0", refused, tools=["price", "mcp__shop__stock"]) == [("swallowed-exception", "mcp__shop__stock", 7)]


def test_a_tool_function_with_no_name_of_its_own_may_be_any_open_call():
    bug = raised("TypeError", "bad operand", function="Object.execute")
    assert found("0", bug, tools=["price", "stock"]) == [("swallowed-exception", "price or stock", 7)]


def test_an_exception_that_is_owned_up_to_or_elsewhere_is_not_swallowed():
    assert found("The shop is unavailable.", raised("ConnectionError", "refused")) == []
    assert found("0", raised("TypeError", "bad operand", function="heartbeat")) == []


def test_a_failure_that_a_retry_got_over_is_not_swallowed():
    first, second = map(turn_of, Agent(tools=["stock"]).say("Go.").reply(calls=[("stock", "a")]).reply("Done.").turns)
    records = numbered(first, fetch("/stock?sku=a"), second)
    records.insert(len(first), raised("ConnectionError", "refused"))
    assert check(records) == []
