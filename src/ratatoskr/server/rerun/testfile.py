"""Write a pytest file for a recording, and read and rewrite the settings in it."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from pprint import pformat
from textwrap import indent

import msgspec

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.records import WEBSOCKET
from ratatoskr.core.settings import Mistake, typed
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.recording import store
from ratatoskr.recording.packing import save, sibling, write_all
from ratatoskr.server.rerun.printed import STREAMS, OutputNoise
from ratatoskr.timeline.events import SocketMessage, messages_by_socket
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_RECORDINGS = "recordings"
_PYTHON = re.compile(r"(?i)python[\d.]*(?:\.exe)?")

# Whatever comes from the recording goes in as a Python literal, so none of it can become code.
_WITH_A_COMMAND = '''"""Runs the application against its recording, with no network and no key.

It must send the same requests, print the same and exit with the same status.
After an intended change, run `pytest --record-snapshots`.
"""

{imports}import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

RATATOSKR = [sys.executable, "-P", "-m", "ratatoskr"] if find_spec("ratatoskr") else ["ratatoskr"]
RECORDING = Path(__file__).parent / {recording}
FOLDER = (Path(__file__).parent / {folder}).resolve()
COMMAND = [{command}]
SETTINGS = {settings}


def test_it_runs_as_recorded(pytestconfig):
    update = ["--update"] if pytestconfig.getoption("--record-snapshots", False) else []
    rerun = [*RATATOSKR, "rerun", RECORDING, "--test", __file__, *update, "--", *COMMAND]
    ran = subprocess.run(rerun, cwd=FOLDER, input="", capture_output=True, text=True, errors="replace")
    if ran.returncode:
        pytest.fail(ran.stderr, pytrace=False)
    print(ran.stderr)
'''
_WITH_REQUESTS = '''"""Plays a recording to the application, and checks what was said."""

{imports}

def application(url_for):
    """Call your own code here instead, with `url_for(BASE_URL)` in place of each base URL."""
{calls}

@pytest.mark.ratatoskr({recording!r}, match="content", strict=True)
def test_it_runs_as_recorded(ratatoskr_server):
    application(ratatoskr_server.url_for)
    turns = ratatoskr_server.conversation()
    said = [(turn.get("text", ""), [call["name"] for call in turn.get("tool_calls", [])]) for turn in turns]
    assert sorted(said) == sorted(EXPECTED)


EXPECTED = {expected}
'''
_IMPORTS = {  # by what shows that one is needed
    "with suppress(": "from contextlib import suppress\n\n",
    "httpx.request(": "import httpx\n",
    "": "import pytest\n",
    "with connect(": "from websockets.sync.client import connect\n",
}


class Settings(OutputNoise, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The `SETTINGS` of a test file. `_COMMENTS` says what each is."""

    base_urls: dict[str, str] = {}
    allow: list[str] = []
    ignore: list[str] = []
    request_noise: list[str] = []
    probe: bool = True

    @property
    def streams(self) -> list[str]:
        """The output that is compared."""
        return [stream for stream in STREAMS if stream not in self.ignore]

    @property
    def ignored_pointers(self) -> list[str]:
        return [place for place in self.ignore if place not in STREAMS]


_COMMENTS = {
    "base_urls": "Variables that the command gets. Only an update sends requests to these servers.",
    "allow": "Servers that the test really reaches.",
    "ignore": "What is not compared: pointers into requests, stdout or stderr.",
    "request_noise": "What varied in the requests of the unchanged command.",
    "varying_lines": "Printed lines that vary.",
    "exact_lines": "Printed lines that look like those, but did not vary.",
    "optional_lines": "Lines that only some runs print.",
    "any_order": "The command works in parallel, so its lines may come in any order.",
    "probe": "As with --no-probe.",
}


def recording_of(test: Path) -> Path:
    if not (test.name.endswith(".py") and test.name.startswith("test_")):
        raise RatatoskrError(f"pytest finds only files named like test_agent.py, not {test.name}; give -o such a name")
    return test.parent / _RECORDINGS / f"{test.stem}{store.SUFFIX}"


def write_test(test: Path, source: str, recording: Timeline) -> None:
    with cannot(f"write {test}"):
        recording_of(test).parent.mkdir(parents=True, exist_ok=True)
        save_recording(recording_of(test), recording)
        test.write_text(source, "utf-8")


def save_recording(path: Path, recording: Timeline) -> None:
    save(path, recording.reader.header, recording.reader.records_again(), force=True)


def owner_of(recording: Path) -> Path | None:
    """Return the test file that `make-test` wrote with this recording and a command, if there is one."""
    folder = recording.absolute().parent
    test = folder.parent / f"{recording.name.removesuffix(store.SUFFIX)}.py"
    is_beside_it = folder.name == _RECORDINGS and test.is_file()
    return test if is_beside_it and _settings_in(test)[1] else None


def read_settings(test: Path) -> Settings:
    """The file is parsed, and never run."""
    if (node := _settings_in(test)[1]) is None:
        raise RatatoskrError(f"{test} has no SETTINGS; --test takes a file that make-test wrote")
    try:
        return typed(ast.literal_eval(node), Settings, "SETTINGS")
    except (ValueError, TypeError):
        raise RatatoskrError(f"{test}: SETTINGS may hold only plain strings, lists and dictionaries") from None
    except Mistake as mistake:
        raise RatatoskrError(f"{test}: {mistake}") from None


def rewrite_settings(test: Path, settings: Settings) -> None:
    """Leave the rest of the file as the user has it."""
    source, node = _settings_in(test)
    assert node and node.end_lineno
    lines = source.splitlines(keepends=True)
    before = [*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]
    after = [lines[node.end_lineno - 1][node.end_col_offset :], *lines[node.end_lineno :]]
    text = _settings_text(settings).replace("\n", "\r\n" if b"\r\n" in source else "\n")
    with sibling(test := test.resolve()) as (draft, file):
        write_all(file, b"".join([*before, text.encode(), *after]))
        draft.chmod(test.stat().st_mode)
        draft.replace(test)


def _settings_in(test: Path) -> tuple[bytes, ast.expr | None]:
    with cannot(f"read {test}"):
        source = test.read_bytes()
    try:
        assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    except (SyntaxError, ValueError) as error:
        raise RatatoskrError(f"{test} is not valid Python: {error}") from None
    return source, next((node.value for node in assignments if ast.unparse(node.targets[0]) == "SETTINGS"), None)


def _settings_text(settings: Settings) -> str:
    given, lines = msgspec.to_builtins(settings), []
    for name, comment in _COMMENTS.items():
        if name not in given:
            continue
        value = given[name]
        lines.append(f"# {comment}")
        if isinstance(value, list):
            lines += [f'"{name}": [', *(f"    {_literal(item)}," for item in value), "],"]
        elif isinstance(value, dict):
            lines += [f'"{name}": {{', *(f"    {_literal(key)}: {_literal(value[key])}," for key in value), "},"]
        else:
            lines.append(f'"{name}": {value},')
    return "{\n" + "".join(f"    {line}\n" for line in lines) + "}" if lines else "{}"


def _literal(text: str) -> str:
    """Return Python for a string, in double quotes where that needs no escapes."""
    return repr(text) if '"' in text or "'" in text else f'"{repr(text)[1:-1]}"'


def source_with_command(test: Path, command: Sequence[str], settings: Settings) -> str:
    words = ", ".join([_program(command[0]), *map(_argument, command[1:])])
    return _WITH_A_COMMAND.format(
        imports="import shutil\n" if words.startswith("shutil") else "",
        recording=_literal(recording_of(test).relative_to(test.parent).as_posix()),
        folder=_literal(Path(os.path.relpath(Path.cwd(), test.parent.resolve())).as_posix()),
        command=words,
        settings=_settings_text(settings),
    )


def _program(word: str) -> str:
    """Return Python for the command's first word, such that another machine finds the program too."""
    path = Path(word)
    in_the_project = len(path.parts) > 1 and not path.is_absolute()
    is_elsewhere = path.is_absolute() and not path.is_relative_to(Path.cwd())
    if is_elsewhere and word == sys.executable:
        return "sys.executable"
    found = f"FOLDER / {_literal(path.as_posix())}" if in_the_project else _argument(word)
    if _PYTHON.fullmatch(path.name):
        return f"shutil.which({found}) or sys.executable"
    return f"shutil.which({found}) or {_literal(path.name)}" if is_elsewhere else _argument(word)


def _argument(word: str) -> str:
    path = Path(word)
    for folder, name in ((Path.cwd(), "FOLDER"), (Path.home(), "Path.home()")):
        if path.is_relative_to(folder) and folder != folder.parent and os.path.lexists(word):
            return f"{name} / {_literal(path.relative_to(folder).as_posix())}"
    return _literal(word)


def source_with_requests(test: Path, timeline: Timeline) -> str:
    turns = [turn for turn in timeline.turns if authority_of(turn.request.url)]
    if not turns:
        raise RatatoskrError(f"{timeline.reader.name} holds no request to a server; give the application as -- COMMAND")
    lines = _client_code(timeline, turns)
    views = [turn.view(timeline.last) for turn in turns]
    return _WITH_REQUESTS.format(
        recording=recording_of(test).relative_to(test.parent).as_posix(),
        imports="".join(line for use, line in _IMPORTS.items() if any(use in code for code in lines)),
        calls=indent("\n".join(lines), "    ", lambda line: True) + "\n",
        expected=pformat([(view.text, [call.name for call in view.tool_calls]) for view in views], width=108),
    )


def _client_code(timeline: Timeline, turns: list[Turn]) -> list[str]:
    """Statements that send the recorded requests: first those over HTTP, then the messages of each WebSocket."""
    streams = [stream for turn in turns for stream in turn.streams if stream.socket is None]
    lines = [line for stream in streams for line in _request(stream)]
    sockets = {turn.first_stream.socket for turn in turns if turn.request.method == WEBSOCKET}
    for number, messages in messages_by_socket(timeline).items():
        if number in sockets and number in timeline.streams:
            lines += _conversation(timeline.streams[number], messages)
    return lines


def _url(stream: Stream) -> str:
    url = stream.request.url.partition("#")[0]
    scheme, _, _, *path = url.split("/", 3)
    origin = f"{scheme.replace('http', 'ws') if stream.socket is not None else scheme}//{authority_of(url)}"
    return f"url_for({origin!r}) + {'/' + ''.join(path)!r}"


def _request(stream: Stream) -> Iterator[str]:
    body, headers = stream.request_body(), {k: v for k, v in stream.request.headers if k.lower() == "last-event-id"}
    value = jsontext.loads_or(body)
    yield f"body = {pformat(body if value is None else value, width=108, sort_dicts=False)}"
    arguments = f"{'content' if value is None else 'json'}=body{f', headers={headers!r}' if headers else ''}"
    call = f"httpx.request({stream.request.method!r}, {_url(stream)}, {arguments}, trust_env=False)"
    is_whole = stream.close is not None and stream.close.how in ("complete", "unknown")
    yield call if is_whole else f"with suppress(httpx.TransportError):  # this reply does not end\n    {call}"


def _conversation(stream: Stream, messages: list[SocketMessage]) -> Iterator[str]:
    yield f"with connect({_url(stream)}, proxy=None, max_size=None) as socket:"
    for by_client, run in groupby(messages, key=lambda message: message.by_client):
        if not by_client:
            yield f"    for _ in range({len(list(run))}):\n        socket.recv(timeout=10)"
            continue
        for message in run:
            yield f"    socket.send({message.data if message.binary else message.data.decode('utf-8', 'replace')!r})"
