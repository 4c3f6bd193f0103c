"""Markdown and HTML."""

import hashlib
import json
from base64 import b64encode
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from ratatoskr.core.records import Log, Note
from ratatoskr.core.safetext import safe, safe_in_page
from tests.agents import Agent, altering_its_thinking, one_by_one
from tests.share.export.support import HOSTILE, asking, command, tool_conversation, user
from tests.support import chat, exchange, saved, sse

MULTILINE = f"{HOSTILE}\n```\n# heading\n````\n<!--<script>"


def hostile_recording(tmp_path):
    call = {"index": 0, "id": HOSTILE, "function": {"name": MULTILINE, "arguments": MULTILINE}}
    events = [
        sse({"object": "chat.completion.chunk", "model": MULTILINE, "choices": []}),
        chat(role="assistant", content=MULTILINE, tool_calls=[call]),
        sse(HOSTILE, event=HOSTILE, id=HOSTILE),
        sse({"error": {"message": MULTILINE}}),
    ]
    records = exchange(events, url=f"http://127.0.0.1/v1/chat/completions?{HOSTILE}", body=asking(user(MULTILINE)))
    return saved(tmp_path / "<b>`a`.sse.zst", [*records, Log(10**6, HOSTILE), Note(10**6, HOSTILE, HOSTILE)])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.lasttag in ("script", "style"):
            self.texts.append(data)


def test_markdown_reads_as_the_conversation(tmp_path):
    source = saved(tmp_path / "chat.sse.zst", tool_conversation())
    text = command("export", source, "--format", "markdown", "--turn", 1).stdout
    assert text.startswith("# `chat.sse.zst`\n\n`1 turn · 5 events · synthetic`\n\n")
    assert text.endswith(
        "\n\n## Turn 1: done\n\n"
        "- `POST http://127.0.0.1:8000/v1/chat/completions` → `HTTP/1.1 200 OK`\n"
        "- `openai-chat · elm · stop · 5 events · 70 ms`\n\n"
        "**Result**\n\n```text\n4 C\n```\n\n**Assistant**\n\n```text\nIt is 4 degrees.\n```\n"
    )


def test_markdown_leads_with_the_cause_and_lists_its_consequences_beneath(tmp_path):
    source = saved(tmp_path / "a.sse.zst", one_by_one(altering_its_thinking()))
    _, cause, findings, *_ = command("export", source, "--format", "markdown").stdout.split("\n## ")
    assert cause.startswith("The cause") and "Tide 200 is [-low-]{+high+}." in cause
    assert "```text\nratatoskr resend a.sse.zst --turn 1 --" in cause
    items = [line.partition(",")[0] for line in findings.splitlines()[2:]]
    assert items == ["- **error** `history-altered`", "  - **error** `http-error`"]


def test_markdown_folds_a_long_system_prompt_and_gives_it_once(tmp_path):
    agents = [Agent(system="Know the tides. " * 100).say(question).reply("Noon.") for question in ("Low?", "High?")]
    text = command("export", saved(tmp_path / "a.sse.zst", one_by_one(*agents)), "--format", "markdown").stdout
    assert (text.count("Know the tides."), text.count("<details><summary>System, 1.6 kB")) == (100, 1)


def test_in_markdown_recorded_text_is_only_ever_code(tmp_path):
    text = command("export", hostile_recording(tmp_path), "--format", "markdown").stdout
    tokens = MarkdownIt("gfm-like").parse(text)
    inline = [child for token in tokens for child in token.children or []]
    assert {token.type for token in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(word in token.content for token in inline if token.type == "text" for word in ("script", "heading"))
    assert [token.content for token in tokens if token.type == "fence"][1:] == [safe(MULTILINE) + "\n"] * 4
    assert safe(text) == text


def test_in_html_recorded_text_adds_no_markup_and_only_our_script_may_run(tmp_path):
    text = command("export", hostile_recording(tmp_path), "--format", "html").stdout
    page = Page(text)
    plain = Page(command("export", saved(tmp_path / "a.sse.zst", tool_conversation()), "--format", "html").stdout)
    assert page.tags == plain.tags
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    style, data, script = page.texts
    (policy,) = (attributes["content"] for _, attributes in page.tags if "http-equiv" in attributes)
    hashes = [b64encode(hashlib.sha256(source.encode()).digest()).decode() for source in (style, script)]
    assert policy.startswith("default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}';".format(*hashes))
    blocks = {block["kind"]: block["deltas"][0][1] for block in json.loads(data)["turns"][0]["blocks"]}
    assert blocks == dict.fromkeys(["user", "assistant", "call", "error"], safe_in_page(MULTILINE))


def test_a_page_of_one_turn_counts_its_rows_from_0(tmp_path):
    source = saved(tmp_path / "a.sse.zst", tool_conversation())
    data = json.loads(Page(command("export", source, "--format", "html", "--turn", 1).stdout).texts[1])
    assert [entry["n"] for entry in data["entries"]] == [None, None, 5, 6, 7, 8, 9, None]
    assert data["turns"][0]["blocks"][-1]["deltas"] == [[3, "It is"], [4, " 4 degrees."]]


def test_a_turn_with_nothing_assembled_keeps_its_events(tmp_path):
    result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "rowan"}}
    source = saved(tmp_path / "mcp.sse.zst", exchange([sse({"jsonrpc": "2.0", "id": 1, "result": result})]))
    command("export", source, "-o", tmp_path / "out.md")
    page = (tmp_path / "out.md").read_text()
    assert "mcp · 1 event" in page
    assert "rowan" in page


def test_a_repair_names_the_file_without_its_folder(tmp_path):
    call = {"id": "call_9", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "call_9", "content": "4 C"}
    records = exchange(
        [b'{"error": {"message": "duplicate tool_call_id call_9"}}'],
        status=400,
        content_type="application/json",
        body=asking(user("Hi"), {"role": "assistant", "tool_calls": [call]}, result, result),
    )
    page = command("export", saved(tmp_path / "chat.sse.zst", records), "--format", "html").stdout
    assert "ratatoskr resend chat.sse.zst --turn 0" in page
    assert tmp_path.name not in page
