"""Outside `dialects` and `profiles`, no code names a vendor, a dialect or a field of theirs."""

import ast
import re
from pathlib import Path

import pytest

import ratatoskr

SOURCE = Path(ratatoskr.__file__).parent
# The detector must know each vendor's keys, and the demo plays the part of one vendor's client and server.
MAY_KNOW = {"dialects", "credentials", "demos"}
VENDORS = re.compile(
    r"(?i)openai|anthropic|claude|gemini|ollama|vercel|azure|bedrock|\bmcp\b|\ba2a\b|\bag-ui|^generic$"
    r"|stainless|\bamz\b|^\W?jsonrpc\W?$|deepseek|mistral|kimi|^/(?:input|messages)$"
    r"|^(?:persona|affect|admin)$|bifrost"  # Worldtree's side channels
    r"|(?-i:TOOL_CALLS|THINK\b|INST\b)|tool_code|python_tag|_of_turn>|channel\\?\|>"  # models' markup
    r"|^(?:candidates|content_block\w*|finishReason|usageMetadata|generationConfig|previous_response_id|max_tokens)$"
)


def leaks(code):
    """Strings that code could compare or look up. One with a space in it is prose, such as an example in help."""
    strings = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
    return [text for text in strings if isinstance(text, str | bytes) and _is_a_leak(text)]


def _is_a_leak(text):
    text = text.decode("latin-1") if isinstance(text, bytes) else text
    return " " not in text and VENDORS.search(text)


def test_a_leak_is_seen():
    assert leaks('"Like OpenAI"\nif name == "anthropic": value["candidates"]') == ["anthropic", "candidates"]


@pytest.mark.parametrize("word", ["x-stainless-*", "x-amz-date", b'"jsonrpc"', "/input", "affect", r"\[TOOL_CALLS\]"])
def test_headers_pointers_channels_and_markup_are_seen(word):
    assert leaks(repr(word)) == [word]


def test_vendors_stay_in_their_packages():
    others = (path for path in SOURCE.rglob("*.py") if MAY_KNOW.isdisjoint(path.relative_to(SOURCE).parts))
    found = {path.relative_to(SOURCE).as_posix(): names for path in others if (names := leaks(path.read_text()))}
    assert found == {"cli/__init__.py": ["mcp"], "cli/files.py": ["`mcp`", "mcp"]}  # a command of ours, and its extra
