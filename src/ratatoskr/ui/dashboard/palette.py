"""The two themes, and the style of each role that a fragment of text can have."""

from functools import cache

from rich.style import Style
from textual.theme import Theme

_COLOURS = {  # dark, light
    "text": ("#d9dcd6", "#24292b"),
    "background": ("#15191a", "#fbfaf6"),
    "panel": ("#1f2627", "#ecebe3"),
    "selected": ("#2f4142", "#d3e4dd"),
    "red-tint": ("#54262a", "#fbd9d5"),
    "green-tint": ("#1f4429", "#cdeccf"),
    "muted": ("#8b9694", "#626c6a"),
    "faint": ("#4d5857", "#b0b5ae"),
    "accent": ("#e8a15c", "#a8500f"),
    "good": ("#8fc78a", "#2c7434"),
    "warning": ("#e6c667", "#856200"),
    "error": ("#f0827a", "#b92c25"),
    "name": ("#7cb8d9", "#1a6591"),
    "keyword": ("#c79fe0", "#7c3fa6"),
    "string": ("#9ccf9a", "#2c7434"),
    "number": ("#e8a15c", "#a8500f"),
}
_ROLES = {
    "heading": "bold {accent}",
    "code": "{name}",
    "comment": "italic {muted}",
    "thinking": "italic {muted}",
    "note": "{name}",
    "link": "underline {name}",
    "block": "on {panel}",
    "bar": "on {panel}",
    "cursor": "bold on {selected}",
    "future": "not bold {faint}",
    "mark": "reverse {accent}",
    "found": "reverse {warning}",
    "removed": "bold underline {error} on {red-tint}",
    "added": "bold underline {good} on {green-tint}",
    "alarm": "bold reverse {error}",
    "badge": "bold reverse",
}
DARK, LIGHT = "ratatoskr-dark", "ratatoskr-light"
STATUS_ROLES = {"streaming": "accent", "done": "good", "cancelled": "warning", "error": "error", "cut": "error"}
SEVERITY_SIGNS = {"error": "✖", "warning": "▲", "note": "•"}


def _colours(dark: bool) -> dict[str, str]:
    return {name: on_dark if dark else on_light for name, (on_dark, on_light) in _COLOURS.items()}


def theme(dark: bool) -> Theme:
    colours = _colours(dark)
    return Theme(
        DARK if dark else LIGHT,
        primary=colours["accent"],
        accent=colours["accent"],
        foreground=colours["text"],
        background=colours["background"],
        surface=colours["panel"],
        panel=colours["panel"],
        warning=colours["warning"],
        error=colours["error"],
        success=colours["good"],
        dark=dark,
        variables={"faint": colours["faint"], "muted": colours["muted"]},
    )


@cache
def style(roles: str, dark: bool) -> Style:
    """Combine roles, colours and attributes such as `bold`, separated by spaces. Later ones win."""
    colours = _colours(dark)
    combined = Style(color=colours["text"], bgcolor=colours["background"])
    for role in roles.split():
        combined += Style.parse(_ROLES.get(role, colours.get(role, role)).format_map(colours))
    return combined
