"""Read the messages of a stored session by a profile's `[history]` rules."""

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.profiles.schema import HistoryRoute, MessageRule
from ratatoskr.dialects.profiles.selecting import Selection
from ratatoskr.dialects.profiles.table_rules import selectors_in


def messages_in(route: HistoryRoute, reply: Json) -> list[dict[str, str]]:
    """Each has a `role` (user, call, result or assistant) and a `text`. The outermost `*` gives their order."""
    found = []
    for key, rule in selectors_in(route):
        assert isinstance(rule, MessageRule)
        role = key.partition("[")[0]
        for item in Selection(key, rule)(reply):
            value = item.pick(rule.text, str if role in ("user", "assistant") else object)
            if text := f"{item.text(rule.name)} {'' if value is None else jsontext.display(value)}".strip():
                found.append((item.place[:1], {"role": role, "text": text}))
    return [message for _, message in sorted(found, key=lambda pair: pair[0])]
