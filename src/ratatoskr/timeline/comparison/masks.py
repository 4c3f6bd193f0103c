"""A mask in the recording stands for one credential in the new text, and for nothing more."""

import re

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.credentials.text import Strictness, in_text
from ratatoskr.core.worddiff import Edit
from ratatoskr.timeline.comparison.mismatch import Mismatch, match_around

_ONE_WORD = re.compile(r"""[^\s"'`<>\\&,;]+""")
_ONE_STEP_OF_A_PATH = re.compile(r"[^/]+")
_LONGEST_CREDENTIAL = 16_384  # a private key
_LONGEST_NAME = 200  # of what stands before a credential and shows that it is one
_FOLLOWING = 8  # characters after a mask, by which the end of the credential is known


def credential_at(mismatch: Mismatch) -> Edit | None:
    before, after = mismatch.before, mismatch.after
    mask = match_around(MASK, before, mismatch.at, _LONGEST_CREDENTIAL)
    if mask is None:
        return None
    start = mismatch.new_at - (mismatch.at - mask.start())
    if other := MASK.match(after, start):  # the new text is from a recording too, or quotes a masked reply
        return Edit(*mask.span(), *other.span())
    if mismatch.at == mask.end():
        return None
    following = before[mask.end() : mask.end() + _FOLLOWING].partition("[masked")[0]
    ends = [end for end in _possible_ends(mismatch, start, following) if _could_be_one(after[start:end])]
    fitting = (end for end in ends if (after.startswith(following, end) if following else end == len(after)))
    end = next(fitting, min(ends, default=None))
    return None if end is None else Edit(*mask.span(), start, end)


def _possible_ends(mismatch: Mismatch, start: int, following: str) -> list[int]:
    """A credential is one word, unless the recorder's own detector would have masked more than that."""
    after, ends = mismatch.after, []
    if word := (_ONE_STEP_OF_A_PATH if mismatch.where == "path" else _ONE_WORD).match(after, start):
        inner = after.find(following, start + 1, word.end() + len(following)) if following else -1
        before_punctuation = start + len(word[0].rstrip(".:!?)]}"))
        ends += [inner] if inner >= 0 else [before_punctuation, word.end()]
    opening = max(start - _LONGEST_NAME, 0)
    found = in_text(after[opening : start + _LONGEST_CREDENTIAL], Strictness.PROMPT)
    ends += [opening + credential.end for credential in found if opening + credential.start == start]
    if start == 0 and "\n" not in after and names.is_secret_name(mismatch.where.rpartition("/")[2]):
        ends.append(len(after))
    return ends


def _could_be_one(value: str) -> bool:
    """`None` or `undefined` shows that the credential was lost. Asterisks are how a reply's short secret is covered."""
    return set(value) == {"*"} or not names.is_placeholder(value)
