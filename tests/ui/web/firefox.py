"""Headless Firefox, driven over WebDriver BiDi. It does only what a smoke test of the exported page needs."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

from websockets.sync.client import connect

from tests.support import wait_for

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


class FirefoxTab:
    def __init__(self, connection):
        self._connection, self._ids = connection, count()
        self.call("session.new", capabilities={})
        self.context = self.call("browsingContext.getTree")["contexts"][0]["context"]

    def call(self, method, **parameters):
        self._connection.send(json.dumps({"id": next(self._ids), "method": method, "params": parameters}))
        answer = json.loads(self._connection.recv(60))
        assert answer["type"] == "success", answer
        return answer["result"]

    def open(self, url):
        self.call("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def value(self, expression):
        source = f"Promise.resolve({expression}).then((value) => JSON.stringify(value ?? null))"
        answer = self.call("script.evaluate", expression=source, target={"context": self.context}, awaitPromise=True)
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])


@contextmanager
def firefox(profile):
    def announced():
        with suppress(OSError, ValueError):
            return json.loads((profile / "WebDriverBiDiServer.json").read_text())

    profile.mkdir()
    arguments = [FIREFOX, "--headless", "--offline", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            with connect(f"ws://127.0.0.1:{wait_for(announced)['ws_port']}/session", max_size=None) as connection:
                yield FirefoxTab(connection)
        finally:
            process.terminate()
