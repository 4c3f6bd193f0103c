"""Report the random ids that the program generates, so that a rerun can tell them from ids that mean something.

An id may be a secret, so only a short digest of its start is reported. The start is enough, and still works when the
program keeps only that, as in `uuid4().hex[:8]`.
"""

from __future__ import annotations

import os
from itertools import count

from .patching import Plain, never_fails, replacing, when_imported
from .reports import report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DIGESTED = 8  # characters
_MOST_IDS = 20_000  # from one process
_LONGEST_ID = 64  # in bytes

_reported = count(1)
_last_choices = ""


def digest(text: str) -> int:
    """24 bits. `node/ids.cjs` works out the same number."""
    number = 0
    for character in text[:DIGESTED].lower():
        number = (number * 131 + ord(character)) % 16_777_213
    return number


def watch() -> None:
    # `uuid4`, `secrets` and most libraries of ids get their bytes here. `random` takes its copy when it is imported.
    original = os.urandom

    def urandom(size: int, /) -> bytes:
        data = original(size)
        if size <= _LONGEST_ID:
            _note(data.hex())
        return data

    os.urandom = Plain(original, urandom)
    os.urandom.__module__ = "os"  # where `pickle` will look for it
    when_imported("random", _watch_random)
    when_imported("secrets", lambda secrets: _watch_results(secrets, "token_urlsafe"))
    for module in ("uuid", "uuid_utils"):
        when_imported(module, lambda uuid: _watch_results(uuid, "uuid1", "uuid6", "uuid7"))
    when_imported("uuid_utils", lambda uuid: _watch_results(uuid, "uuid4"))


@never_fails
def _note(generated: Any) -> None:
    text = str(generated)
    if len(text) >= DIGESTED and (number := next(_reported)) <= _MOST_IDS:
        report("id", digest=digest(text), is_last=number == _MOST_IDS)


def _watch_results(module: Any, *names: str) -> None:
    def noting(original: Any) -> Plain:
        def generate(*args: Any, **options: Any) -> Any:
            _note(generated := original(*args, **options))
            return generated

        return Plain(original, generate)

    for name in names:
        if hasattr(module, name):
            setattr(module, name, noting(getattr(module, name)))


def _watch_random(random: Any) -> None:
    """An id may be made of characters that are picked from a string, all at once or one by one."""
    pick_one, pick_many = random.Random.choice, random.Random.choices

    @replacing(random.Random, "choice")
    def choice(generator: Any, seq: Any) -> Any:
        global _last_choices
        picked = pick_one(generator, seq)
        if type(seq) is str:
            _last_choices = _last_choices[1 - DIGESTED :] + picked
            _note(_last_choices)
        return picked

    @replacing(random.Random, "choices")
    def choices(generator: Any, population: Any, *args: Any, **options: Any) -> Any:
        picked = pick_many(generator, population, *args, **options)
        if type(population) is str:
            _note("".join(picked[:DIGESTED]))
        return picked

    random._urandom = os.urandom
    random.choice, random.choices = random._inst.choice, random._inst.choices
