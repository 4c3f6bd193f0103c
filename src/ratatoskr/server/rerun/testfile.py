"""Write a pytest file that passes against a recording."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from pprint import pformat
from textwrap import indent

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import keys_in_command
from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.records import WEBSOCKET
from ratatoskr.dialects.hosts import authority_of, is_base_url_variable
from ratatoskr.recording import store
from ratatoskr.recording.importers.sources import require_traffic
from ratatoskr.recording.packing import save
from ratatoskr.timeline.events import SocketMessage, messages_by_socket
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

# Whatever comes from the recording goes in as a Python literal, so none of it can become code.
_WITH_A_COMMAND = '''"""Runs the application against its recording, with no network and no key."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

RATATOSKR = [sys.executable, "-m", "ratatoskr"] if find_spec("ratatoskr") else ["ratatoskr"]
RECORDING = Path(__file__).parent / {recording!r}
COMMAND = {command!r}
BASE_URLS = {base_urls!r}  # as when it was recorded; nothing is sent to them


def test_it_runs_as_recorded():
    rerun = [*RATATOSKR, "rerun", RECORDING, "--strict", "--", *COMMAND]
    folder = Path(__file__).parent / {folder!r}
    ran = subprocess.run(rerun, cwd=folder, env=os.environ | BASE_URLS, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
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


def write_test(timeline: Timeline, path: Path, command: Sequence[str], *, force: bool) -> Path:
    """Returns the copy of the recording that goes with it. The command that a recording holds is never used."""
    require_traffic(timeline.reader, "made into a test")
    if not (path.name.endswith(".py") and path.name.startswith("test_")):
        raise RatatoskrError(f"pytest finds only files named like test_agent.py, not {path.name}")
    store.check_free(path, force=force)
    copy = path.parent / "recordings" / f"{path.stem}{store.SUFFIX}"
    name = copy.relative_to(path.parent).as_posix()
    if command:
        folder = Path(os.path.relpath(Path.cwd(), path.parent)).as_posix()
        words = list(command)
        for key in keys_in_command(command):  # a rerun needs none
            words = [word.replace(key, "masked") for word in words]
        text = _WITH_A_COMMAND.format(recording=name, command=words, folder=folder, base_urls=_base_urls(timeline))
    else:
        text = _with_requests(timeline, name)
    with cannot(f"write {path}"):
        copy.parent.mkdir(parents=True, exist_ok=True)
        save(copy, timeline.reader.header, timeline.reader.records_again(), force=force)
        path.write_text(text, "utf-8")
    return copy


def _base_urls(timeline: Timeline) -> dict[str, str]:
    """The user's own variables that led to the recorded servers. One that may hold a credential is left out."""
    urls = [re.sub("^ws", "http", stream.request.url) for stream in timeline.streams.values()]
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if is_base_url_variable(name) and re.fullmatch(r"\w+://[^@?]+", value)
        if any(url.startswith(re.sub("^ws", "http", value)) for url in urls)
    }


def _with_requests(timeline: Timeline, recording: str) -> str:
    turns = [turn for turn in timeline.turns if authority_of(turn.request.url)]
    if not turns:
        raise RatatoskrError(f"{timeline.reader.name} holds no request to a server; give the application as -- COMMAND")
    lines = _client_code(timeline, turns)
    views = [turn.view(timeline.last) for turn in turns]
    return _WITH_REQUESTS.format(
        recording=recording,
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
