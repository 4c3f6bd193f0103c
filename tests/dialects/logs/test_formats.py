"""What holds for every format of log."""

import json

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import dumps
from ratatoskr.dialects.fields import objects
from ratatoskr.dialects.logs.conversation import Log, time_of
from ratatoskr.dialects.logs.formats import format_of
from tests.dialects.logs.samples import ANSWER, ASK, CHAT, LOGS, PORT, RESULT
from tests.dialects.logs.support import Opened, lines
from tests.dialects.samples import places, replaced


def assert_is_the_sample(log):
    assert (log.column("text"), log.calls) == (["", ANSWER], [("tide", PORT, RESULT)])
    assert (log.column("status"), log.column("parent"), log.serious) == (["done", "done"], [None, 0], [])


@pytest.mark.parametrize("name", LOGS)
def test_each_reply_is_a_turn(name):
    log = Opened(LOGS[name])
    assert_is_the_sample(log)
    assert (log.turns[1].tokens.input, log.turns[1].tokens.output, log.warnings) == (70, 5, [])
    asked = [] if name == "codex exec" else [ASK]
    assert log.given(1)[:-2] == asked and log.given(1)[-1] == RESULT


SAVED = {
    "with a BOM and CRLF": lambda values: "\ufeff" + lines(values).replace("\n", "\r\n"),
    "in UTF-16": lambda values: lines(values).encode("utf-16"),
    "indented": lambda values: "\n".join(json.dumps(value, indent=2) for value in values),
    "as one list": json.dumps,
    "behind a prefix": lambda values: "".join(f"2026-03-01 09:00:00 INFO got {json.dumps(one)}\n" for one in values),
    "by Docker": lambda values: lines({"log": json.dumps(value) + "\n"} for value in values),
    "with a broken line": lambda values: lines(values[:2]) + '{"type": "us\n' + lines(values[2:]),
    "while it is written": lambda values: lines(values) + '{"type": "us',
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", ["claude code", "codex", "pi", "a message to a line", "conventions"])
def test_a_log_reads_the_same_however_it_was_saved(name, how):
    log = Opened(SAVED[how](LOGS[name]))
    assert_is_the_sample(log)
    assert bool(log.warnings) == (how in ("in UTF-16", "with a broken line", "while it is written"))


def test_a_document_that_is_cut_short_gives_its_whole_messages():
    log = Opened(json.dumps({"messages": CHAT}, indent=1).partition(ANSWER)[0])
    assert (log.calls, "cut short" in log.warnings[0]) == ([("tide", PORT, RESULT)], True)


def test_a_log_whose_first_line_is_huge_is_known():
    first = LOGS["claude code"][1] | {"message": {"role": "user", "content": " " * 1_100_000}}
    assert_is_the_sample(Opened([first | {"isSidechain": False}, *LOGS["claude code"][2:]]))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([{"model": "elm", "messages": CHAT[:1]}], "holds no reply"),
        ([{"run_type": "llm", "inputs": {}}], "LangSmith, which cannot be read"),
        ([[{"traceId": "t", "id": "s", "localEndpoint": {}}]], "Zipkin"),
        ([[{"type": "human", "data": {"content": "Hi.", "additional_kwargs": {}}}]], "LangChain's messages"),
        ([[{"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Hi."}]}]], "Pydantic AI's messages"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(values, words):
    with pytest.raises(RatatoskrError, match=words):
        Opened(values)


@pytest.mark.parametrize(
    "values",
    [
        [{"type": "RUN_STARTED", "threadId": "t", "runId": "r"}, {"type": "MESSAGES_SNAPSHOT", "messages": CHAT}],
        [{"type": "echo", "role": "user", "content": ASK}, {"type": "token", "role": "assistant", "content": "At"}],
    ],
)
def test_a_servers_stream_that_holds_messages_is_no_log(values):
    assert Opened(values).log == ""


@pytest.mark.parametrize("name", LOGS)
def test_any_one_field_may_hold_anything(name):
    values = [value for line in LOGS[name] for value in objects(line) or [line]]
    found = format_of(values, is_behind_a_prefix=False)
    for path in filter(None, places(values)):
        for odd in (None, "x", -1, [[]], {"a": {}}):
            changed, log = objects(json.loads(dumps(replaced(values, path, odd)))), Log(lambda *_: iter(()))
            assert any(map(found.recognises, changed)) in (True, False)
            found.read(changed, log)
            log.end()
            assert all(isinstance(reply.model + reply.finish + reply.error, str) for reply in log.replies)


@pytest.mark.parametrize("time", ["2026-03-01T10:00:00+01:00", 1772355600.0, 1772355600000, "1772355600000000000"])
def test_a_time_in_any_unit(time):
    assert time_of(time) == 1772355600 * 10**6
