"""Headless Chromium, driven over its DevTools protocol with real key presses and clicks."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

from websockets.sync.client import connect

from tests.support import wait_for

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
_CODES = {"Enter": 13, "Escape": 27, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39, "F5": 116}
CTRL, SHIFT = 2, 8


class Tab:
    def __init__(self, connection):
        self._connection, self._ids, self._events = connection, count(), []

    def call(self, method, **parameters):
        self._connection.send(json.dumps({"id": next(self._ids), "method": method, "params": parameters}))
        while "id" not in (message := json.loads(self._connection.recv(40))):
            self._events.append(message)
        return message.get("result", {})

    def seen(self, method):
        self.call("Runtime.getIsolateId")
        return [event["params"] for event in self._events if event["method"] == method]

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        return None if "exceptionDetails" in answer else answer.get("result", {}).get("value")

    def until(self, expression):
        return wait_for(lambda: self.value(expression))

    def texts(self, selector):
        """The text of each visible node that matches."""
        return self.value(f"{_visible(selector)}.map((node) => node.innerText)")

    def press(self, *keys, modifiers=0):
        for key in keys:
            text = {"text": key.replace("Enter", "\r")} if (len(key) == 1 or key == "Enter") else {}
            code = _CODES.get(key) or (ord(key.upper()) if key.isalnum() or key == " " else 0)
            details = {"key": key, "windowsVirtualKeyCode": code, "modifiers": modifiers}
            self.call("Input.dispatchKeyEvent", type="keyDown", **details, **({} if modifiers & CTRL else text))
            self.call("Input.dispatchKeyEvent", type="keyUp", **details)

    def click(self, selector, text=""):
        node = f"{_visible(selector)}.find((node) => node.innerText.includes({json.dumps(text)}))"
        box = self.value(f"{node}.scrollIntoView({{block: 'nearest'}}), {node}.getBoundingClientRect().toJSON()")
        for kind in ("mousePressed", "mouseReleased"):
            self.call(
                "Input.dispatchMouseEvent", type=kind, x=box["x"] + 4, y=box["y"] + 4, button="left", clickCount=1
            )

    def drag(self, start, end, modifiers=0):
        for kind, (x, y) in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1, modifiers=modifiers)


def _visible(selector):
    return f"[...document.querySelectorAll({json.dumps(selector)})].filter((node) => node.checkVisibility())"


class Browser:
    def __init__(self, address, control):
        self._address, self.control = address, control

    @contextmanager
    def opened(self, url, width=1280, height=800, before=""):
        """A tab. It must throw no exception, and ask for nothing outside `url`."""
        target = self.control.call("Target.createTarget", url="about:blank")["targetId"]
        try:
            with connect(f"{self._address}/devtools/page/{target}", max_size=None, max_queue=None) as connection:
                tab = Tab(connection)
                for domain in ("Runtime", "Network", "Page"):
                    tab.call(f"{domain}.enable")
                size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
                tab.call("Emulation.setDeviceMetricsOverride", **size)
                tab.call("Page.addScriptToEvaluateOnNewDocument", source=before)
                tab.call("Page.navigate", url=url)
                wait_for(lambda: tab.value("document.readyState === 'complete' && location.href !== 'about:blank'"))
                yield tab
                assert tab.seen("Runtime.exceptionThrown") == []
                requested = [sent["request"]["url"] for sent in tab.seen("Network.requestWillBeSent")]
                assert [each for each in requested if not each.startswith((url, "data:"))] == []
        finally:
            self.control.call("Target.closeTarget", targetId=target)


@contextmanager
def chromium(folder):
    flags = [*_FLAGS.split(), "--disable-component-update", *["--no-sandbox"] * (os.geteuid() == 0)]
    arguments = [CHROMIUM, *flags, "--remote-debugging-port=0", f"--user-data-dir={folder}", "about:blank"]

    def announced():
        with suppress(OSError):
            return (folder / "DevToolsActivePort").read_text().split()

    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        try:
            port, path = wait_for(announced)
            with connect(f"ws://127.0.0.1:{port}{path}") as connection:
                yield Browser(f"ws://127.0.0.1:{port}", Tab(connection))
        finally:
            process.terminate()
