"""Put together the tool calls of a chat reply, which come as fragments."""

from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.dialects.facts import Fact, Finding, ToolArguments, ToolEnd, ToolStart
from ratatoskr.dialects.fields import arguments_text
from ratatoskr.dialects.grammar import ToolIds, check_tool_name, quoted


class _Call(Struct):
    key: str
    id: str
    name: str
    last_character: str = ""  # of the arguments so far
    has_ended: bool = False

    def extend(self, arguments: str) -> None:
        self.last_character = arguments.rstrip()[-1:] or self.last_character

    def is_followed_by_another(self, call_id: str, name: str, arguments: str, *, has_index: bool) -> bool:
        """Tell whether a fragment in this call's place starts a new call, or only repeats or extends its name."""
        if not (name and self.name):
            return False
        if name != self.name:
            is_rest_of_name = has_index and not call_id and not self.last_character
            return not is_rest_of_name
        if call_id and self.id:
            return call_id != self.id and self.last_character in ("", "}")
        return self.last_character == "}" and arguments.startswith("{")


class CallSorter:
    """This sorts fragments into calls, whatever a server does with their indexes, ids and names."""

    def __init__(self) -> None:
        self.all: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self._ids = ToolIds()

    def take(self, fragment: JsonObject, *, legacy: bool = False) -> Iterator[Fact]:
        """Return the facts of one fragment of a call. A `legacy` one is a `function_call`, which has no id."""
        function = as_object(fragment.get("function") or fragment.get("custom"))
        index, call_id, name = (
            as_count(fragment.get("index")),
            as_text(fragment.get("id")),
            as_text(function.get("name")),
        )
        given = function.get("arguments", function.get("input"))
        arguments = arguments_text(given)
        if given is not None and not isinstance(given, str):
            yield Finding("unexpected-shape", f"a call's arguments are not a string: {quoted(given)}")
        if index is None:
            yield Finding("tool-index-missing", f"a fragment of the call to {quoted(name or call_id)} has no index")
        if fragment.get("type") not in (None, "function", "custom"):
            yield Finding("unexpected-shape", f'a call\'s type is {quoted(fragment["type"])}, not "function"')
        call = self._continued(index, call_id, name, arguments)
        if call is None:
            yield from self._check_start(index, call_id, name, legacy)
            call = _Call(f"#{len(self.all)}", call_id, name)
            self.all.append(call)
            yield ToolStart(call.key, call_id, name, freeform="custom" in fragment and "input" in function)
        else:
            yield from self._restate(call, index, call_id, name)
        if index is not None:
            self._by_index[index] = call
        if call.id:
            self._by_id[call.id] = call
        if arguments:
            call.extend(arguments)
            yield ToolArguments(call.key, arguments)

    def take_only_arguments(self, fragments: Json) -> ToolArguments | None:
        """Take a delta's fragments if they do no more than add to a call that has begun."""
        fragment = fragments[0] if type(fragments) is list and len(fragments) == 1 else None
        if type(fragment) is not dict or len(fragment) != 2 or type(index := fragment.get("index")) is not int:
            return None
        call, function = self._by_index.get(index), fragment.get("function")
        arguments = function.get("arguments") if type(function) is dict and len(function) == 1 else None
        if call is None or type(arguments) is not str or not arguments:
            return None
        call.extend(arguments)
        return ToolArguments(call.key, arguments)

    def extend(self, key: str, arguments: str) -> None:
        self.all[int(key.removeprefix("#"))].extend(arguments)

    def end(self) -> Iterator[Fact]:
        """End every open call. Fragments may interleave, so this waits for the end of the choice."""
        for call in self.all:
            if not call.has_ended:
                call.has_ended = True
                yield from check_tool_name(call.name, call.id)
                yield ToolEnd(call.key)

    def _continued(self, index: int | None, call_id: str, name: str, arguments: str) -> _Call | None:
        """Return the call that a fragment belongs to, or None if it starts one."""
        named = self._by_id.get(call_id)
        if index is None:
            call = named or (self.all[-1] if self.all else None)
        elif index not in self._by_index:
            return None if name else named
        else:
            call = self._by_index[index]
            if named and call.id != call_id:  # calls that share an index, and interleave
                call = named
        if call and call.is_followed_by_another(call_id, name, arguments, has_index=index is not None):
            return None
        return call

    def _check_start(self, index: int | None, call_id: str, name: str, legacy: bool) -> Iterator[Fact]:
        if index in self._by_index:
            earlier = quoted(self._by_index[index].name)
            yield Finding("tool-index-reused", f"the call to {quoted(name)} has index {index}, as {earlier} did")
        elif index is not None and index != len(self._by_index) and index - 1 not in self._by_index:
            yield Finding("tool-index-skipped", f"a call has index {index} where {len(self._by_index)} was expected")
        if name or call_id:
            yield from self._ids.check(call_id, name, optional=legacy)
        else:
            yield Finding("delta-before-start", "arguments came for a call that has no id or name yet")

    def _restate(self, call: _Call, index: int | None, call_id: str, name: str) -> Iterator[Fact]:
        """Take what a later fragment says about its call's id and name."""
        if index is not None and self._by_index and index not in self._by_index:
            yield Finding("tool-id-reused", f"the call {quoted(call_id)} goes on under a new index, {index}")
        elif call_id and call.id and call_id != call.id:
            yield Finding("id-changed", f"a call's id was {quoted(call.id)} and is now {quoted(call_id)}")
        elif name and name == call.name:
            yield Finding("tool-name-repeated", f"a later fragment of the call names {quoted(name)} again")
        elif call_id and call_id == call.id and index is not None:
            yield Finding("tool-name-repeated", f"a later fragment of the call has its id {quoted(call_id)} again")
        known = call.id or call_id, call.name if name == call.name else call.name + name
        if known != (call.id, call.name):
            call.id, call.name = known
            yield ToolStart(call.key, *known)
