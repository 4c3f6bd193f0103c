"""Retries are counted across layers, and a plain request's failure is not a model's."""

import pytest
from msgspec.structs import replace

from ratatoskr.core.records import CONNECT, Close, Request
from tests.agents import Agent
from tests.analysis.check.support import check
from tests.programs import GATEWAY, SERVICE, around, fetch, inbound, numbered, turn_of
from tests.support import timeline_of

OVERLOADED = Agent().say("Hi.").refuse(503).turns[0]
ANSWERED = Agent().say("Hi.").reply("Hello.").turns[0]


def by_sdk(count, sent=OVERLOADED, **marks):
    return [turn_of(sent, headers=[("x-stainless-retry-count", str(number))], **marks) for number in range(count)]


def storms(records):
    findings = check(records)
    found = [finding.evidence for finding in findings if finding.code == "retry-storm"]
    assert any("Retry with backoff" in finding.advice for finding in findings) == (not found)
    return found


def test_the_applications_tries_multiply_the_sdks():
    records = numbered(*by_sdk(3) * 5)
    assert storms(records) == ["one request was sent 15 times, in turns 0 to 14: 5 by the application × 3 by the SDK"]
    assert [finding.count for finding in check(records) if finding.code == "http-error"] == [1] * 15


def test_a_gateway_and_a_service_are_layers_too():
    upstream = [turn_of(Agent("anthropic", host="a").say("Hi.").refuse(529).turns[0], process=GATEWAY)] * 2
    through = [around([request], *upstream) for request in by_sdk(3, server_process=GATEWAY) * 2]
    (evidence,) = storms(numbered(*through))
    assert "12 times" in evidence and evidence.endswith("2 by the application × 3 by the SDK × 2 by the gateway")
    served = around([inbound("/chat", status=502)], *by_sdk(3, process=SERVICE))
    assert storms(numbered(served, served))[0].endswith("2 by the application × 3 by the service's SDK")


def test_an_sdk_that_does_not_mark_its_retries_shows_in_the_pauses():
    records, now = [], 0
    for number, pause in enumerate([0, 2, 4] * 3):
        now += pause * 1_000_000 + 100_000
        records += [replace(record, t=now + record.t, stream=number) for record in turn_of(OVERLOADED)]
    assert storms(records)[0].endswith("3 by the application × 3 by the SDK")


def test_one_layer_is_a_storm_only_if_it_goes_on_and_on():
    assert storms(numbered(*by_sdk(11))) == []
    assert storms(numbered(*[turn_of(OVERLOADED)] * 12)) == ["one request was sent 12 times, in turns 0 to 11"]


def test_the_tries_of_other_tests_and_of_requests_that_succeeded_do_not_add_up():
    assert storms(numbered(*(sent for name in "abcde" for sent in by_sdk(3, test=name)))) == []
    assert storms(numbered(*[*by_sdk(2), turn_of(ANSWERED)] * 5)) == []


def refused(port, **marks):
    return [Request(0, 0, CONNECT, f"tcp://localhost:{port}", **marks), Close(0, 0, "error", "connection refused")]


CALLING = turn_of(Agent().say("Look.").reply(calls=[("look", "oak")]).turns[0])


@pytest.mark.parametrize(
    ("exchanges", "expected", "status"),
    [
        ([CALLING, fetch("/oak", status=404)], [("request-failed", "note")], "done"),
        ([CALLING, refused(9, tool=True)], [("request-failed", "note")], "done"),
        ([fetch("/flags", status=500), inbound("/health", status=500), CALLING], [], "done"),
        ([inbound("/chat", status=500), CALLING], [("request-failed", "warning")], "done"),
        ([refused(8000), refused(8000), turn_of(ANSWERED, server_process=GATEWAY)], [], "done"),
        ([refused(8000)], [("no-response", "error")], "error"),
    ],
)
def test_whose_failure_a_plain_request_is(exchanges, expected, status):
    records = numbered(*exchanges)
    assert [(finding.code, finding.severity) for finding in check(records)] == expected
    with timeline_of(records) as timeline:
        assert timeline.statuses() == {status}
