"""`make-test`, the test that it writes, and updating that test."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ratatoskr import RatatoskrError, open_recording
from ratatoskr.core.records import Exit, Start
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.rerun.proving import measured_durations
from ratatoskr.server.rerun.testfile import Settings, read_settings, rewrite_settings, source_with_command
from tests.server.proxy.rig import stored
from tests.server.rerun.rig import model_server, record
from tests.share.export.support import command
from tests.support import chat_reply, exchange, timeline_of

TEST, RECORDING = Path("t/test_a.py"), Path("t/recordings/test_a.sse.zst")
APP = """
import json, os, sys, urllib.request, uuid
def post(url, *said):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text} for text in said]}).encode()
    return json.load(urllib.request.urlopen(url, body))["choices"][0]["message"]["content"]
post("SHOP", "order")
answer = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", f"Session {uuid.uuid4()}", "name a tree")
print(f"process {os.getpid()} in {os.getcwd()}", file=sys.stderr)
print(answer)
"""
COMMAND = ["--", sys.executable, "app.py"]


def edit(old, new):
    source = Path("app.py").read_text()
    assert old in source
    Path("app.py").write_text(source.replace(old, new))


def run_test(*flags):
    return command("rerun", RECORDING, "--test", TEST, *flags, *COMMAND)


def pytest_in(folder, *flags):
    line = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def shop():
    with model_server() as server:
        yield server


@pytest.fixture
def recorded(model, shop, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("GROQ_BASE_URL", "http://elsewhere.invalid/v1")
    Path("app.py").write_text(APP.replace("SHOP", f"http://127.0.0.1:{shop.server_port}/orders"))
    return record(COMMAND[1:])


@pytest.fixture
def made(recorded):
    assert command("make-test", recorded, "-o", TEST, *COMMAND).exit_code == 0


def test_it_passes_elsewhere_and_holds_little_of_this_machine(recorded, model, shop, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    command("make-test", recorded, "-o", TEST, *COMMAND)
    settings = read_settings(TEST)
    assert settings.base_urls == {"OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1"}
    assert settings.varying_lines == ["process {number} in {text}"] and "Session" in settings.request_noise[0]
    with RecordingReader.open(RECORDING) as reader:
        held = repr([reader.header, *reader.records()]) + TEST.read_text()
    assert [text for text in (str(tmp_path), sys.executable, "elsewhere", "Python-urllib") if text in held] == []
    assert stored(RECORDING, Start)[0].folder == "/project"
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setenv("HOME", "/nonexistent")
    ran = pytest_in(shutil.copytree(Path.cwd(), tmp_path / "another folder"))
    assert "1 passed" in ran.stdout and (model.asked, shop.asked) == (["name a tree"], ["order"])


@pytest.mark.parametrize("is_in_dotenv", [False, True])
def test_it_keeps_the_variable_that_leads_to_a_tool_unless_that_holds_a_key(recorded, shop, monkeypatch, is_in_dotenv):
    url, key = f"http://127.0.0.1:{shop.server_port}", "Zq81xLw0Pe7TnB45vKd2Rm9s"
    variables = {"SHOP_URL": url, "HOOK": f"{url}/hook?api_key={key}", "UNUSED_URL": f"{url}/unused"}
    Path("app.py").write_text(APP.replace('"SHOP"', 'os.environ["SHOP_URL"] + "/orders"'))
    edit("answer = ", f'post("{variables["HOOK"]}", "hook")\nanswer = ')
    monkeypatch.setenv("SHOP_URL", url)
    recording = record(COMMAND[1:])
    if is_in_dotenv:
        Path(".env").write_text("".join(f'{name}="{value}"\n' for name, value in variables.items()))
        edit('os.environ["SHOP_URL"]', f'os.environ.get("SHOP_URL", "{url}")')
        monkeypatch.delenv("SHOP_URL")
    else:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
    command("make-test", recording, "-o", TEST, *COMMAND)
    assert read_settings(TEST).base_urls.keys() == {"OPENAI_BASE_URL", "SHOP_URL"}
    monkeypatch.setenv("SHOP_URL", "not the recorded one")
    assert run_test().exit_code == 0


def test_an_update_sends_a_tools_request_to_the_server_that_is_set_now(recorded, shop, monkeypatch):
    Path("app.py").write_text(APP.replace('"SHOP"', 'os.environ["SHOP_URL"]'))
    monkeypatch.setenv("SHOP_URL", f"http://127.0.0.1:{shop.server_port}/orders")
    command("make-test", recorded, "-o", TEST, *COMMAND)
    edit('"order"', '"order two"')
    with model_server() as staging:
        monkeypatch.setenv("SHOP_URL", url := f"http://127.0.0.1:{staging.server_port}/orders")
        assert run_test("--update").exit_code == 0
    assert (shop.asked, staging.asked, read_settings(TEST).base_urls["SHOP_URL"]) == (["order"], ["order two"], url)


def test_a_crash_for_want_of_a_variable_gets_advice_that_fits_a_test(made):
    edit("answer = ", 'os.environ["NOT_SET_IN_CI"]\nanswer = ')
    said = run_test().stderr
    assert "may need a variable or a file" in said and "--no-strict" not in said


def test_a_change_in_a_request_the_output_or_the_status_fails_it(made):
    for old, new, why in [
        ("a tree", "a bush", "bush"),
        ("print(answer)", "print(answer.lower())", "+ name a tree"),
        ("print(answer)", "print(answer); sys.exit(3)", "exits with 3, and in the recording with 0"),
    ]:
        edit(old, new)
        done = run_test()
        assert (done.exit_code, why in done.stderr, "pytest --record-snapshots" in done.stderr) == (1, True, True)
        edit(new, old)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("a tree", "a bush", "does not do what the recording holds"),
        ("answer = post", "sys.exit(); post", "does not do what the recording holds"),
        ("print(answer)", "json.loads(answer)", "the command fails"),
    ],
)
def test_a_test_that_would_not_pass_is_not_written(recorded, old, new, why):
    edit(old, new)
    with pytest.raises(RatatoskrError, match=why):
        command("make-test", recorded, "-o", TEST, *COMMAND)
    assert not TEST.parent.exists()


def test_a_recording_of_a_crash_is_named_as_the_reason(recorded):
    edit("print(answer)", "json.loads(answer)")
    with pytest.raises(RatatoskrError, match="failed when it was recorded too"):
        command("make-test", record(COMMAND[1:]), "-o", TEST, *COMMAND)


def test_a_fix_that_changes_no_request_is_what_the_test_keeps(recorded):
    edit("print(answer)", "print(answer.title())")
    assert "expects what it prints now" in command("make-test", recorded, "-o", TEST, *COMMAND).stderr
    edit("answer.title()", "answer")
    assert run_test().exit_code == 1


def test_an_update_sends_only_what_changed_and_learns_new_noise(made, model, shop):
    edit('"name a tree"', 'f"name a tall tree for {os.getpid()}"')
    model.answers = type("Always", (), {"get": lambda *_: "A FIR"})()
    TEST.write_text(TEST.read_text() + "# my own note\n")
    ran = pytest_in(Path.cwd(), "--record-snapshots")
    assert ran.returncode == 0
    for text in ("tall", "{+", "tool calls: the same\n", "answer:", "+ A FIR", "cost: "):
        assert text in ran.stdout
    assert (len(model.asked), shop.asked) == (2, ["order"])
    assert len(read_settings(TEST).request_noise) == 2 and TEST.read_text().endswith("# my own note\n")
    before = RECORDING.read_bytes()
    assert run_test().exit_code == 0 and "up to date" in run_test("--update").stderr
    assert RECORDING.read_bytes() == before and len(model.asked) == 2


@pytest.mark.parametrize("ending", ["sys.exit(1)", "print(answer)"])
def test_a_failed_or_declined_update_leaves_the_recording_whole(recorded, monkeypatch, ending):
    before = recorded.read_bytes()
    edit("a tree", "a bush")
    edit("print(answer)", ending)
    monkeypatch.setattr("ratatoskr.cli.made_tests._is_accepted", lambda recording: False)
    done = command("rerun", recorded, "--update", *COMMAND)
    assert (done.exit_code, "left as it was" in done.stderr, recorded.read_bytes()) == (1, True, before)


def test_a_time_that_a_tool_measured_is_noise_even_if_it_never_varied():
    call = {"id": "c1", "type": "function", "function": {"name": "shell", "arguments": "{}"}}
    asked = [{"role": "user", "content": "Go"}]
    reply = {"role": "assistant", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "Wall time: 0.0 seconds\nLimit: 60.0 seconds"}
    event = {"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, **call}]}, "finish_reason": "tool_calls"}]}
    first = exchange([f"data: {json.dumps(event)}\n\n".encode()], body={"model": "m", "messages": asked})
    second = exchange(chat_reply("Done"), stream=1, body={"model": "m", "messages": [*asked, reply, result]})
    with timeline_of([*first, *second, Exit(10**6, 0)]) as run:
        assert list(measured_durations(run)) == ["/messages/*/content: Wall time: {number} seconds"]


def test_any_recording_can_be_updated(recorded, shop):
    edit("a tree", "a bush")
    assert command("rerun", recorded, "--update", *COMMAND).exit_code == 0
    with open_recording(recorded) as recording:
        assert recording.turns()[-1].text == "NAME A BUSH" and shop.asked == ["order"]


def test_settings_are_literals_that_come_back_as_they_were_written(tmp_path):
    hostile = '"\'\\\n{0} é """ \u2028'
    settings = Settings(base_urls={"A": hostile}, varying_lines=[hostile, "plain\\"], any_order=True, probe=False)
    (test := tmp_path / "test_a.py").write_text(source_with_command(test, ["app", hostile], Settings()))
    rewrite_settings(test, settings)
    assert read_settings(test) == settings
    test.write_text(test.read_text().replace('"any_order"', '"any_ordre"'))
    with pytest.raises(RatatoskrError, match="did you mean any_order"):
        read_settings(test)
