import os
from contextlib import contextmanager

import pytest

from ratatoskr.analysis.sources import project, search
from ratatoskr.analysis.sources.search import find_sources
from ratatoskr.core.records import Frame, Request
from ratatoskr.timeline.request import RequestCache
from tests.agents import Agent, one_by_one
from tests.support import timeline_of

PROMPT = "You are the harbour master of Oban. Answer in two lines."


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@contextmanager
def searched(root, agent, ran=()):
    """The timeline of the agent's run, with the places that a search of `root` stores."""
    records = one_by_one(agent)
    for record in records:
        if isinstance(record, Request):
            record.frames = [Frame(name, 1) for name in ran]
    with timeline_of(records) as timeline:
        places = find_sources(timeline, root, None)
    with timeline_of([*records, *places]) as timeline:
        yield timeline


def place(frame):
    return frame and f"{frame.file}:{frame.line}"


def line_of(root, files, text=PROMPT, at=None, ran=()):
    """Where a system text starts, or where the words `at` in it are."""
    write(root, files)
    with searched(root, Agent(system=text, tools=()).say("Hi").reply("Hello."), ran) as timeline:
        element = timeline.turns[0].request.element(0)
        return place(timeline.program.sources.of_element(element, at and text.index(at)))


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.py", f'import os\nP = "{PROMPT}"\n', 2),
        ("a.py", 'P = (\n  "You are the harbour "\n  "master of Oban. "\n  f"Answer in {n} lines."\n)', 4),
        ("a.py", 'P = dedent("""\\\n    You are the harbour master of Oban.\n    Answer in two lines.""")', 3),
        ("a.js", "p = 'You are the harbour master of ' + port +\n  '.\\nAnswer in two lines.'", 2),
        ("a.ts", "p = `You are the harbour master of ${ports.at(0).name}.\nAnswer in two lines.`", 2),
        ("a.go", 'fmt.Sprintf("You are the %s master of Oban. " +\n"Answer in %s lines.", a, b)', 2),
        ("a.yaml", "name: x\nprompt: >\n  You are the harbour master\n  of Oban. Answer in two lines.\n", 4),
        ("a.j2", "You are the harbour master of {{ port }}.\n{% if short %}\nAnswer in two lines.\n{% endif %}", 3),
        ("a.json", '{\n"p": "You are the h\\u0061rbour master of Oban.\\n\\tAnswer in two lines."}', 2),
        ("a.md", b"\xef\xbb\xbfYou are the harbour master of Oban.\r\n\r\nAnswer in two lines.\r\n", 3),
        ("a.txt", b"caf\xe9\rYou are the harbour master of Oban.\rAnswer in two lines.", 3),
        ("a.py", f'# P = "{PROMPT}"\nP = "{PROMPT}"', 2),
    ],
)
def test_a_text_is_found_however_it_is_written(tmp_path, name, content, line):
    assert line_of(tmp_path, {name: content}, at="Answer") == f"{name}:{line}"


def test_text_without_spaces_is_found(tmp_path):
    files = {"a.py": 'A = 1\nP = f"你是港口的管理员。客户是{name}。请用两句话回答。"'}
    assert line_of(tmp_path, files, "你是港口的管理员。客户是None。请用两句话回答。", at="None") == "a.py:2"


@pytest.mark.parametrize(("at", "line"), [("Ada", 1), ("None", 2), ("Mull", 3)])
def test_a_value_that_was_filled_in_leads_to_its_hole(tmp_path, at, line):
    files = {"a.py": 'P = (f"You help {name}. Answer in two lines.\\n"\n  f"Plan: {plan}\\n"\n  f"Port: {port}")'}
    assert line_of(tmp_path, files, "You help Ada. Answer in two lines.\nPlan: None\nPort: Mull", at) == f"a.py:{line}"


def test_a_prompt_may_come_from_several_files(tmp_path):
    files = {"role.md": "You are the harbour master of Oban.\n", "style.md": "\nAnswer in two lines.\n"}
    assert [line_of(tmp_path, files, at=at) for at in (None, "two")] == ["role.md:1", "style.md:2"]


def test_two_equal_places_give_none_unless_only_one_file_ran(tmp_path):
    files = {"a.py": f'P = "{PROMPT}"', "b.py": f'P = "{PROMPT}"'}
    assert line_of(tmp_path, files) is None
    assert line_of(tmp_path, files, ran=["b.py"]) == "b.py:1"
    assert line_of(tmp_path / "one", {"a.py": f'P = "{PROMPT}"\nQ = "{PROMPT}"'}) is None


def test_a_template_beats_a_test_that_quotes_its_result(tmp_path):
    files = {"a.py": 'f"You are the harbour master of {port}. Answer in two lines."', "tests/test_a.py": f'"{PROMPT}"'}
    assert line_of(tmp_path, files, at="Oban") == "a.py:1"


def test_words_that_agree_by_chance_are_no_source(tmp_path):
    assert line_of(tmp_path, {"a.py": 'P = "Today you ask the harbour master of Oban for a berth."'}) is None


@pytest.mark.parametrize(
    "name",
    [
        *("node_modules/x/a.js", "env/lib/a.py", ".env", "prod.env", "config/secrets.yaml", ".git/a", "README.md"),
        *("out/a.txt", "src/a.tmp", "src/made.py", "run.log"),
    ],
)
def test_dependencies_ignored_files_and_secrets_are_not_searched(tmp_path, name):
    ignoring = {".gitignore": b"\xef\xbb\xbfout/\r\n!\r\n*.tmp\r\n", "src/.gitignore": "/made.py", "env/pyvenv.cfg": ""}
    assert line_of(tmp_path, {**ignoring, name: PROMPT}) is None


def test_the_ignore_files_of_the_repository_above_count(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*.txt\nscratch/"})
    assert line_of(tmp_path / "app", {"a.txt": PROMPT, "b.md": PROMPT}) == "b.md:1"
    assert line_of(tmp_path / "scratch", {"b.md": PROMPT}) == "b.md:1"


def test_links_pipes_and_files_outside_are_not_read(tmp_path):
    write(tmp_path, {"outside/a.py": PROMPT, "app/b.py": ""})
    (tmp_path / "app/link.py").symlink_to(tmp_path / "outside/a.py")
    (tmp_path / "app/folder").symlink_to(tmp_path / "outside")
    os.mkfifo(tmp_path / "app/pipe")
    assert line_of(tmp_path / "app", {}, ran=["../outside/a.py", "link.py", "pipe"]) is None


def test_a_file_that_the_run_wrote_is_not_its_source(tmp_path):
    write(tmp_path, {"transcript.txt": PROMPT})
    os.utime(tmp_path / "transcript.txt", (2**32, 2**32))
    assert line_of(tmp_path, {}) is None


def test_in_a_home_folder_only_the_folders_of_the_program_are_searched(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {"Documents/a.txt": PROMPT, "app/main.py": "", "app/prompts/a.txt": PROMPT}
    assert line_of(tmp_path, files) is None
    assert line_of(tmp_path, files, ran=["app/main.py"]) == "app/prompts/a.txt:1"


def test_a_huge_project_is_searched_only_so_far_and_near_the_program_first(tmp_path, monkeypatch):
    monkeypatch.setattr(project, "_MOST_ENTRIES", 20)
    files = {f"data/{n}.txt": "" for n in range(30)} | {"src/main.py": "", "src/a.txt": PROMPT}
    assert line_of(tmp_path, files) is None
    assert line_of(tmp_path, files, ran=["src/main.py"]) == "src/a.txt:1"


def test_a_prompt_with_a_clock_is_read_only_a_few_times_and_known_in_every_turn(tmp_path, monkeypatch):
    write(tmp_path, {"a.py": f'\nP = f"It is {{now}}. {PROMPT}"'})
    agent = Agent(tools=()).say("Go.")
    for minute in range(30):
        agent.system = f"It is 9:{minute}. {PROMPT}" + " " * 5000  # A short one would be kept as it is.
        agent.reply(calls=[("look", str(minute))])
    reads, parse = [], RequestCache.parse
    monkeypatch.setattr(RequestCache, "parse", lambda *given: reads.append(1) or parse(*given))
    with searched(tmp_path, agent) as timeline:
        assert len(reads) == search._MOST_VERSIONS
        assert place(timeline.program.sources.of_element(timeline.turns[-1].request.element(0))) == "a.py:2"


@pytest.mark.parametrize(
    ("description", "content", "expected"),
    [
        ("The tide at a port.", '@tool\ndef tide(port):\n    """The tide at a port."""', "a:2"),
        ("The tide at a port.", 'T = {\n"name": "tide",\n"description": "The tide at a port."}', "a:2"),
        ("The tide at a port.", '\n\nx = tool("The tide at a port.")', "a:3"),
        ("", "tools = {\n  tide: tool({ execute }),\n}\ntide()", "a:2"),
        ("", "def tide(): ...\nclass A:\n  def tide(): ...", None),
        ("A dependency defines this one.", "def tide(): ...", None),
    ],
)
def test_a_tool_leads_to_its_definition(tmp_path, description, content, expected):
    write(tmp_path, {"a": content})
    agent = Agent()
    agent.extra = {"tools": [{"type": "function", "function": {"name": "tide", "description": description}}]}
    with searched(tmp_path, agent.say("Hi").reply("Hello.")) as timeline:
        assert place(timeline.program.sources.of_element(timeline.turns[0].request.element(0))) == expected
