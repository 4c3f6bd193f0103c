"""The description of one kind of finding: its code, its words, and how it relates to other findings."""

from msgspec import Struct

from ratatoskr.dialects.facts import Severity

# An agent's log has the conversation, but not the bytes, their timing, the parameters or all that the model was sent.
_GROUPS_THAT_NEED_TRAFFIC = ("framing", "grammar", "history", "resume", "timing", "transport")
_SHOWN_BY_A_LOG_TOO = ("garbled-content", "result-without-call", "tool-without-result")
_OTHERS_THAT_NEED_TRAFFIC = (
    *("futile-retry", "paid-twice", "retry-storm"),
    *("prompt-truncated", "request-ignored", "split-surrogate", "usage-wrong"),
)


class FindingKind(Struct, frozen=True, kw_only=True):
    """The catalogue's entry for one code. `python -m tests.analysis.check.test_catalogue` writes it into the docs."""

    # Every kind has these.
    code: str  # permanent, unlike the words
    group: str  # its heading in docs/findings.md
    severity: Severity  # the usual one
    title: str  # what is wrong, as a clause that starts in lower case
    explanation: str  # for `check --explain`: what it means, why it matters, and when it has another severity
    example: str  # a short transcript, which is also its test. `tests/analysis/check/notation.py` has the notation
    cause: str  # this and the advice are whole sentences that need nothing around them
    advice: str

    # How it is shown.
    when: dict[str, tuple[str, str]] = {}  # a more exact cause and advice for each case that a rule can tell apart
    mark: str = ""  # a pattern for the bytes to underline: its last group, or else all of it
    shows_bytes: bool = True

    # How it relates to other findings. `causes.py` says which findings it can explain.
    survives_gap: bool = False  # it keeps its severity after the recorder lost bytes of the turn; others become notes
    leaves_unread: bool = False  # the event at fault could not be read
    follows_unread: bool = False  # a missing event can cause it: one that could not be read, or an injected `drop`
    injected_by: tuple[str, ...] = ()  # the kinds of `--fault` that cause it
    explains_early_end: bool = False  # at a close, it is reported in place of `no-terminal-event` and `empty-stream`
    persists: bool = False  # its cause lasts, so later turns of a thread only add to the count of the first

    @property
    def needs_traffic(self) -> bool:
        """Whether only real traffic can show it, so that it is never reported of an agent's log."""
        if self.group in _GROUPS_THAT_NEED_TRAFFIC:
            return self.code not in _SHOWN_BY_A_LOG_TOO
        return self.code in _OTHERS_THAT_NEED_TRAFFIC
