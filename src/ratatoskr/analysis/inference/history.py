"""Infer the rules of `[history]` from a reply that holds a known conversation."""

from collections.abc import Collection

from ratatoskr.analysis.inference.evidence import SeenEvent, Spot, spots_in, telling_apart
from ratatoskr.core.jsontext import Json, JsonObject


def history_rules(reply: Json, prompts: Collection[str], answers: Collection[str]) -> JsonObject:
    """Where the prompts and the answers stand in `reply`. Empty unless a list in it holds both."""
    spots = [spot for spot in spots_in(SeenEvent(0, 0, "", reply)) if "*" in spot.pointer]
    strings = [spot for spot in spots if spot.value and isinstance(spot.value, str)]
    user, assistant = (_shallowest([spot for spot in strings if spot.value in said]) for said in (prompts, answers))
    if not user or not assistant:
        return {}
    rules = {}
    for role, ours, theirs in (("user", user, assistant), ("assistant", assistant, user)):
        others = theirs if theirs[0].pointer == ours[0].pointer else []
        rules[role] = {"text": ours[0].pointer} | telling_apart(ours, others)
    return rules


def _shallowest(spots: list[Spot]) -> list[Spot]:
    pointer = min((spot.pointer for spot in spots), key=lambda pointer: pointer.count("/"), default="")
    return [spot for spot in spots if spot.pointer == pointer]
