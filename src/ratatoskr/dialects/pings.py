"""Events that are sent only to keep a connection open."""

import re

from ratatoskr.core.wire.items import Item

LARGEST_PING = 1024
_PING_NAME = re.compile(r"(?i)ping|keep.?alive|heartbeat")
_PING_DATA = re.compile(
    rb"(?i)\A(?:\{\}|\W{0,2}(?:ping|keep.?alive|heartbeat)\W?)?\Z"
    rb'|"(?:type|event|method)":\s*"(?:ping|keep.?alive|heartbeat)"'
    rb'|"delta":\s*\{\s*(?:"content":\s*(?:""|null)\s*)?\}(?!.*"finish_reason":\s*")'
)


def is_ping(item: Item) -> bool:
    if len(item.data) > LARGEST_PING:
        return False
    is_unnamed = item.name in ("", "message")
    return bool(_PING_NAME.fullmatch(item.name) or (is_unnamed and _PING_DATA.search(item.data)))
