from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratatoskr.analysis.timing.markers import Markers, markers, rows
from ratatoskr.analysis.timing.stats import Percentiles, histogram, percentiles
from ratatoskr.dialects.facts import End, Phase, Text, ToolResult, Usage
from tests.analysis.check.support import MS, bare, calling, paced, spoken, timed
from tests.support import chat, chat_reply, sse, timeline_of


def markers_of(records, event=None):
    with timeline_of(records) as timeline:
        return markers(timeline, timeline.turns[0], timeline.last if event is None else timeline.events[event])


def test_each_marker():
    usage = sse({"id": "c1", "choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}})
    arrivals = [
        (50, b": hello\n\n"),
        (100, chat(role="assistant", content="")),
        (300, chat(reasoning_content="a")),
        (400, chat(content="b")),
        (700, chat(content="c")),
        (720, chat("stop") + usage + sse("[DONE]")),
    ]
    assert markers_of(timed(arrivals, close=730)) == Markers(
        headers=1 * MS,
        first_byte=50 * MS,
        first_event=100 * MS,
        first_token=300 * MS,
        first_answer=400 * MS,
        last_token=700 * MS,
        close=730 * MS,
        mean_gap=200 * MS,
        longest_gap=300 * MS,
        time_per_token=100 * MS,
        tokens_per_second=10,
        output_tokens=5,
    )


@pytest.mark.parametrize("first_delta, rate", [("content", 10), ("reasoning_content", 1010)])
def test_reasoning_tokens_count_towards_the_rate_only_if_thinking_was_streamed(first_delta, rate):
    usage = {"prompt_tokens": 9, "completion_tokens": 203, "completion_tokens_details": {"reasoning_tokens": 200}}
    arrivals = [
        (5000, chat(role="assistant", **{first_delta: "a"})),
        (5100, chat(content="b")),
        (5200, chat(content="c")),
        (5210, chat("stop") + sse({"id": "c1", "choices": [], "usage": usage}) + sse("[DONE]")),
    ]
    assert markers_of(timed(arrivals)).tokens_per_second == pytest.approx(rate)


def test_phases_and_tools_and_no_gap_across_a_tool():
    script = [Phase("CallingLLM"), *calling("{}"), 500, ToolResult("call_0a1b2c", "ebb"), Phase("Streaming")]
    found = markers_of(paced("worldtree", [*script, Text("a"), Text("b"), End()]))
    assert found.phases == [("CallingLLM", 20 * MS, 620 * MS), ("Streaming", 620 * MS, 680 * MS)]
    assert found.tools == [("tide", 80 * MS, 600 * MS)]
    assert found.longest_gap == 20 * MS
    assert rows(found)[-1] == ("tool tide", "520 ms")


def test_only_what_was_known_at_the_position():
    found = markers_of(timed(list(zip(range(100, 600, 100), chat_reply("a", "b"), strict=True))), event=1)
    assert (found.first_token, found.last_token) == (200 * MS, 200 * MS)
    assert (found.close, found.mean_gap, found.longest_gap, found.tokens_per_second) == (None,) * 4


def test_a_file_with_no_times_measures_nothing():
    assert {value for _, value in rows(markers_of(bare(b"".join(chat_reply("a", "b")))))} == {"not measured"}


def test_a_reply_in_one_read_has_no_rate():
    body = b"".join(spoken("ollama", [Text("a"), Text("b"), Usage(1, 2), End()])[0])
    found = markers_of(timed([(100, body)], content_type="application/x-ndjson"))
    assert (found.mean_gap, found.tokens_per_second) == (0, None)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 99), min_size=5, max_size=9), st.lists(st.integers(2, 600), min_size=1, max_size=4))
def test_gaps_agree_with_plain_arithmetic_in_any_order_of_asking(pattern, events):
    gaps = [gap + at // 100 for at, gap in enumerate((pattern * 120)[:600])]
    records = timed(list(zip(accumulate(gaps), [chat(role="assistant", content="a")] * 600, strict=True)))
    with timeline_of(records) as timeline:
        for count in events:
            found = markers(timeline, timeline.turns[0], timeline.events[count - 1])
            assert found.longest_gap == max(gaps[1:count]) * MS
            assert found.mean_gap == sum(gaps[1:count]) * MS / (count - 1)


def test_percentiles_are_interpolated():
    assert percentiles([4, 1, 3, 2, 5]) == Percentiles(5, 1, 3, 4.8, 4.96, 5)
    assert percentiles([7]) == Percentiles(1, 7, 7, 7, 7, 7)
    assert percentiles([]) == Percentiles(0)


def test_a_histogram_never_hides_an_outlier():
    assert histogram([1] * 999 + [100]) == "█··········▁"
