"""The recorded Worldtree snapshots. docs/maintainers/SPEC-PIN.md says how to renew them."""

import os
import shutil
from pathlib import Path

import pytest

from ratatoskr.dialects.profiles.loading import load_profile
from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer
from tests.snapshots.recorded import FOLDER, SNAPSHOTS, Snapshot, goldens, refresh

GOLDENS = Path(__file__).with_name("goldens")
WORLDTREE = builtin_profile("worldtree")


@pytest.fixture(scope="module")
def problems(request, tmp_path_factory):
    """Why each snapshot could not be recorded. With this scope it runs before the keys leave the environment."""
    if not request.config.getoption("--record-snapshots"):
        return {}
    profile, scratch = load_profile(os.environ.get("RATATOSKR_PROFILE", "worldtree")), tmp_path_factory.mktemp("fresh")
    url, tool_prompt = os.environ.get("RATATOSKR_SERVER"), profile.conform_prompt
    tool_prompt = None if tool_prompt == WORLDTREE.conform_prompt else tool_prompt
    found = {name: refresh(name, FOLDER, scratch, profile, url, tool_prompt) for name in SNAPSHOTS}
    for name, text in goldens(FOLDER).items():
        (GOLDENS / name).write_text(text, "utf-8")
    return found


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_snapshot_holds_what_it_is_named_for(name, problems):
    if problem := problems.get(name):
        pytest.fail(f"{name} was left as it was: {problem}", pytrace=False)
    assert not Snapshot(name, FOLDER / f"{name}.sse.zst").problem


@pytest.mark.parametrize("name", ["events.txt", "turns.txt"])
def test_the_snapshots_match_their_golden(name, problems):
    assert goldens(FOLDER)[name] == (GOLDENS / name).read_text("utf-8")


@pytest.mark.parametrize("name", ["cancelled", "resumed"])
def test_one_can_still_be_recorded_from_the_stub(name, tmp_path):
    (tmp_path / "kept").mkdir()
    assert not refresh(name, tmp_path / "kept", tmp_path, WORLDTREE)
    assert (tmp_path / "kept" / f"{name}.sse.zst").exists()


def test_only_a_good_recording_of_another_shape_replaces_a_snapshot(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "kept")

    def again(number, steps):
        (scratch := tmp_path / str(number)).mkdir()
        with StubServer([parse_script(f'profile = "worldtree"\n[[turn]]\nsteps = [{steps}]')]) as server:
            problem = refresh("happy-path", folder, scratch, WORLDTREE, server.url)
        return problem, (folder / "happy-path.sse.zst").read_bytes(), goldens(folder)

    first = again(0, '{text = "Hello there."}')
    assert again(1, '{text = "Other words, and more of them."}') == first
    problem, *kept = again(2, '{error = "down"}')
    assert "got 'error'" in problem
    assert kept == [*first[1:]]
    assert "must not replace" in refresh("happy-path", folder, tmp_path, WORLDTREE)
    drifted = again(3, '{text = "Hello."}, {event = "citation", data = {page = 12}}')[2]
    assert set(drifted["events.txt"].splitlines()) ^ set(first[2]["events.txt"].splitlines()) == {
        "citation /page number"
    }
