"""The two pages in headless Chromium, driven over its DevTools protocol."""

import asyncio
import json
import os
import shutil
from contextlib import asynccontextmanager

import aiohttp
import pytest

from ratatoskr.safetext import safe
from tests.export.support import HOSTILE, command, tool_conversation
from tests.support import saved
from tests.web.test_web import serving

pytestmark = [pytest.mark.real, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


class Tab:
    def __init__(self, connection):
        self._connection = connection
        self.events = []

    async def call(self, method, **parameters):
        await self._connection.send_json({"id": 1, "method": method, "params": parameters})
        while "id" not in (message := await self._connection.receive_json()):
            self.events.append(message)
        return message.get("result", {})

    async def value(self, expression):
        return (await self.call("Runtime.evaluate", expression=expression)).get("result", {}).get("value")

    async def until(self, expression):
        while not await self.value(expression):
            await asyncio.sleep(0.1)

    async def press(self, key, code, **more):
        await self.call("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, **more)

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]


@asynccontextmanager
async def opened(url, folder):
    flags = [*FLAGS.split(), "--disable-component-update", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    arguments = [*flags, "--remote-debugging-port=0", f"--user-data-dir={folder}", "about:blank"]
    browser = await asyncio.create_subprocess_exec("chromium", *arguments, stderr=asyncio.subprocess.DEVNULL)
    try:
        while not (port := folder / "DevToolsActivePort").exists() or not port.read_text():
            await asyncio.sleep(0.1)
        async with aiohttp.ClientSession() as client:
            async with client.put(f"http://127.0.0.1:{port.read_text().split()[0]}/json/new") as response:
                address = (await response.json())["webSocketDebuggerUrl"]
            async with client.ws_connect(address) as connection:
                tab = Tab(connection)
                await tab.call("Runtime.enable")
                await tab.call("Network.enable")
                await tab.call("Page.navigate", url=url)
                yield tab
                assert tab.seen("Runtime.exceptionThrown") == []
                requested = [sent["request"]["url"] for sent in tab.seen("Network.requestWillBeSent")]
                assert [each for each in requested if not each.startswith((url, "data:"))] == []
    finally:
        browser.terminate()
        await browser.wait()


def test_the_exported_page_shows_text_as_text_and_scrubs(tmp_path):
    command("export", saved(tmp_path / "in.sse.zst", tool_conversation(HOSTILE)), "-o", tmp_path / "out.html")
    answer = "document.querySelector('.assistant p')?.textContent"

    async def check():
        async with opened((tmp_path / "out.html").as_uri(), tmp_path / "browser") as tab:
            await tab.until(answer)
            assert await tab.value(answer) == safe(HOSTILE)
            assert await tab.value("document.images.length") == 0
            said = await tab.value("[...document.querySelectorAll('.row b')].map((node) => node.textContent).join()")
            assert HOSTILE[5:65] in json.loads(f"[{said}]")
            for _ in range(4):
                await tab.press("ArrowLeft", 37)
            assert await tab.value(answer) == HOSTILE[:5]

    asyncio.run(check())


def test_a_turn_is_typed_and_cancelled_in_the_demo(tmp_path):
    def turns():
        return json.loads(command("show", "last", "--json").stdout)["turns"]

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.3)

    async def check():
        async with serving("demo") as (_, url), opened(url, tmp_path / "browser") as tab:
            await tab.until("document.body?.classList.contains('-first-byte')")
            await until(lambda: [turn["status"] for turn in turns()] == ["done"])
            await tab.call("Input.insertText", text="slow")
            await asyncio.sleep(0.5)
            await tab.press("Enter", 13)
            await until(lambda: turns()[-1]["prompt"] == "slow" and turns()[-1]["events"])
            await tab.press("c", 67, modifiers=2)
            await until(lambda: turns()[-1]["status"] != "streaming")
            assert turns()[-1]["status"] == "cancelled"
            await tab.press("c", 67, modifiers=2)
            await tab.until("document.querySelector('.ended') !== null")
            assert "recorded to" in await tab.value("document.querySelector('.ended').innerText")

    asyncio.run(check())
