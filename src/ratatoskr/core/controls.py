"""What the dashboard can ask of the recorder. Everything else that it knows comes from the file."""

from typing import Literal, Protocol, TypeAlias

ChatAction: TypeAlias = Literal["new-session", "reload-profile", "drop-connection"]


class Controls(Protocol):
    """Called from the dashboard's thread; no method may block or raise. What they cause comes back through the file."""

    @property
    def can_send(self) -> bool:
        """Whether there is a prompt box: false for a proxy."""

    @property
    def busy(self) -> bool:
        """Whether a turn is running or queued."""

    @property
    def trouble(self) -> str | None:
        """What is wrong with the recorder itself, which the file may be unable to say."""

    def now(self) -> int:
        """The recording's clock, in microseconds."""

    def send(self, text: str) -> None:
        """Start a turn, after any that is running."""

    def cancel(self) -> None:
        """Cancel the running turn, and keep reading it."""

    def choose(self, choice: str) -> None:
        """Use this persona or model from the next turn on."""

    def act(self, action: ChatAction) -> None:
        """A connection is dropped at once. The others wait for the turns that were sent before."""
