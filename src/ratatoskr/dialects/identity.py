"""Read what a request says of its user, its conversation and its trace, under whichever vendor's names."""

import re

from ratatoskr.core.jsontext import JsonObject, as_object
from ratatoskr.core.records import Headers, header_value
from ratatoskr.dialects.vendors import conversation_headers, pooled

_USER_FIELDS = pooled(lambda vendor: vendor.user_fields)
_CONVERSATION_FIELDS = pooled(lambda vendor: vendor.conversation_fields)
_LABEL_FIELDS = pooled(lambda vendor: vendor.label_fields)
_USER_LABEL = re.compile(r"(?i)(user|customer|tenant)([-_]?(id|name))?$")
_CONVERSATION_LABEL = re.compile(r"(?i)(session|conversation|thread|chat)([-_]?id)?$")
_USER_HEADERS = ("user-id", "customer-id", "tenant-id")  # how their names end


def user_named(parameters: JsonObject, headers: Headers) -> tuple[str, ...]:
    """Return the names by which a request says on whose behalf it is sent. Most requests have none."""
    in_headers = [value for name, value in headers if name.lower().endswith(_USER_HEADERS)]
    return tuple(sorted({*_names(parameters, _USER_FIELDS, _USER_LABEL), *in_headers}))


def conversation_named(parameters: JsonObject, headers: Headers) -> tuple[str, ...]:
    """Return the labels that a request gives its conversation. Unlike a session, they make no server keep a history."""
    in_body = _names(parameters, _CONVERSATION_FIELDS, _CONVERSATION_LABEL)
    return tuple(sorted({*in_body, *conversation_headers(headers).values()}))


def trace_named(headers: Headers) -> tuple[str, ...]:
    """Return the ids that a server passes on from a request to those that it causes."""
    trace = header_value(headers, "traceparent").split("-")[1:2]  # W3C Trace Context: version, trace, span and flags
    return tuple(
        filter(None, [*trace, *(header_value(headers, name) for name in ("x-request-id", "x-correlation-id"))])
    )


def _names(parameters: JsonObject, fields: tuple[str, ...], label: re.Pattern[str]) -> list[str]:
    values = [parameters[field] for field in parameters.keys() & fields]
    for field in parameters.keys() & _LABEL_FIELDS:
        values += [value for name, value in as_object(parameters[field]).items() if label.search(name)]
    return [str(value) for value in values if value and isinstance(value, str | int)]
