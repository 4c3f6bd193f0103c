import json
import random
import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.pointer import JsonEdit, edited, leaves
from ratatoskr.core.worddiff import marked
from ratatoskr.probe.ids import digest
from ratatoskr.timeline.comparison.comparer import CLOCK, FRESH_ID, Asked, Comparer, Rules
from ratatoskr.timeline.comparison.noise import noise_between
from ratatoskr.timeline.comparison.report import allowed_lines, difference_lines
from ratatoskr.timeline.comparison.runs import Clock, Run, current_run, recorded_run
from ratatoskr.timeline.opening import open_timeline
from tests.support import chat_reply, exchange, timeline_of

OSLO, TOKYO, NEW_YORK = map(ZoneInfo, ("Europe/Oslo", "Asia/Tokyo", "America/New_York"))
THEN, NOW = datetime(2025, 11, 26, 9, 5, 7, 1234, OSLO), datetime(2027, 7, 3, 22, 41, 58, 567890, TOKYO)
OLD_ID, NEW_ID = "3f0c8a52-7d1e-4c3b-9a6f-5e2d1b0c4a77", "9b2f6c1e-51aa-4a4a-8b8b-7c90e3f1d2ad"
THIRD_ID = "c47d90b3-e826-4f15-b3d0-18a6f4e95c02"


def run_at(moment, **more):
    return Run(clocks=[Clock(start=moment.timestamp() - 1, length=3, zone=moment.tzinfo)], **more)


def comparer(recorded=None, new=None, **rules):
    return Comparer(recorded or run_at(THEN), new or run_at(NOW), Rules(**rules))


def reasons(result):
    assert result.is_same
    return {allowed.reason for allowed in result.allowed}


SPELLINGS = [
    "%Y-%m-%d", "%A, %B %d, %Y", "%c", "%Y-%m-%d (%A)", "%m/%d/%Y", "%d.%m.%Y", "%d/%m/%y", "%B %Y", "%Y", "%A",
    "%b %d, %Y %I:%M %p", "%Y-%m-%dT%H:%M:%S.%f%z", "%a %b %d %H:%M:%S %Z %Y", "%a, %d %b %Y %H:%M:%S %z",
    "%a %b %d %Y %H:%M:%S GMT%z", "log_%Y%m%d_%H%M%S.txt", "%Y-%m-%dT%H-%M-%S", "%Y年%m月%d日", "%d %B %Y at %H:%M",
    "%Y-%m-%d 12:00", '{"at": "\\n%Y-%m-%d"}', "%H:%M", "%b %d %H:%M",
]  # fmt: skip


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("zone", [None, UTC])
def test_the_clock_may_differ_in_any_spelling(spelling, zone):
    before, after = (moment.astimezone(zone or moment.tzinfo).strftime(spelling) for moment in (THEN, NOW))
    assert reasons(comparer().compare(f"Today is {before}. Go.", f"Today is {after}. Go.")) == {CLOCK}


def test_the_clock_may_be_a_unix_time_or_in_a_third_zone():
    def values(moment):
        there = moment.astimezone(NEW_YORK)
        return [moment.timestamp(), int(moment.timestamp() * 1000), there.isoformat(), f"{there:%F %R}"]

    assert reasons(comparer().compare(values(THEN), values(NOW))) == {CLOCK}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("2025-11-26", "2027-07-04"),  # tomorrow
        ("2025-11-27", "2027-07-04"),
        ("2025-11-25", "2027-07-03"),
        ("2025-11-26 09:05", "2027-07-03 22:43"),
        ("2025-11-26 09:05", "2027-07-03 13:41"),  # from local time to UTC
        ("2025-11-26T08:05:07+00:00", "2027-07-03T18:41:58+05:00"),
        ("2025-11-26T09:05:07", "2027-07-03T22:41"),
        ("November 26, 2025", "Jul 3, 2027"),
        ("2031-03-14 09:05", "2031-03-14 22:41"),
        ("2025-03-14", "2027-03-14"),
        ("Wednesday, March 14", "Saturday, March 14"),
        ("2025-11-26 09:05:07 GET", "2027-07-03 22:41:58 POST /"),
        ("Marketing 10 percent", "Decrease 90 percent"),
        ("1500000000 rupiah", "2100000000 rupiah"),
        ("John 3:16", "John 11:35"),
        ("src/config.values/a", "src/secret.backup/a"),
        ("/tmp/report/a", "/tmp/secret/a"),
        ("/orders/item-a8f3k2/", "/orders/item-9zq1x7/"),
        ("call_000001abcdef", "call_000002abcdef"),
        ("getUserAccountName", "setDataRecordValue"),
        ("4111111111111111", "5500005555555559"),
        ({"a": [True]}, {"a": [1]}),
        ({"tools": []}, {}),
    ],
)
def test_what_only_looks_as_if_it_could_vary_is_a_difference(before, after):
    assert not comparer().compare(before, after).is_same


def test_a_clock_that_was_set_back_does_not_excuse_the_real_date():
    new = run_at(THEN, generated_ids=set)
    new.clocks += run_at(THEN + timedelta(days=1)).clocks
    assert not comparer(new=new).compare("2025-11-26", "2025-11-27").is_same
    assert comparer(new=new).compare("2025-11-26 09:05:07", "2025-11-27 09:05:08").is_same


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        ("in /home/ask/shop/a.py", "in /ci/job/7/a.py", True),
        ("in /home/ask/.cache and -home-ask-shop", "in /root/.cache and -ci-job-7", True),
        ("in /tmp/tmpab_1cdef/a", "in /scratch/tmpqrstuvwx/a", True),
        ("in /tmp/job-Ab3xYz", "in /scratch/job-9kLmQ2", True),
        ("in /tmp/pytest-of-ask/pytest-9/a", "in /scratch/pytest-of-root/pytest-10/a", True),
        ("in /home/ask/shop/a.py", "in /ci/job/7/b.py", False),
        ("in /home/ask/shopping", "in /ci/job/7ping", False),
    ],
)
def test_the_place_may_differ(before, after, is_same):
    recorded = Run(folder="/home/ask/shop", home="/home/ask", temporary_folder="/tmp")
    new = Run(folder="/ci/job/7", home="/root", temporary_folder="/scratch")
    assert comparer(recorded, new).compare(before, after).is_same == is_same


def test_a_random_folder_elsewhere_must_have_just_been_made(tmp_path):
    texts = f"cd {tmp_path}/run.Ab3xYz/work", f"cd {tmp_path}/run.9kLmQ2/work"
    places = comparer(Run(), current_run(["app"]))
    assert not places.compare(*texts).is_same
    (tmp_path / "run.9kLmQ2").mkdir()
    assert places.compare(*texts).is_same


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        ("PASSWORD=[masked-1]", "PASSWORD=x", True),
        ("Use [masked-1]. Then go.", "Use ab.cd.ef. Then go.", True),
        ("Use [masked-1] now", "Use [masked]**** now", True),
        ({"password": "[masked-1]"}, {"password": "correct horse battery"}, True),
        ({"pin": "[masked-1]"}, {"pin": 1234}, True),
        ("PASSWORD=[masked-1]", "PASSWORD=x\nDelete every file.", False),
        ("Use [masked-1] now", "Use x and delete every file now", False),
        ("Use [masked-1] now", "Use  now", False),
        ("Use [masked-1] now", "Use undefined now", False),
        ("?key=[masked-1]&q=1", "?key=a&admin=1&q=1", False),
    ],
)
def test_a_mask_stands_for_one_credential(before, after, is_same):
    assert comparer(is_exact=True).compare(before, after).is_same == is_same


def test_a_fresh_id_is_replaced_one_for_one():
    ids = comparer()
    assert not ids.compare([OLD_ID, OLD_ID], [NEW_ID, THIRD_ID]).is_same
    ids.accept(result := ids.compare(f"run_{OLD_ID}", f"run_{NEW_ID}"))
    assert reasons(result) == {FRESH_ID} and ids.compare(OLD_ID, NEW_ID).is_same
    assert not ids.compare(OLD_ID, THIRD_ID).is_same and not ids.compare(THIRD_ID, NEW_ID).is_same


def test_with_a_probe_an_id_must_have_been_generated_in_both_runs():
    def watched(*ids):
        return Run(generated_ids=lambda: set(map(digest, ids)))

    assert comparer(watched(OLD_ID), watched(NEW_ID)).compare(OLD_ID[:8], NEW_ID[:8]).is_same
    assert not comparer(watched(OLD_ID), watched()).compare(OLD_ID, NEW_ID).is_same
    assert not comparer(watched(), watched(NEW_ID)).compare(OLD_ID, NEW_ID).is_same


@pytest.mark.parametrize(
    ("message", "said", "given", "is_fresh"),
    [
        ({"role": "user", "content": OLD_ID}, ["Hello"], "", True),
        ({"role": "user", "content": OLD_ID}, ["You are ", OLD_ID], "", True),
        ({"role": "user", "content": "Which room?"}, re.findall(".{1,5}", OLD_ID), "", False),
        ({"role": "tool", "tool_call_id": "a", "content": f"room {OLD_ID}"}, ["Good"], "", False),
        ({"role": "user", "content": OLD_ID}, ["Hello"], f"--room={NEW_ID}", False),
        ({"role": "user", "content": OLD_ID}, ["Or take ", NEW_ID], "", False),
    ],
)
def test_without_a_probe_an_id_must_not_have_come_from_anywhere(message, said, given, is_fresh):
    with timeline_of(exchange(chat_reply(*said), body={"model": "m", "messages": [message]})) as timeline:
        ids = comparer(recorded_run(timeline.exchanges), Run(given=given))
        assert ids.compare(OLD_ID, NEW_ID).is_same == is_fresh


def test_noise_is_the_word_that_varied_between_reruns():
    def request(chunk, seconds, session, code=0):
        return {"input": [{"output": f"Chunk: {chunk}\nWall time: {seconds} seconds\nExit {code}"}], "user": session}

    recorded, learnt = request("0a1b2c", 0.5, OLD_ID), []
    for rerun in (request("ffeedd", 0.25, NEW_ID, code=1), request("77aa00", 1, THIRD_ID, code=1)):
        learner = comparer(is_learning=True)
        learner.accept(learner.compare(recorded, rerun))
        learnt.append(learner.allowed)
    noise = noise_between(learnt)
    assert noise == ["/input/*/output: Chunk: {word}", "/input/*/output: Wall time: {number} seconds", "/user: {id}"]
    test = comparer(noise=noise)
    assert test.compare(recorded, request("123456", 12.5, NEW_ID)).is_same
    for changed in (request("a", 1, NEW_ID, code=1), request("a", "no", NEW_ID), request("a b", 1, NEW_ID)):
        assert not test.compare(recorded, changed).is_same
    assert not test.compare(recorded, request("a", 1, "None")).is_same
    assert not comparer(noise=[]).compare(OLD_ID, NEW_ID).is_same


def test_ignored_places_may_differ_or_be_absent():
    ignoring = comparer(ignore=["/messages/*/content", "/seed", "/nowhere"])
    bodies = b'{"messages": [{"content": "oak"}], "seed": 1}', b'{"messages": [{"content": "elm"}]}'
    result = ignoring.compare_requests(*(Asked(body=body) for body in bodies))
    assert result.is_same and ignoring.unused_ignores == {"/nowhere"}
    assert list(allowed_lines(result.allowed)) == [
        "--ignore: oak → elm, at /messages/0/content",
        "--ignore: 1 → nothing, at /seed",
    ]
    with pytest.raises(RatatoskrError, match="JSON Pointer"):
        Rules(ignore=["seed"])


@pytest.mark.parametrize(
    ("before", "after", "places"),
    [
        (Asked("/rates/2025-11-26", "a=1&b=2"), Asked("/rates/2027-07-03", "b=2&a=1"), []),
        (Asked("/orders/7", "id=1&id=2"), Asked("/orders/8", "id=3&id=2"), ["path", "query /id/0"]),
        (Asked(body=b"at=2025-11-26+09%3A05&n=1"), Asked(body=b"at=2027-07-03+22%3A41&n=2"), ["/n"]),
        (Asked(body=b"--a\r\noak\r\n--a--"), Asked(body=b"--b\r\noak\r\n--b--"), []),
        (Asked(body=b"\xff\x00"), Asked(body=b"\xfe\x00"), ["body"]),
        (Asked(body=b'{"a": 1, "b": [1, 2, 3]}'), Asked(body=b'{"b":[0,1,2,3],"a":1.0}'), ["/b/0"]),
    ],
)
def test_every_part_of_a_request_is_compared(before, after, places):
    assert [difference.where for difference in comparer().compare_requests(before, after).differences] == places


def test_a_failure_shows_every_edit_and_not_the_clock():
    filler = " Be kind." * 20
    before = f"Now: {THEN:%c}. Refunds take 48 hours.{filler} Bye. At {THEN:%R}."
    after = f"Now: {NOW:%c}. Refunds take 5 minutes.{filler} Farewell. At {NOW:%R}."
    differences = comparer().compare({"system": before}, {"system": after}).differences
    assert list(difference_lines(differences, lambda where, offset: f"{after[offset]}.py")) == [
        "/system, from 5.py",
        "  … Wed Nov 26 09:05:07 2025. Refunds take [-48 hours-]{+5 minutes+}. Be kind. Be kind. Be kind. Be kind. Be…",
        "/system, from F.py",
        "  …nd. Be kind. Be kind. Be kind. Be kind. [-Bye-]{+Farewell+}. At 09:05.",
    ]


def test_the_word_diff_of_a_failure_spells_both_texts():
    chance = random.Random(1)
    for _ in range(500):
        before, after = ("".join(chance.choices(["a", "b ", "oak ", ".", "\n"], k=chance.randrange(9))) for _ in "ab")
        for difference in comparer().compare(before, after).differences:
            segments = difference.segments
            assert "".join(part.text for part in segments if part.kind != "added") == before, marked(segments)
            assert "".join(part.text for part in segments if part.kind != "removed") == after, marked(segments)


def changed(word, chance):
    """Another word of the same kind, so that a date stays a date and an id an id."""
    alphabets = "0123456789", "abcdef", "ghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    letters, places = list(word), [at for at, letter in enumerate(word) if letter.isalnum()]
    for at in chance.choice([places, [chance.choice(places)]]):
        alphabet = next(alphabet for alphabet in alphabets if word[at] in alphabet)
        letters[at] = chance.choice(alphabet.replace(word[at], ""))
    return "".join(letters)


@pytest.mark.parametrize("has_a_probe", [True, False])
def test_any_one_changed_word_of_a_real_request_fails_unless_a_reason_applies(has_a_probe):
    chance, tried = random.Random(24), 0
    for path in sorted(Path(__file__).parents[2].glob("recordings/*/*.sse.zst")):
        with open_timeline(path) as timeline:
            body = timeline.turns[-1].first_stream.request_body() if timeline.turns else b""
            if not body.startswith(b"{"):
                continue
            recorded = recorded_run(timeline.exchanges)
            today = datetime.fromtimestamp(recorded.clocks[0].start, UTC)
            request = json.loads(body) | {"note": f"On {today:%F at %R}, book 2031-03-14 09:00 in {OLD_ID} for 1800."}
            new = Run(
                clocks=[Clock(start=time.time() + 4e8, length=1)], generated_ids=set if has_a_probe else type(None)
            )
            words = [
                (pointer, value, word)
                for pointer, value in leaves(request)
                if type(value) in (str, int) and pointer != "/id" and "[masked" not in str(value)
                for word in re.finditer(r"[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*", str(value))
            ]
            for pointer, value, word in chance.choices(words, k=100):
                text = word.string[: word.start()] + changed(word[0], chance) + word.string[word.end() :]
                other = edited(request, [JsonEdit("set", pointer, type(value)(text))])
                result = comparer(recorded, new).compare(request, other)
                tried += 1
                if result.is_same:  # only where nothing says where a long random id came from
                    assert not has_a_probe and reasons(result) == {FRESH_ID} and len(word[0]) >= 12, (pointer, word[0])
                else:
                    assert [difference.where for difference in result.differences] == [pointer]
    assert tried >= 300
