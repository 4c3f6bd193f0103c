import pytest

from ratatoskr.core.records import Exit, Output, Start
from ratatoskr.server.rerun.printed import LineComparer, OutputNoise, learn_output_noise, lines_of, works_in_parallel
from tests.support import chat_reply, exchange, timeline_of

UUID, OTHER_UUID = "3f0c8a52-7d1e-4c3b-9a6f-5e2d1b0c4a77", "9b2f6c1e-0000-4a4a-8b8b-00000000dead"


def no_excuse(recorded, got):
    return False


def printing(text, traffic=()):
    return timeline_of([Start(0, folder="/srv/shop"), *traffic, Output(10**6, text + "\n"), Exit(2 * 10**6, 0)])


def learnt(one, other, traffic=()):
    noise = OutputNoise()
    with printing(one, traffic) as first, printing(other, traffic) as second:
        learn_output_noise(noise, (first, second), ["stdout"], no_excuse)
    return noise


def differences(noise, recorded, got):
    with printing(recorded) as old, printing(got) as new:
        return LineComparer(noise, no_excuse).differences(lines_of(old, "stdout"), lines_of(new, "stdout"))


@pytest.mark.parametrize(
    ("one", "other", "same", "changed"),
    [
        (f"order {UUID} for 2", f"order {OTHER_UUID} for 2", "order 1-a for 2", f"order {UUID} for 3"),
        ('{"id":"a1","ok":true}', '{"id":"b2","ok":true}', '{"id":"c","ok":true}', '{"id":"a1","ok":false}'),
        ("pid 17", "pid 204", "pid 9", "pid none"),
        ("sig a+b/c= ok", "sig de= ok", "sig f/g/h= ok", "sig de= bad"),
        (
            "==== 6 passed in 0.52s ====",
            "==== 6 passed in 0.52s ====",
            "=== 6 passed in 11.07s ===",
            "=== 5 passed in 0.52s ===",
        ),
        (
            "took 3 ms for 30 minutes",
            "took 3 ms for 30 minutes",
            "took 41 ms for 30 minutes",
            "took 3 ms for 45 minutes",
        ),
        ("a\nb\nc", "b\na\nc", "c\nb\na", "a\nb\nb"),
        ("yes", "slow disk, waiting\nyes", "slow disk, waiting\nslow disk, waiting\nyes", "no"),
        ("42\n1709", "42\n88", "42\n5", "43\n1709"),
        ("wrote /srv/shop/a1.log", "wrote /srv/shop/b2.log", "wrote /home/ci/c3.log", "lost /srv/shop/a1.log"),
        (
            "/a/site-packages/x.py:3: old",
            "/a/site-packages/x.py:3: old",
            "/b/c/site-packages/x.py:3: old",
            "/b/site-packages/y.py:3: old",
        ),
    ],
)
def test_only_what_varied_may_differ(one, other, same, changed):
    noise = learnt(one, other)
    assert differences(noise, one, same) == [] and differences(noise, one, changed)


@pytest.mark.parametrize("line", ["gives up after 30s", "waits 2 seconds", "the lap took 1.5s"])
def test_a_duration_that_the_program_did_not_measure_is_exact(line):
    assert learnt(line, line, exchange(chat_reply("It took 1", ".5s"))) == OutputNoise()


def test_a_sequential_program_keeps_its_order_and_a_diff_leaves_the_noise_out():
    noise = learnt("a\npid 1\nb", "a\npid 2\nb")
    assert noise == OutputNoise(varying_lines=["pid {number}"]) and differences(noise, "a\nb", "b\na")
    assert differences(noise, "a\npid 1\nb", "x\npid 7\nb") == ["- a", "+ x", "  pid 1"]


def test_requests_under_way_at_once_are_parallel_work():
    first, second = exchange(chat_reply("Oak")), exchange(chat_reply("Elm"), stream=1)
    with timeline_of([*first, *second]) as in_turn, timeline_of([first[0], *second, *first[1:]]) as at_once:
        assert works_in_parallel(at_once) and not works_in_parallel(in_turn)
