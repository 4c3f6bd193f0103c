"""What histories share as they turn a reply into the messages of the next request."""

from collections.abc import Iterable

from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.facts import Delta, Fact

# Vendors refuse a conversation in which a call has no result, and no tool is ever run here.
NOT_RUN = "This tool was not run."


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def joined(facts: Iterable[Fact], *kinds: type[Delta]) -> str:
    """Return the text of the deltas of these kinds."""
    return whole("".join(fact.text for fact in facts if isinstance(fact, kinds)))


def whole(text: str) -> str:
    """Rejoin surrogate pairs that were split across deltas. A lone half cannot be sent, so it is replaced."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
