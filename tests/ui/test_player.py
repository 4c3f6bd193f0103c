from contextlib import contextmanager

import pytest

from ratatoskr.core.records import Chunk, Close, Header, Log, Request
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.ui.player import Player
from tests.support import chat, chat_reply, exchange, sse

TWO_TURNS = [
    *exchange(chat_reply("The ", "squir", "rel ", "runs"), step=100_000),
    *exchange(chat_reply("Ørn ", "squirrel"), stream=1, start=60_000_000, step=100_000),
]


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@contextmanager
def playing(records, **opening):
    with in_temporary_file(Header(origin="synthetic"), records, "test") as reader:
        clock = Clock()
        player = Player(Indexer(reader), monotonic=clock)
        player.begin(**opening)
        player.advance(None)

        def wait(seconds):
            clock.now += seconds
            player.advance(None)

        yield player, wait


def text(player):
    return "|".join(turn.text for turn in player.timeline.view(player.position))


def test_a_finished_recording_opens_at_its_end_and_steps_both_ways():
    with playing(TWO_TURNS) as (player, _):
        assert (text(player), player.live) == ("The squirrel runs|Ørn squirrel", False)
        player.step(-4)
        assert text(player) == "The squirrel runs|Ørn "
        player.step(100)
        assert player.position == player.timeline.last
        player.step(-100)
        assert player.position == 0


def test_playback_keeps_the_recorded_pace_and_skips_idle_time_between_turns():
    with playing(TWO_TURNS, speed=2) as (player, wait):
        wait(0.21)
        assert (text(player), player.now) == ("The squir", 420_000)
        wait(0.3)
        wait(0.7)
        assert text(player) == "The squirrel runs|Ørn squirrel"


def test_a_stall_within_a_turn_plays_at_its_full_length():
    with playing(exchange(chat_reply("a", "b"), step=10_000_000), speed=1) as (player, wait):
        wait(31)
        wait(5)
        assert text(player) == "a"


def test_a_file_with_no_times_plays_and_steps():
    records = [Request(None, 0), Chunk(None, 0, b"".join(chat_reply(*"abcdef"))), Close(None, 0, "unknown")]
    with playing(records, speed=1) as (player, wait):
        wait(0.16)
        assert text(player) == "ab"
        player.step_seconds(1)
        assert text(player) == "abcdef"


def test_play_at_the_end_starts_again():
    with playing(TWO_TURNS) as (player, _):
        player.toggle()
        assert (player.position, player.mode) == (0, "playing")


def test_seconds_add_up_across_a_silence():
    with playing(exchange(chat_reply("a"), step=2_500_000), at="start") as (player, _):
        for _ in range(3):
            player.step_seconds(1)
        assert (player.position, player.now) == (1, 3_000_000)


def test_turns_and_words():
    with playing(TWO_TURNS) as (player, _):
        player.step_turn(-1)
        assert text(player) == "The squirrel runs"
        player.step_text(-1)
        player.step_text(-1)
        assert text(player) == "The squirrel "
        player.step_turn(1)
        assert player.position == player.timeline.streams[0].close_position
        player.step_text(1)
        assert text(player) == "The squirrel runs|Ørn "


def test_speed_moves_through_its_steps_from_any_start():
    with playing(TWO_TURNS, speed=3) as (player, _):
        speeds = [player.change_speed(direction) or player.speed for direction in (1, -1, -1)]
        assert speeds == [4, 2, 1]


def test_a_place_that_is_not_there_leaves_the_cursor_and_says_so():
    with playing(TWO_TURNS, at="999") as (player, _):
        assert (player.position, "no event 999" in player.message) == (player.timeline.last, True)


@pytest.mark.parametrize(
    ("query", "direction", "texts"),
    [
        ("SQUIRREL", 1, ["The squirrel ", "The squirrel runs|Ørn squirrel", "The squirrel "]),
        ("squirrel", -1, ["The squirrel runs|Ørn squirrel", "The squirrel "]),
        ("ørn", 1, ["The squirrel runs|Ørn "] * 2),
        ("[done]", 1, ["The squirrel runs"]),
        ("chat/completions", 1, ["", "The squirrel runs|"]),
    ],
)
def test_search_finds_assembled_text_and_raw_bytes_and_wraps(query, direction, texts):
    with playing(TWO_TURNS) as (player, wait):
        for expected in texts:
            player.find(query, direction)
            wait(0)
            assert text(player) == expected


def test_a_search_with_no_hit_says_so():
    with playing(TWO_TURNS) as (player, wait):
        player.find("eagle")
        wait(0)
        assert (player.message, player.busy) == ("no match for eagle", False)


def test_search_crosses_windows_and_interleaved_streams():
    first = exchange([sse(f"tick {n}") for n in range(2500)])
    second = exchange([sse(f"tock {n}") for n in range(2500)], stream=1)
    with playing([record for pair in zip(first, second, strict=True) for record in pair]) as (player, wait):
        player.find("tock 2345")
        wait(0)
        assert player.timeline.entry(player.position).item.text == "tock 2345"


@pytest.mark.parametrize(
    ("query", "count"),
    [("squir", 3), ("squir -rel", 1), ("turn:1 content", 3), ("stream:0", 10), ("log", 1), ("-turn:*", 1)],
)
def test_filter(query, count):
    with playing([*TWO_TURNS, Log(61_000_000, "a squirrel")]) as (player, wait):
        player.set_filter(query)
        wait(0)
        assert len(player.filter.positions) == count


@pytest.mark.parametrize(
    ("query", "kinds"), [("hello", ["EVENT"]), ("world", ["STRAY", "EVENT"]), ("aside", ["COMMENT", "EVENT"])]
)
def test_an_event_is_found_around_the_lines_that_lie_within_it(query, kinds):
    with playing(exchange([b"data: hello\nworld\n: aside\n\n", b"data: next\n\n"])) as (player, wait):
        player.set_filter(query)
        wait(0)
        assert [player.timeline.entry(at).kind.name for at in player.filter.positions] == kinds


def test_next_finding_goes_to_the_event():
    with playing(exchange([*chat_reply("a")[:2], b"data: {oops\n\n", *chat_reply()[1:]])) as (player, _):
        assert player.next_finding().code == "invalid-json"
        assert player.timeline.event_number(player.position) == 2


def test_scrubbing_back_in_a_live_recording_counts_what_arrives(tmp_path):
    with (
        Writer(tmp_path / "live.sse.zst", Header(origin="live")) as writer,
        RecordingReader.open(writer.path) as reader,
    ):
        player = Player(Indexer(reader))
        writer.append(*exchange(chat_reply("a", "b")[:3], how=None))
        player.advance(None)
        assert (text(player), player.live) == ("ab", True)
        player.step(-1)
        writer.append(Chunk(90_000, 0, chat(content="c") + chat(content="d")))
        player.advance(None)
        assert (text(player), player.arrived) == ("a", 2)
        player.follow()
        writer.close()  # which packs the file and renames another over it
        player.advance(None)
        assert (text(player), player.arrived, player.live) == ("abcd", 0, False)
        assert player.timeline.entry(player.timeline.events[1]).item.data in chat(content="a")
