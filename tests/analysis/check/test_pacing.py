import pytest

from ratatoskr.dialects.facts import End, Text, Thinking, ToolResult
from tests.analysis.check.support import SPOKEN, calling, check, codes, data_of, paced, saying, serious, spoken, timed
from tests.support import sse

BEGUN = [Text("The "), Text("ferry "), Text("is ")]
REST = [Text("late."), End()]
WORDS = [f"w{number} " for number in range(60)]


@pytest.mark.parametrize("dialect", SPOKEN)
def test_a_stall_points_at_the_last_event_before_it(dialect):
    records = paced(dialect, [*BEGUN, 3000, *REST])
    (report,) = check(records)
    assert (report.code, report.severity) == ("stall", "warning")
    assert report.evidence.startswith("nothing came for 3.02 s")
    assert '"is "' in data_of(records, report.event)


@pytest.mark.parametrize(
    ("dialect", "ping"),
    [
        ("openai-chat", b": keep-alive\n\n"),
        ("openai-chat", sse({"choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": None}]})),
        ("anthropic", sse({"type": "ping"}, "ping")),
        ("openai-responses", sse({"type": "keepalive"}, "keepalive")),
        ("worldtree", sse({}, "heartbeat")),
    ],
)
def test_pings_only_is_told_from_silence(dialect, ping):
    (report,) = check(paced(dialect, [*BEGUN, *[980, ping] * 6, *REST]))
    assert report.code == "stall"
    assert report.evidence.startswith("only 6 pings came for 6.02 s")
    assert "connection was fine" in report.cause


def test_stalls_fold_and_one_may_come_before_the_finish():
    (report,) = check(paced("openai-chat", [*BEGUN, 3000, *BEGUN, 4000, End()]))
    assert (report.code, report.count) == ("stall", 2)


@pytest.mark.parametrize(
    "script",
    [[Text("The "), 3000, *REST], [Thinking("a"), Thinking("b"), 3000, Thinking("c"), *REST]],
    ids=["after one delta", "in raw thinking"],
)
def test_other_places_to_stall(script):
    assert codes(paced("ollama", script)) == ["stall"]


def test_a_stream_with_no_dialect_stalls_too():
    assert codes(timed([(10, sse("a")), (20, sse("b")), (30, sse("c")), (7030, sse("d"))])) == ["stall"]


@pytest.mark.parametrize(
    ("dialect", "script"),
    [
        ("openai-chat", [25_000, *BEGUN, *REST]),
        ("openai-chat", [step for word in WORDS[:6] for step in (3000, Text(word))] + [End()]),
        ("anthropic", [Thinking("a"), Thinking("b"), 6000, Thinking("c"), 20_000, *REST]),
        ("ollama", [*BEGUN, 8000, *calling("{}"), End()]),
        ("worldtree", [*BEGUN, *calling("{}"), 30_000, ToolResult("call_0a1b2c", "ebb"), 6000, *REST]),
        ("openai-chat", [*BEGUN, *REST, 30_000]),
    ],
    ids=["first token", "slow model", "thinking", "writing a call", "tool", "after the end"],
)
def test_pauses_that_are_usual(dialect, script):
    assert serious(paced(dialect, script)) == []


@pytest.mark.parametrize("how", ["cut", "complete", "timeout"])
@pytest.mark.parametrize("idle", [1003, 30_040, 60_300, 99_950])
def test_a_cut_after_a_round_idle_time(how, idle):
    found = codes(paced("anthropic", [*BEGUN, idle], how=how))
    assert "idle-timeout" in found
    assert "stall" not in found


def test_a_cut_after_any_other_time_is_a_stall_and_a_cut():
    assert codes(paced("anthropic", [*BEGUN, 47_300], how="cut")) == ["stall", "connection-lost"]
    assert "idle-timeout" not in codes(paced("anthropic", [*BEGUN, 59_000, b": ping\n\n", 400], how="cut"))


def test_nginxs_timer_may_fire_a_little_early():
    assert "idle-timeout" in codes(paced("anthropic", [*BEGUN, 1800], how="cut", headers=[("Server", "nginx")]))
    assert "idle-timeout" not in codes(paced("anthropic", [*BEGUN, 1800], how="cut"))


def test_only_an_app_behind_the_proxy_hangs_up_on_a_timer():
    records = paced("openai-chat", [b": hello\n\n", 5002], how="client-closed")
    assert codes(records, origin="proxy") == ["idle-timeout"]
    assert codes(records, origin="live") == []


def lumps(dialect, words, size, wait, **options):
    chunks, content_type = spoken(dialect, saying(*words))
    groups = [b"".join(chunks[at : at + size]) for at in range(0, len(chunks), size)]
    return timed([(wait * count, group) for count, group in enumerate(groups, 1)], content_type=content_type, **options)


@pytest.mark.parametrize("dialect", SPOKEN)
def test_a_reply_that_came_all_at_once(dialect):
    (report,) = check(lumps(dialect, WORDS, 99, 1200))
    assert (report.code, report.evidence) == ("burst", "60 deltas came together after a wait of 1.20 s")


def test_a_burst_takes_the_place_of_the_note_about_its_wait():
    (held,) = check(lumps("openai-chat", WORDS, 99, 8000))
    (slow,) = check(paced("openai-chat", [8000, *BEGUN, *REST]))
    assert (held.code, slow.code) == ("burst", "stall")


def test_a_buffer_that_fills_several_times():
    (report,) = check(lumps("openai-chat", WORDS, 18, 300, headers=[("Server", "nginx/1.26")]))
    assert report.evidence == "60 deltas came in 4 bursts, about 300 ms apart (Server: nginx/1.26)"


@pytest.mark.parametrize("wait", [1, 10, 20, 39, 41, 200])
def test_what_was_left_in_the_buffer_may_follow_at_any_time(wait):
    chunks, _ = spoken("openai-chat", saying(*WORDS))
    groups = [b"".join(chunks[start:end]) for start, end in ((0, 19), (19, 38), (38, 57), (57, None))]
    (report,) = check(timed(list(zip((400, 800, 1200, 1200 + wait), groups, strict=True))))
    assert (report.code, report.evidence[:17]) == ("burst", "60 deltas came in")


def test_compression_is_named_and_makes_a_short_reply_suspect():
    (report,) = check(lumps("anthropic", WORDS[:8], 99, 900, headers=[("Content-Encoding", "gzip")]))
    assert report.code == "burst"
    assert "compressor" in report.cause


@pytest.mark.parametrize(
    "records",
    [
        lumps("openai-chat", WORDS[:7], 99, 900),
        lumps("openai-chat", WORDS, 99, 30),
        lumps("openai-chat", WORDS, 3, 60, headers=[("Server", "nginx"), ("Content-Encoding", "gzip")]),
        lumps("openai-chat", WORDS, 20, 400, headers=[("apim-request-id", "7")]),
        timed(list(enumerate(spoken("openai-chat", saying(*WORDS))[0], 900))),
        timed([(900, b"".join(spoken("openai-chat", [*calling("{", *" " * 30, "}"), End()])[0]))]),
    ],
    ids=["short", "no wait", "small groups", "azure", "1000 a second", "tool call"],
)
def test_what_only_looks_buffered(records):
    assert serious(records) == []
