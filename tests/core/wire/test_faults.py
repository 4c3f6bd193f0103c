import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.beats import Cut, Wait, Write
from ratatoskr.core.wire.body import parse_body
from ratatoskr.core.wire.faults import Injector, error_reply, for_request, parse_fault, parse_faults
from ratatoskr.core.wire.items import EVENT
from tests.support import SSE

OAK, ELM, ASH = b"data: oak\n\n", b"id: 1\ndata: elm\n\n", b"data: ash\n\n"
NDJSON = "application/x-ndjson"


def steps(specs, chunks, content_type=SSE):
    injector = Injector(parse_faults(specs.split()), content_type)
    return [step for chunk in [b"", *chunks] for step in injector.feed(chunk)] + injector.close()


def sent(specs, chunks, content_type=SSE):
    return b"".join(step.data for step in steps(specs, chunks, content_type) if isinstance(step, Write))


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ("", [Write(OAK), Write(ELM + ASH)]),
        ("cut@1", [Write(OAK), Write(ELM), Cut()]),
        ("cut@byte:0", [Cut()]),
        ("cut@byte:13", [Write(OAK), Write(b"id"), Cut()]),
        ("cut@9", [Write(OAK), Write(ELM + ASH)]),
        ("stall=2s", [Wait(2), Write(OAK), Write(ELM + ASH)]),
        ("stall=250ms@1", [Write(OAK), Write(ELM), Wait(0.25), Write(ASH)]),
        ("repeat@1", [Write(OAK), Write(ELM + ELM + ASH)]),
        ("drop@0 drop@2", [Write(ELM)]),
        ("merge", [Write(OAK + ELM + ASH)]),
        ("merge cut@1", [Write(OAK + ELM), Cut()]),
        ("merge split=20", [Write((OAK + ELM + ASH)[:20]), Write((OAK + ELM + ASH)[20:])]),
        ("split@byte:3", [Write(b"dat"), Wait(0.05), Write(OAK[3:]), Write(ELM + ASH)]),
        ("split@byte:1-2 cut@byte:4", [Write(b"d"), Write(b"a"), Write(b"ta"), Cut()]),
        ("crlf cut@byte:10", [Write(b"data: oak\r"), Cut()]),
        ("comments cut@0", [Write(b": keep-alive\n\n" + OAK), Cut()]),
        ("nospace drop@0", [Write(b"id:1\ndata:elm\n\ndata:ash\n\n")]),
    ],
)
def test_each_fault(specs, expected):
    assert steps(specs, [OAK, ELM + ASH]) == expected


def test_multiline_breaks_only_json():
    body = b'data: {"a": 1}\n\ndata: [DONE]\n\ndata: {oak\n\n'
    assert sent("multiline", [body]) == b'data: {\ndata: "a": 1}\n\ndata: [DONE]\n\ndata: {oak\n\n'


def test_a_comment_inside_an_event_goes_with_it_and_one_outside_is_not_held():
    assert sent("drop@0", [b": a\nevent: x\n: b\ndata: oak\n\n", ASH]) == b": a\n" + ASH
    assert Injector(parse_faults(["drop@0"]), SSE).feed(b": ping\n") == [Write(b": ping\n")]


def test_other_framings():
    assert sent("repeat@1 crlf comments", [b'{"a":0}\n{"a":1}'], NDJSON) == b'{"a":0}\r\n{"a":1}\r\n{"a":1}'
    array = [b'[{"a":0},\n{"a":1},\n{"a":2}]']
    for specs, numbers in {"drop@0": [1, 2], "drop@2": [0, 1], "repeat@0": [0, 0, 1, 2]}.items():
        assert [item["a"] for item in json.loads(sent(specs, array, "application/json"))] == numbers
    document = b'{\n "a": 1\n}\n'
    assert sent("crlf drop@0 nospace", [document[:5], document[5:]], "application/json") == document


def test_it_says_which_faults_took_effect():
    injector = Injector(parse_faults(["drop@7", "repeat@0", "multiline", "cut@0", "stall=1s@1"]), SSE)
    injector.feed(OAK + ELM)
    assert [fault.spec for fault in injector.applied] == ["repeat@0", "cut@0"]


def test_a_fault_can_name_its_request():
    faults = parse_faults(["status=503,request=1", "crlf"])
    assert error_reply(for_request(faults, 0)) is None
    status, body = error_reply(for_request(faults, 1))
    assert status == 503
    assert "status=503" in json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "cut",
        "cut@-1",
        "cut@٣",
        "stall=2",
        "status=200",
        "split=0",
        "split@byte:1-",
        "crlf@3",
        "drop@byte:3",
        "merge,request=x",
    ],
)
def test_a_wrong_fault_is_named(spec):
    with pytest.raises(RatatoskrError, match=f"^--fault {spec}: (write it as|there is no such)"):
        parse_fault(spec)


LINES = [
    b'data: {"a": "\xc3\xa9"}',
    b"data:  x",
    b"data:[1]",
    b"data",
    b"event: e",
    b"id: 7",
    b": c",
    b"junk",
    b"",
    b"",
]
BODIES = st.builds(
    lambda bom, lines, end: bom + b"".join(line + end for line in lines),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.lists(st.sampled_from(LINES), max_size=14),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
)
LEGAL = ["split=3", "split@byte:9", "merge", "crlf", "comments", "multiline", "nospace"]


def meaning(body):
    events = [item for item in parse_body(body, SSE) if item.kind == EVENT]
    return [(item.name, item.id, item.data.replace(b"{\n", b"{").replace(b"[\n", b"[")) for item in events]


@given(BODIES, st.sets(st.sampled_from(LEGAL)))
def test_legal_framings_mean_the_same(body, specs):
    assert meaning(sent(" ".join(sorted(specs)), [body])) == meaning(body)


@given(BODIES, st.sets(st.sampled_from([*LEGAL, "drop@0", "repeat@1", "cut@2", "cut@byte:40"])))
def test_chunking_does_not_change_the_bytes(body, specs):
    specs = " ".join(sorted(specs))
    assert sent(specs, [bytes([byte]) for byte in body]) == sent(specs, [body])
