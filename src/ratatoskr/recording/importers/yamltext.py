"""Read YAML as plain data. No tag is ever executed, and aliases and nesting are bounded before anything is built."""

import re
from typing import Any

import yaml

from ratatoskr.core.jsontext import Json
from ratatoskr.core.limits import MAX_CONTAINER_BYTES, MAX_JSON_DEPTH, MIB
from ratatoskr.recording.importers.conversion import Unreadable

_COST_OF_A_NODE = 64
_MOST_GROWTH = 100  # times the file's size, by way of aliases
_SURROGATE_ESCAPE = "invalid Unicode character escape"


def load_yaml(text: bytes) -> Json:
    try:
        try:
            return _load(text, _FastLoader)
        except yaml.MarkedYAMLError as error:
            if _SURROGATE_ESCAPE not in str(error.problem):
                raise
            return _load(text, _PythonLoader)  # libyaml refuses half a surrogate pair
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Unreadable(f"looks like a cassette, but its YAML breaks{where}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Unreadable(f"looks like a cassette, but its YAML breaks: {str(error).splitlines()[0]}") from None


def _load(text: bytes, loader: Any) -> Json:
    _check_limits(text, loader)
    return next(filter(None, yaml.load_all(text, loader)), None)


def _check_limits(text: bytes, loader: Any) -> None:
    allowed = min(_MOST_GROWTH * len(text) + 16 * MIB, MAX_CONTAINER_BYTES)
    costs: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = aliased = 0
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.ScalarEvent):
            costs[event.anchor] = _COST_OF_A_NODE + len(event.value)
            total += costs[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += _COST_OF_A_NODE
            if len(opened) > MAX_JSON_DEPTH:
                raise Unreadable(f"is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            costs[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise Unreadable(f"has a YAML alias that contains itself, *{event.anchor}")
            total, aliased = total + costs.get(event.anchor, 0), aliased + costs.get(event.anchor, 0)
            if aliased > allowed:
                raise Unreadable(f"has YAML aliases that expand to over {_MOST_GROWTH} times its size")


def _untagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Json:
    """Return a tagged value as its plain content.

    A pickled wrapper, such as BytesIO or a str subclass, as what it wraps.
    """
    if isinstance(node, yaml.ScalarNode):
        is_binary = tag == "!binary"  # Ruby's spelling
        return loader.construct_yaml_binary(node) if is_binary else node.value
    is_wrapper = re.search(r"python/object/(?:new|apply):", tag)
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return items[0] if is_wrapper and items else items
    assert isinstance(node, yaml.MappingNode)
    fields = loader.construct_mapping(node, deep=True)
    wrapped = fields.get("dictitems") or fields.get("args") or fields.get("state") if is_wrapper else None
    return wrapped[0] if isinstance(wrapped, list) and wrapped else wrapped or fields


def _scalar(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Json:
    """Return a number or boolean if JSON would spell it so, else text.

    YAML 1.1 would read 12:30 as 750 and 0755 as 493.
    """
    text = loader.construct_scalar(node)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?(?:0|[1-9][0-9]{0,200})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]{1,200}\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?", text) else text


def _plain_loader(base: Any) -> Any:
    loader = type("PlainLoader", (base,), {"yaml_multi_constructors": {"": _untagged}})
    kept = {f"tag:yaml.org,2002:{name}" for name in ("null", "binary", "str", "seq", "map")}
    constructors = {tag: construct for tag, construct in base.yaml_constructors.items() if tag in kept}
    constructors |= {f"tag:yaml.org,2002:{name}": _scalar for name in ("int", "float", "bool")}
    loader.yaml_constructors = constructors  # type: ignore[attr-defined]
    return loader


_PythonLoader = _plain_loader(yaml.SafeLoader)
_FastLoader = _plain_loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader))
