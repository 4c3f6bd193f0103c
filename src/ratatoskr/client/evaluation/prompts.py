"""A set of prompts for `eval`, from a TOML file."""

import hashlib
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ratatoskr.client.evaluation.wer import words
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.profiles.mistakes import Mistake, typed


class Prompt(Struct, forbid_unknown_fields=True):
    text: Annotated[str, Meta(min_length=1)]
    name: str = ""
    reference: str | None = None


class PromptSet(Struct, forbid_unknown_fields=True):
    version: Literal[1]
    prompts: Annotated[list[Prompt], Meta(min_length=1)] = msgspec.field(name="prompt")
    description: str = ""

    @property
    def digest(self) -> str:
        """A hash of the prompts. Two reports can be compared if theirs are equal."""
        return hashlib.sha256(msgspec.json.encode(self.prompts)).hexdigest()[:16]


def load_prompts(name: str) -> PromptSet:
    """Load a file, or else a set that ships with the package."""
    shipped = {path.stem: path for path in Path(__file__).with_name("prompt_sets").iterdir()}
    path = Path(name) if Path(name).is_file() or name not in shipped else shipped[name]
    if not path.exists():
        raise RatatoskrError(f"there is no prompt set {name}: give a TOML file, or {' or '.join(shipped)}")
    try:
        found = typed({"version": 1} | tomllib.loads(read_text(path)), PromptSet)
    except (ValueError, RecursionError, Mistake) as error:
        raise RatatoskrError(f"{name} is not a prompt set: {error}") from None
    for number, prompt in enumerate(found.prompts):
        prompt.name = prompt.name or f"prompt {number}"
        if prompt.reference is not None and not words(prompt.reference):
            raise RatatoskrError(f"{name}: the reference of {prompt.name!r} has no words to compare an answer with")
    (commonest, count), *_ = Counter(prompt.name for prompt in found.prompts).most_common(1)
    if count > 1:
        raise RatatoskrError(f"{name}: {count} prompts are named {commonest!r}")
    return found
