"""Compare the headers of a tool's request, which often say as much as its body: the tenant, the user, the language.

Only an offline rerun asks this. A live one would send the changed request, and could place an order twice.
"""

from ratatoskr.core.credentials.detector import MASK, keys_in_environment
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.wire.headers import CHANGING_HEADER_WORDS, SET_BY_A_LIBRARY, Headers, header_value
from ratatoskr.dialects.vendors import ACCOUNT_HEADERS, SDK_HEADERS
from ratatoskr.recording.masking import Masker
from ratatoskr.timeline.comparison.comparer import Comparer
from ratatoskr.timeline.comparison.report import describe_differences

_NOT_THE_PROGRAMS = SET_BY_A_LIBRARY.plus(*SDK_HEADERS, *ACCOUNT_HEADERS)
_NO_CREDENTIAL = ("", "none", "null", "undefined")


def change_in_headers(recorded: Headers, sent: Headers, comparer: Comparer) -> str | None:
    """Say what has changed, in words that follow the name of the request. Returns None if nothing has."""
    return _lost_credential(recorded, sent, comparer) or _changed_value(recorded, sent, comparer)


def _lost_credential(recorded: Headers, sent: Headers, comparer: Comparer) -> str | None:
    """The real server would refuse a request that has lost its credentials."""
    changes = {
        name: _change_of_credential(value, header_value(sent, name.lower()))
        for name, value in recorded
        if MASK.search(value) and name.lower() != "cookie"  # a client may keep cookies from one run to the next
    }
    if not changes or not all(changes.values()):  # one may be optional, as a session's token beside a signature is
        return None
    name, change = next(iter(changes.items()))
    if comparer.ignores(pointer := f"/headers/{name.lower()}"):
        comparer.unused_ignores.discard(pointer)
        return None
    return f"had a credential in its {name} header, but {change} (to allow that, --ignore {pointer})"


def _change_of_credential(recorded: str, sent: str) -> str | None:
    if not sent:
        return "that header is not sent now"
    scheme, has_scheme, _ = MASK.split(recorded)[0].partition(" ")
    sent_scheme, _, credential = sent.partition(" ") if has_scheme else ("", "", sent)
    if has_scheme and sent_scheme.lower() != scheme.lower():
        return f"it no longer starts with {scheme}"
    return f'it is now "{sent}"' if credential.strip().lower() in _NO_CREDENTIAL else None


def _changed_value(recorded: Headers, sent: Headers, comparer: Comparer) -> str | None:
    sent = Masker(keys_in_environment()).headers(sent)
    credentials = {name.lower() for name, value in [*recorded, *sent] if MASK.search(value)}
    before, after = (_set_by_the_program(headers, credentials) for headers in (recorded, sent))
    comparer.unused_ignores -= {f"/headers/{name}" for name in [*before, *after]}
    result = comparer.compare(before, after, "/headers")
    if result.is_same:
        comparer.accept(result)
        return None
    allow = f"to allow that, --ignore {result.differences[0].where}"
    return f"has changed: {describe_differences(result.differences)} ({allow})"


def _set_by_the_program(headers: Headers, credentials: set[str]) -> JsonObject:
    by_name = {name.lower(): value for name, value in headers if name not in _NOT_THE_PROGRAMS}
    return {
        name: value
        for name, value in by_name.items()
        if name not in credentials and not any(word in name for word in CHANGING_HEADER_WORDS)
    }
