"""Turn the files that other tools save into records.

An importer is one module of this package and one row of `IMPORTERS`. The module has a function
`read(file: ForeignFile) -> Iterator[Record] | None`. It is imported only when its row fits a file's first bytes, and
it returns None if the file turns out not to be its own, so that the next row is tried.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

# What a file's first bytes look like. A "response" starts with an HTTP status line, and a "body" is SSE, NDJSON or JSON
# with no head. A container is a document that holds some row's mark. A "signed" file starts with some row's signature.
FileKind: TypeAlias = Literal["response", "body", "json-container", "yaml-container", "signed", "log"]
_CONTAINERS: tuple[FileKind, ...] = ("json-container", "yaml-container")


class Importer(Struct, frozen=True):
    """How to recognise one format, and which module reads it. The patterns are regular expressions."""

    module: str
    called: str  # what an error message calls such a file
    kinds: tuple[FileKind, ...] = ()  # it is offered every file of these kinds
    suffixes: tuple[str, ...] = ()  # files with these endings are picked up when a command is given a folder
    signature: bytes = b""  # it is offered every file that starts with this
    json_mark: bytes = b""  # JSON that holds this near its start is a container
    yaml_mark: bytes = b""  # so is text in which a line starts with this
    json_opening: bytes = b""  # broken JSON that starts with this is refused, and not read as a reply's body


IMPORTERS = (
    Importer("conversations", "log", kinds=("body", "json-container", "log"), suffixes=(".traj",)),
    Importer("gateways", "log", signature=rb"=== (?:REQUEST INFO|API (?:REQUEST|RESPONSE)(?: \d+)?) ==="),
    Importer("logs", "log", kinds=("log",)),
    Importer(
        "har",
        "HAR file",
        kinds=_CONTAINERS,
        suffixes=(".har",),
        json_mark=rb'"log"\s*:\s*\{',
        yaml_mark=rb"[ ]{1,8}entries:\s",
        json_opening=rb'\{\s*(?:"version"\s*:\s*\d+\s*,\s*)?"log"',
    ),
    Importer(
        "cassettes",
        "cassette",
        kinds=_CONTAINERS,
        json_mark=rb'"(?:(?:http_)?interactions|requests|responses)"\s*:\s*\[|\A\[\s*\{\s*"request"\s*:',
        yaml_mark=rb"""[ ]{0,8}["']?(?:(?:http_)?interactions|requests|responses)["']?:\s"""
        rb"|- (?:!ruby/struct:VCR|request:)",
        json_opening=rb'\{\s*(?:"version"\s*:\s*\d+\s*,\s*)?"(?:http_)?interactions"',
    ),
    Importer(
        "recorders",
        "cassette",
        kinds=_CONTAINERS,
        json_mark=rb'"(?:scope|scheme)"\s*:\s*"http|"mappings"\s*:\s*\[|"url(?:Path)?(?:Pattern)?"\s*:\s*"/',
        json_opening=rb'\{\s*(?:"version"\s*:\s*\d+\s*,\s*)?"mappings"|\[\s*\{\s*"scope"',
    ),
    # This takes any JSON that the rows above decline, so a new format in JSON goes above it.
    Importer("curl", "response", kinds=("response", "body", "json-container"), suffixes=(".sse", ".ndjson", ".jsonl")),
    Importer("mitmproxy", "flow file", suffixes=(".flows",), signature=rb"\d{1,12}:\d{1,2}:\w+[;,]"),
)
IMPORTABLE_SUFFIXES = tuple(suffix for importer in IMPORTERS for suffix in importer.suffixes)
