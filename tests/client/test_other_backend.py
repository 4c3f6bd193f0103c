"""A server that shares no route, event name or field with Worldtree works with a profile and no code."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
import vcr
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.client.peer import said, talk
from tests.support import ROOT, wait_for

# The profile that the manual arrives at, so that its example is known to work.
PROFILE = (ROOT / "docs/profiles.md").read_text().split("```toml\n# helpdesk.toml\n")[1].split("```")[0]


def helpdesk():
    runs = {}

    def events(run, after=0):
        async def generate():
            for number, (name, data) in enumerate(run["events"][after:], after + 1):
                yield {"event": name, "id": f"e{number}", "data": json.dumps(data), "retry": 1}
                if number == 3 and run["ask"] == "drop":
                    return
                if number == 5 and run["ask"] == "slow":
                    await run["stop"].wait()
                    yield {"event": "aborted", "id": "last", "data": json.dumps({"why": "asked"})}
                    return

        return EventSourceResponse(generate())

    async def ask(request):
        question, name = (await request.json())["input"]["question"], f"r{len(runs)}"
        steps = [
            ("accepted", {"run": {"ref": name}}),
            ("stage", {"now": "search"}),
            ("lookup", {"ref": "k1", "fn": "find_order", "params": {"number": 7}}),
            ("found", {"ref": "k1", "rows": ["shipped"]}),
            *(("piece", {"out": [{"words": words}]}) for words in ("It has ", "shipped.")),
            ("finished", {"cost": {"read": 9, "written": 4}}),
        ]
        runs[name] = {"ask": question, "events": steps, "stop": asyncio.Event()}
        return events(runs[name])

    async def again(request):
        return events(runs[request.path_params["run"]], int(request.headers["last-event-id"][1:]))

    async def stop(request):
        runs[request.path_params["run"]]["stop"].set()
        return JSONResponse({})

    return Starlette(
        routes=[
            Route("/desk/agents", lambda request: JSONResponse({"result": [{"slug": "returns", "title": "Returns"}]})),
            Route("/desk/tickets", lambda request: JSONResponse({"ticket": {"no": 41}}), methods=["POST"]),
            Route("/desk/tickets/41/ask", ask, methods=["POST"]),
            Route("/desk/runs/{run}", stop, methods=["DELETE"]),
            Route("/desk/runs/{run}/feed", again),
            Route("/desk/queue", lambda request: JSONResponse({"waiting": len(runs)})),
        ]
    )


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url():
    with serving(helpdesk()) as url:
        yield url


def test_turns_cancel_resume_and_a_side_channel_all_work(tmp_path, url):
    async def script(talking):
        await talking.say("Where is order 7?")
        await talking.say("slow", cancel_after=5)
        await talking.say("drop")
        await talking.settle(30)

    seen = talk(tmp_path, url, PROFILE, script)
    plain, cancelled, resumed = seen.turns
    assert (plain.prompt, plain.text, plain.status) == ("Where is order 7?", "It has shipped.", "done")
    assert (plain.phases, plain.usage.input_tokens, plain.usage.output_tokens) == (["search"], 9, 4)
    assert [(call.name, call.arguments, call.result) for call in plain.tool_calls] == [
        ("find_order", {"number": 7}, ["shipped"])
    ]
    assert (cancelled.status, cancelled.finish_reason, cancelled.text) == ("cancelled", "asked", "It has ")
    assert (resumed.status, resumed.text, len(resumed.streams)) == ("done", "It has shipped.", 2)
    assert (said(seen, "choice"), said(seen, "session")) == (["returns"], ["41"])
    assert seen.bodies[-1] == b'{"waiting":3}'
    assert (seen.findings, [note for note in seen.notes if note.level != "info"]) == ([], [])


def test_the_rest_calls_replay_from_a_cassette(tmp_path):
    """vcrpy would buffer a stream whole, so only the plain calls go through it."""

    async def script(talking):
        await talking.settle(30)
        await talking._prepare()

    def run(url, mode):
        with vcr.use_cassette(
            tmp_path / "rest.yaml", record_mode=mode, match_on=["method", "path", "body"]
        ) as cassette:
            return talk(tmp_path, url, PROFILE, script), cassette

    with serving(helpdesk()) as url:
        recorded, _ = run(url, "all")
    replayed, cassette = run(url, "none")  # the server is gone
    assert cassette.all_played and len(cassette) == 3
    assert sorted(replayed.bodies) == sorted(recorded.bodies)
    assert (said(replayed, "choice"), said(replayed, "session")) == (["returns"], ["41"])
