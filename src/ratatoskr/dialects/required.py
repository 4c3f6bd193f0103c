"""Find the fields without which an API's own clients raise, or reject the event."""

from ratatoskr.core.jsontext import Json, as_object
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.facts import Finding
from ratatoskr.dialects.grammar import finding, quoted

_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "": ("a string", (str,)),
    "#": ("a number", (int, float)),
    "{}": ("an object", (dict,)),
    "[]": ("a list", (list,)),
}


def require(what: str, value: Json, fields: str, *, legal: bool = False) -> list[Finding]:
    """A finding for the first of `fields` that is absent or of another type.

    They are written as in `id index# usage{} message.content[]`: a string, a number, an object and a list.
    """
    for field in fields.split():
        name = field.rstrip("#{}[]")
        (wanted, types), found = _TYPES[field[len(name) :]], lookup(value, "/" + name.replace(".", "/"))
        if type(found) not in types:
            is_absent = found is None and name not in as_object(value)
            fault = f"has no `{name}`" if is_absent else f"has {quoted(found)} for `{name}`, not {wanted}"
            return [finding("missing-field", f"{what} {fault}", legal=legal)]
    return []
