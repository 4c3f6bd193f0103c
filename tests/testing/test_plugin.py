import subprocess
import sys

import httpx
import pytest

import ratatoskr

pytest_plugins = ["pytester"]

SCRIPT = 'dialect = "openai-chat"\n[[turn]]\nsteps = [{text = "oak"}, {text = " elm"}]\n'
ASKED = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "trees?"}]}
PRELUDE = f"""
import httpx, pytest

SCRIPT = {SCRIPT!r}

def ask(server, path="/v1/chat/completions"):
    return httpx.stream("POST", server.url + path, json={ASKED!r}, headers={{"x-api-key": "open-sesame"}}, verify=False)
"""


@pytest.fixture
def suite(pytester, monkeypatch):
    # pytest reuses a test file's bytecode if its size and its time in whole seconds are unchanged. Two versions of the
    # file can be that alike, and then the old one would run.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(tests, *options):
        pytester.makepyfile(test_trees=PRELUDE + tests)
        return pytester.runpytest_inprocess("-p", "no:cacheprovider", "-p", "no:hypothesispytest", *options)

    return run


def test_unused_it_imports_nothing_more(tmp_path):
    (tmp_path / "test_idle.py").write_text(
        "import sys\n"
        "def test_idle():\n"
        "    loaded = {name for name in sys.modules if name.startswith(('ratatoskr', 'msgspec', 'zstandard'))}\n"
        "    assert loaded == {'ratatoskr', 'ratatoskr.testing', 'ratatoskr.testing.plugin'}\n"
    )
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in result.stdout


@pytest.mark.ratatoskr(script=SCRIPT)
def test_the_conversation_shows_what_the_client_sent_and_how_far_it_read(ratatoskr_server):
    ratatoskr_server.hold(event=1)
    with httpx.stream("POST", f"{ratatoskr_server.url}/v1/chat/completions?a=1", json=ASKED, verify=False) as response:
        lines = response.iter_lines()  # dropping the iterator would hang up
        next(line for line in lines if "oak" in line)
        ratatoskr_server.wait_for_hold()
    (request,) = ratatoskr_server.requests
    assert (request.path, request.query, request.json) == ("/v1/chat/completions", "a=1", ASKED)
    (turn,) = ratatoskr_server.conversation()
    assert turn.items() >= {"prompt": "trees?", "text": "oak", "status": "cancelled", "events": 2}.items()


RECORDED = """
pytestmark = pytest.mark.ratatoskr(upstream={upstream!r})

@pytest.mark.parametrize("tree", ["a/b"])
def test_chat(ratatoskr_server, snapshot, tree):
    ratatoskr_server.hold(event=1)
    with ask(ratatoskr_server, "/chat/completions") as response:
        lines = response.iter_lines()
        next(line for line in lines if "oak" in line)
        ratatoskr_server.wait_for_hold()
        ratatoskr_server.release()
        assert "elm" in "".join(lines)
    (request,) = ratatoskr_server.requests
    assert (request.path, request.header("x-api-key")) == ("/chat/completions", "open-sesame")
    assert ratatoskr_server.conversation() == snapshot
"""


def test_one_test_records_and_then_replays(suite, pytester):
    with ratatoskr.start_stub(script=SCRIPT, speed=0, loop=True) as real:
        tests = RECORDED.format(upstream=f"{real.url}/v1")
        suite(tests).stdout.fnmatch_lines(["*has not been recorded yet: run pytest --record-snapshots"])
        suite(tests, "--record-snapshots", "--snapshot-update").assert_outcomes(passed=1)
        (path,) = pytester.path.glob("recordings/test_trees/*")
        recorded = path.read_bytes()
        failed = suite(tests + "    assert False\n", "--record-snapshots")
    failed.stdout.fnmatch_lines(["the test did not pass, so * was not written"])
    assert (path.read_bytes(), len(real.requests)) == (recorded, 2)
    suite(tests).assert_outcomes(passed=1)
    snapshot = (pytester.path / "__snapshots__" / "test_trees.ambr").read_text()
    assert ("'oak elm'" in snapshot, "raw" in snapshot) == (True, False)


def test_a_script_that_runs_out_fails_a_test_that_swallows_the_error(suite):
    result = suite("""
@pytest.mark.ratatoskr(script=SCRIPT)
def test_twice(ratatoskr_server):
    for _ in range(2):
        with ask(ratatoskr_server) as response:
            response.read()
""")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*/v1/chat/completions*", "to see what the client saw: ratatoskr replay *.sse.zst"])


def test_a_marker_that_makes_no_sense_is_explained(suite):
    result = suite("""
def test_bare(ratatoskr_server): pass

@pytest.mark.ratatoskr(script=SCRIPT, sped=2)
def test_typo(ratatoskr_server): pass

@pytest.mark.ratatoskr("missing.sse.zst")
def test_missing(ratatoskr_server): pass

@pytest.mark.ratatoskr(upstream="http://127.0.0.1:1", faults=["cut@1"])
def test_both(ratatoskr_server): pass

@pytest.mark.ratatoskr("cassette.yaml", upstream="http://127.0.0.1:1")
def test_would_overwrite_a_cassette(ratatoskr_server): pass
""")
    result.assert_outcomes(errors=5)
    result.stdout.fnmatch_lines(
        ["*say what to play*", "*did you mean speed?", "*missing.sse.zst*", "*no faults*", "*one .sse.zst file*"]
    )


SEVERAL = """
pytestmark = pytest.mark.ratatoskr("both.sse.zst", upstream={upstreams!r})

def said(server, upstream, prompt):
    body = dict(model="m", messages=[dict(role="user", content=prompt)])
    reply = httpx.post(server.url_for(upstream) + "/chat/completions", json=body, verify=False)
    assert server.requests[-1].path == "/v1/chat/completions"
    return reply.json()["choices"][0]["message"]["content"]

@pytest.mark.ratatoskr(match="content", strict=True)
def test_both(ratatoskr_server):
    assert [said(ratatoskr_server, upstream, "trees?") for upstream in {asked!r}] == {expected!r}

def test_unlike(ratatoskr_server):
    said(ratatoskr_server, {asked[0]!r}, "fish?")
"""


def test_several_upstreams_are_recorded_together_and_replayed_apart(suite):
    with ratatoskr.start_stub(script=SCRIPT) as one, ratatoskr.start_stub(script=SCRIPT.replace("oak", "yew")) as two:
        both = [f"{one.url}/v1", f"{two.url}/v1"]
        tests = SEVERAL.format(upstreams=both, asked=both, expected=["oak elm", "yew elm"])
        suite(tests, "--record-snapshots", "-k", "both").assert_outcomes(passed=1)
    result = suite(SEVERAL.format(upstreams=both, asked=both[::-1], expected=["yew elm", "oak elm"]), "-W", "error")
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(["*recorded for another request*"])
    result = suite(SEVERAL.format(upstreams=both, asked=both[:1], expected=["oak elm"]), "-k", "both")
    result.stdout.fnmatch_lines(["*stream 1 * was not used*", "*1 failed*"])
