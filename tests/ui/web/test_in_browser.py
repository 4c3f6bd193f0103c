"""`web live`, used in a real browser."""

import json
import re
import subprocess
from contextlib import contextmanager

import ratatoskr
from tests.agents import altering_its_thinking, one_by_one
from tests.share.export.support import command
from tests.support import COMMAND, chat_reply, exchange, saved, wait_for
from tests.ui.web.browser import CTRL, SHIFT

# The terminal draws on a canvas, so what it shows is read from what its socket brings.
KEEP_PAINTS = """{
  window.painted = "";
  const Native = WebSocket;
  window.WebSocket = class extends Native {
    constructor(url) {
      super(url);
      this.addEventListener("message", ({ data }) => data.byteLength && (painted += new TextDecoder().decode(data)));
    }
  };
}"""


@contextmanager
def web(*arguments):
    with subprocess.Popen([*COMMAND, "web", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def test_a_chat_is_typed_and_pasted_and_copied_reloaded_ended_and_continued(browser, tmp_path):
    output = tmp_path / "chat.sse.zst"
    replies = saved(tmp_path / "replies.sse.zst", exchange(chat_reply("acorn")))

    def prompts():
        turns = json.loads(command("show", output, "--json").stdout)["turns"]
        return [turn["prompt"] for turn in turns if turn["status"] != "streaming"]

    with (
        ratatoskr.start_stub(replies, replies, replies) as stub,
        web("live", stub.url, "--profile", "openai-chat", "--model", "elm", "-o", output, "--force") as url,
        browser.opened(url, before=KEEP_PAINTS) as tab,
    ):
        tab.until("painted.includes('something')")
        browser.control.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
        tab.value("navigator.clipboard.writeText('two\\nthree')")
        tab.press(*"quince")
        tab.press("Enter", modifiers=SHIFT)
        tab.press("v", modifiers=CTRL)
        tab.until("painted.includes('three')")
        tab.press("Enter")
        assert wait_for(prompts) == ["quince\ntwo\nthree"]

        tab.until("painted.includes('acorn')")
        tab.drag((2, 5), (1200, 300), modifiers=SHIFT)
        tab.press("c", modifiers=CTRL)
        tab.until("navigator.clipboard.readText().then((copied) => copied.includes('quince'))")
        assert not tab.value("painted.includes('End this chat')")

        leaving = (lambda: tab.press("F5"), lambda: tab.press("r", modifiers=CTRL), lambda: tab.value("socket.close()"))
        for leave in leaving:
            tab.value("window.isOld = true")
            leave()
            tab.until("!window.isOld && painted.includes('acorn')")
        tab.press(*"quit", "Enter")
        wait_for(lambda: prompts()[1:] == ["quit"])
        tab.until("painted.lastIndexOf('quit ') > painted.lastIndexOf('cancel')")
        tab.press("c", modifiers=CTRL)
        tab.until("painted.includes('End this chat')")
        tab.press("c", modifiers=CTRL)
        assert f"recorded to {output}" in wait_for(lambda: tab.texts(".ended"))[0]

        tab.click("a", "Continue the chat")
        tab.until("location.search && painted.includes('earlier')")
        tab.press(*"more", "Enter")
        wait_for(lambda: len([request for request in stub.requests if request.method == "POST"]) == 3)
        said = [message["content"] for message in stub.requests[-1].json["messages"]]
        assert said == ["quince\ntwo\nthree", "acorn", "quit", "acorn", "more"]


def test_a_finding_is_opened_and_its_repair_is_sent_from_the_browser(browser, tmp_path):
    broken = saved(tmp_path / "run.sse.zst", one_by_one(altering_its_thinking()))
    script = tmp_path / "model.toml"
    script.write_text('dialect = "anthropic"\n[[turn]]\nsteps = [{ text = "At noon." }]\n')
    with (
        ratatoskr.start_stub(script) as stub,
        web("replay", broken) as url,
        browser.opened(url, before=KEEP_PAINTS) as tab,
    ):
        tab.until("painted.includes('findings')")
        tab.press("!", "Enter")
        tab.until("painted.includes('2 differences')")
        tab.press("r", "End", *f" --to {stub.url}", "Enter")
        tab.until("painted.includes('the new reply') && painted.includes('At noon.')")


def test_a_row_with_a_new_emoji_is_padded_as_the_pages_terminal_counts_it(browser, tmp_path):
    recording = saved(
        tmp_path / "run.sse.zst", exchange(chat_reply("| a | b |\n|-|-|\n| \U0001fae0 | elm |\n| x | yew |"))
    )
    with web("replay", recording) as url, browser.opened(url, before=KEEP_PAINTS) as tab:
        tab.until("painted.includes('yew')")
        plain = re.sub(r"\x1b\[[\d;]*m", "", tab.value("painted"))
    assert "x │ yew" in plain  # the column is one cell wide, and so is the emoji
