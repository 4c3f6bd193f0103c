"""Undo what particular writers of HAR files do to a body."""

from contextlib import suppress

from ratatoskr.core.jsontext import JsonObject, as_list, as_object, as_text
from ratatoskr.recording.importers.bodies import to_text
from ratatoskr.recording.importers.conversion import Conversion
from ratatoskr.recording.importers.recorders import base64_text


def restore_body(message: JsonObject, key: str, creator: str, conversion: Conversion) -> None:
    """Put the bytes that were sent in `message[key]`."""
    content, data = as_object(message.get(key)), None
    if (name := as_text(content.get("_file"))) and not content.get("text"):  # Playwright's
        data = conversion.attachment(name)
    elif creator.startswith("mitmproxy") and "encoding" not in content and _is_taken_for_latin_1(message):
        with suppress(UnicodeEncodeError):
            data = as_text(content.get("text")).encode("latin-1")
    if data:
        content |= {"text": base64_text(data), "encoding": "base64"}


def _is_taken_for_latin_1(message: JsonObject) -> bool:
    """mitmproxy decodes a body so unless its type is JSON or names a charset."""
    headers = map(as_object, as_list(message.get("headers")))
    types = [to_text(each.get("value")) for each in headers if to_text(each.get("name")).lower() == "content-type"]
    return not any("json" in each or "charset" in each for each in types)
