"""What may differ in a rerun of a real program, and what a failure shows."""

import shutil
import subprocess
import sys
from datetime import datetime

import pytest
from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.core.records import SourcePlace, Start
from ratatoskr.recording.packing import save
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.rerun.running import rerun_summary
from ratatoskr.timeline.opening import open_timeline
from tests.server.proxy.rig import stored
from tests.server.rerun.rig import app, record, rerunner

ASK = """
import datetime, json, os, secrets, sys, time, urllib.error, urllib.request, uuid
def ask(*texts, system="Be kind."):
    messages = [{"role": "system", "content": system}, *({"role": "user", "content": text} for text in texts)]
    body = json.dumps({"model": "m", "messages": messages}).encode()
    try:
        reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
    except urllib.error.HTTPError:
        return ""
    return json.load(reply)["choices"][0]["message"]["content"]
"""
LONG_AGO = datetime.fromisoformat("2024-02-29T23:30:00+09:00")


def rerun(path, command, **options):
    with rerunner(path, command) as runner:
        outcome = runner.run(None, None, **options)
        return outcome, "\n".join(rerun_summary(outcome))


def made_long_ago(path):
    with RecordingReader.open(path) as reader:
        records = [replace(one, time_zone="Asia/Tokyo") if type(one) is Start else one for one in reader.records()]
        save(old := path.with_name("old.sse.zst"), replace(reader.header, started=LONG_AGO.isoformat()), records)
    return old


PYTHON_CLOCK = """
import copy, logging, pickle
now = datetime.datetime.now()
assert type(now) is datetime.datetime and pickle.loads(pickle.dumps(now)) == now
assert copy.deepcopy(time.time) is time.time
class Holder: clock = time.time
assert abs(Holder().clock() - now.timestamp()) < 5 and abs(time.time_ns() / 1e9 - time.time()) < 5
print(f"{now:%F %R}", datetime.date.today(), time.strftime("%F %R"), f"{datetime.datetime.now(datetime.UTC):%R}")
"""
NODE_CLOCK = """
const now = new Date(), format = new Intl.DateTimeFormat('sv', { dateStyle: 'short', timeStyle: 'short' });
require('assert')(require('fs').statSync('.').mtime instanceof Date && now.constructor === Date);
require('assert')(Date.now() - now < 5000);
console.log(format.format(now), new Date(+now).toLocaleDateString('sv'), format.format(),
  now.toISOString().slice(11, 16));
"""


@pytest.mark.parametrize("command", [app(ASK + PYTHON_CLOCK), ["node", "-e", NODE_CLOCK]], ids=["python", "node"])
def test_the_programs_clock_starts_at_the_recordings_time_and_in_its_zone(model, capfd, command):
    if not shutil.which(command[0]):
        pytest.skip("Node is not installed")
    outcome, _ = rerun(made_long_ago(record(app(ASK + "ask('a')"))), command)
    assert capfd.readouterr().out == "2024-02-29 23:30 2024-02-29 2024-02-29 23:30 14:30\n"
    if command[0] == sys.executable:  # the new recording knows what time its program saw
        with open_timeline(outcome.proxy.path) as timeline:
            assert timeline.program.start.clock_behind > 0 and timeline.program.start.time_zone == "Asia/Tokyo"


def test_the_clock_fresh_ids_and_the_place_may_differ_and_are_listed(model, tmp_path, monkeypatch):
    source = """
import random, string, tempfile
ids = uuid.uuid4(), uuid.uuid4().hex[:8], secrets.token_urlsafe()
ids += ("".join(random.choice(string.hexdigits) for _ in range(9)),)
with tempfile.TemporaryDirectory(prefix="job") as folder:
    ask(datetime.datetime.now().isoformat(), os.getcwd(), folder, *map(str, ids))
"""
    for name in ("oak", "elm"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "oak")
    path = record(app(ASK + source))
    monkeypatch.chdir(tmp_path / "elm")
    outcome, said = rerun(path, app(ASK + source))
    assert outcome.exit_status(strict=True) == 0, said
    assert "the clock: 2" in said and said.count("a fresh random id: ") >= 4 and "the place: " in said


def test_a_reply_that_quotes_a_fresh_id_is_played_with_the_new_one(model):
    source = "ticket = str(uuid.uuid4()).upper(); said = ask(ticket); ask(ticket, said); sys.exit(said != ticket)"
    outcome, said = rerun(record(app(ASK + source)), app(ASK + source))
    assert outcome.exit_status(strict=True) == 0, said


def test_an_id_that_the_program_did_not_generate_may_not_differ(model):
    path = record(app(ASK + "ask('room 3f0c8a52-7d1e-4c3b-9a6f-5e2d1b0c4a77')"))
    for room in ("'9b2f6c1e-51aa-4a4a-8b8b-7c90e3f1d2ad'", "str(uuid.uuid4())"):
        assert rerun(path, app(f"{ASK}ask('room ' + {room})"))[0].exit_status(strict=True) == 1


def test_node_reports_the_ids_that_it_generates(model):
    if not shutil.which("node") or int(subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"])) < 20:
        pytest.skip("Node 20 or later is not installed")
    source = """
    import { randomUUID, randomBytes } from 'node:crypto';
    const ids = [randomUUID(), crypto.randomUUID(), randomBytes(8).toString('hex')];
    ids.push(Math.random().toString(36).slice(2, 10));
    const content = `${new Date()} ${ids} ${Date.now()}`;
    const body = JSON.stringify({ model: 'm', messages: [{ role: 'user', content }] });
    await fetch(process.env.OPENAI_BASE_URL + '/chat/completions', { method: 'POST', body });
    """
    command = ["node", "--input-type=module", "-e", source]
    outcome, said = rerun(record(command), command)
    assert outcome.exit_status(strict=True) == 0, said


def test_a_failure_shows_the_first_edit_with_its_line_and_check_names_it(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = tmp_path / "shop.py"
    prompt = 'PROMPT = "You are the assistant of a small shop. Refunds take {} and need a receipt."\n'
    asks = 'for text in "ab": ask(text, system=f"Now: {datetime.datetime.now()}. {PROMPT}")\n'
    program.write_text(prompt.format("48 hours") + ASK + asks)
    path = record([sys.executable, "shop.py"])
    program.write_text("\n" + prompt.format("5 minutes") + ASK + asks)
    outcome, said = rerun(path, [sys.executable, "shop.py"])
    assert "differs from turn 0" in said and "/messages/0/content, from shop.py:2" in said
    assert said.count("[-48 hours-]{+5 minutes+}") == 1 and "1 later request failed too" in said
    with open_timeline(outcome.proxy.path) as timeline:
        (finding,) = [one for one in Checker(timeline).reports(timeline.last) if one.severity != "note"]
        assert (finding.code, source_of(timeline, finding).line) == ("not-in-recording", 2)
        assert "[-48 hours-]{+5 minutes+}" in finding.evidence


def test_a_new_credential_is_not_shown_in_a_difference(model):
    outcome, said = rerun(record(app(ASK + "ask('log in')")), app(ASK + "ask('log in DB_PASSWORD=Tr0ub4dor/h0rse+77')"))
    assert "DB_PASSWORD=[masked" in said and "h0rse" not in said + outcome.replayer.misses[0]


def test_only_a_rerun_that_went_wrong_searches_the_project_for_its_prompts(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source := tmp_path / "app.py").write_text(ASK + 'ask("Name the tallest tree in the valley, please.")')
    path = record(command := [sys.executable, "app.py"])
    assert stored(path, SourcePlace) and not stored(rerun(path, command)[0].proxy.path, SourcePlace)
    source.write_text(source.read_text().replace("tallest", "oldest"))
    assert any("oldest" in place.text for place in stored(rerun(path, command)[0].proxy.path, SourcePlace))
