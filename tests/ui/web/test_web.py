import asyncio
import json
import re
import socket
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest

import ratatoskr
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from ratatoskr.server.stub.server import StubServer
from ratatoskr.ui.web.server import DashboardServer
from tests.share.export.support import command
from tests.support import PATIENCE, chat_reply, exchange, saved


@asynccontextmanager
async def serving(*arguments, allowed=(), output=None):
    async with (
        DashboardServer(list(arguments), allowed, lambda line: None, output).listening("127.0.0.1", 0) as url,
        aiohttp.ClientSession() as client,
    ):
        yield client, url


async def painted(connection, *texts):
    seen = b""
    while not all(text in seen for text in texts):
        seen += await connection.receive_bytes(timeout=PATIENCE)
    return seen


async def ending(connection):
    async with asyncio.timeout(PATIENCE):
        async for message in connection:
            if message.type == aiohttp.WSMsgType.TEXT:
                return json.loads(message.data)[1]
    raise AssertionError("the socket closed without a word")


@pytest.mark.parametrize(
    ("has_token", "headers", "words"),
    [
        (False, {}, "token"),
        (True, {"Host": "tree.example"}, "--allow-host tree.example"),
        (True, {"Origin": "https://tree.example"}, "Origin"),
        (True, {"Origin": "null"}, "Origin"),
    ],
)
def test_page_and_socket_both_refuse(has_token, headers, words):
    async def check():
        async with serving("demo") as (client, url):
            url = url if has_token else url[:-2] + "é/"
            for path in ("", "static/js/textual.js"):
                async with client.get(url + path, headers=headers) as response:
                    assert (response.status, response.content_type) == (403, "text/plain")
                    assert words in await response.text()
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await client.ws_connect(f"{url}socket", headers=headers)

    asyncio.run(check())


def test_the_page_loads_only_from_its_own_server():
    async def check():
        async with serving("demo", allowed=["tree.example"]) as (client, url):
            async with client.get(url.rstrip("/"), headers={"Origin": "http://tree.example"}) as response:
                page, policy = await response.text(), response.headers["Content-Security-Policy"]
            assert policy.startswith("default-src 'none'")
            links = set(re.findall(r'(?:src=|href=|url\()"([^"]+)"', page)) - {"data:,"}
            assert len(links) == 6
            assert "//" not in "".join(links)
            for link in links:
                async with client.get(url + link) as response:
                    assert response.status == 200, link
                    await response.read()

    asyncio.run(check())


def test_a_replay_paints_and_takes_keys_and_its_name_meets_no_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = saved(tmp_path / "a b;$(touch pwned).sse.zst", exchange(chat_reply("acorn")))

    async def check():
        async with (
            serving("replay", source.name) as (client, url),
            client.ws_connect(f"{url}socket?width=100&height=oops") as connection,
        ):
            await painted(connection, b"acorn")
            for message in ("not json", '["resize", {}]', '["stdin", "q"]'):
                await connection.send_str(message)
            assert (await ending(connection))["code"] == 0

    asyncio.run(check())
    assert not (tmp_path / "pwned").exists()


def test_a_chat_outlives_its_pages_and_the_next_chat_does_not_replace_it(tmp_path):
    output = tmp_path / "chat.sse.zst"

    async def check(url):
        arguments = ["live", url, "--profile", "openai-chat", "--model", "elm", "-o", str(output), "--force"]
        async with serving(*arguments, output=output) as (client, url):
            async with client.ws_connect(f"{url}socket") as first:
                await painted(first, b"something")
                await first.send_json(["stdin", "quince\r"])
                await painted(first, b"acorn")
            async with client.ws_connect(f"{url}socket") as second, client.ws_connect(f"{url}socket") as third:
                assert b"\x1b[?2004h" in await painted(second, b"acorn")
                await painted(third, b"acorn")
                # Ctrl-Q asks and Ctrl-C confirms. A first Ctrl-C would cancel the turn if that had not quite ended.
                await third.send_json(["stdin", "\x11\x03"])
                assert str(output) in (await ending(second))["words"]
            async with client.ws_connect(f"{url}socket") as fourth:
                await painted(fourth, b"something")

    with ratatoskr.start_stub(saved(tmp_path / "reply.sse.zst", exchange(chat_reply("acorn")))) as server:
        asyncio.run(check(server.url))
    assert [turn["prompt"] for turn in json.loads(command("show", output, "--json").stdout)["turns"]] == ["quince"]
    assert store.last() == output.with_name("chat-2.sse.zst")


def test_a_picked_recording_opens_and_late_input_leaves_no_warning(tmp_path):
    store.remember_as_last(saved(tmp_path / "a.sse.zst", exchange(chat_reply("acorn"))))

    async def keep_pressing_q_and_moving_the_mouse(connection):
        with suppress(ConnectionError):
            while True:
                await connection.send_json(["stdin", "q\x1b[<35;5;5M"])
                await asyncio.sleep(0.03)

    async def check():
        async with serving("replay") as (client, url), client.ws_connect(f"{url}socket?width=100") as connection:
            await painted(connection, b"enter pick")
            await connection.send_json(["resize", {"width": 150, "height": 40}])
            await connection.send_json(["stdin", "\r"])
            # The picker may paint the other two, and a q that arrives while it closes is lost.
            await painted(connection, b"Transcript", b"acorn", b"\x1b[40;1H")  # the last row of the new size
            moving = asyncio.create_task(keep_pressing_q_and_moving_the_mouse(connection))
            ended = await ending(connection)
            moving.cancel()
            assert (ended["code"], ended["words"]) == (0, "")

    asyncio.run(check())


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_a_chat_that_could_not_start_leaves_the_file_to_the_next(tmp_path, flags):
    output = tmp_path / "chat.sse.zst"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ["live", f"http://127.0.0.1:{port}", "--profile", "openai-chat", "-o", str(output), *flags]

    async def check():
        async with serving(*arguments, output=output) as (client, url):
            async with client.ws_connect(f"{url}socket") as first:
                assert "cannot connect" in (await ending(first))["words"]
            with StubServer([], port=port):
                async with client.ws_connect(f"{url}socket") as second:
                    await painted(second, b"something")

    asyncio.run(check())
    assert list(tmp_path.glob("*.zst")) == [output]


def test_a_failure_is_sent_to_the_page(tmp_path):
    async def check():
        async with (
            serving("replay", str(tmp_path / "gone\x1b<b>")) as (client, url),
            client.ws_connect(f"{url}socket") as connection,
        ):
            return await ending(connection)

    ended = asyncio.run(check())
    assert ended["code"] == 2
    assert "gone␛<b>" in ended["words"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "x"], "not show"),
        (["replay", "absent"], "absent"),
        (["replay", "-"], "stdin"),
        (["live", "ftp://127.0.0.1"], "http://"),
        (["live", "http://127.0.0.1:1", "--profile", "oak"], "no profile oak"),
        (["demo", "-o", __file__], "pass --force"),
    ],
)
def test_what_cannot_be_served_is_refused_at_once(arguments, words):
    with pytest.raises(RatatoskrError, match=words):
        command("web", *arguments)


@pytest.mark.parametrize("line", ["replay --speed 2 --port 8900 --raw", "--port 8900 -- replay --speed 2 --raw"])
def test_options_that_are_not_its_own_go_to_the_command(monkeypatch, line):
    served = []
    monkeypatch.setattr("ratatoskr.ui.web.server.DashboardServer", lambda arguments, *_: arguments)
    monkeypatch.setattr(
        "ratatoskr.ui.web.server.serve", lambda arguments, _, port, __: served.append((arguments, port))
    )
    command("web", *line.split())
    assert served == [(["replay", "--speed", "2", "--raw"], 8900)]


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RatatoskrError, match="cannot listen"):
        command("web", "--port", taken.getsockname()[1])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "ratatoskr.ui.web.server")
    monkeypatch.setitem(sys.modules, "textual_serve", None)
    with pytest.raises(RatatoskrError, match="needs the web extra"):
        command("web")
