"""Find what went wrong on a socket, outside its turns."""

from ratatoskr.analysis.check.rule import FindingKind, RunRule
from ratatoskr.core.records import NORMAL_CLOSES, Gap, Note
from ratatoskr.core.safetext import safe_line

SOCKET_CLOSED = FindingKind(
    "socket-closed", "transport", "error", "the server closed the WebSocket with an error",
    "It refused a message (1007, 1008), found one too large (1009), or failed or reached a limit (1011).",
    "Read the reason, and the client's last message in the Socket pane.",
)  # fmt: skip
NOT_JSON_RPC = FindingKind(
    "not-json-rpc", "framing", "error", "a server on stdio wrote something other than JSON-RPC to stdout",
    "A print, a logger or a launcher's banner shares stdout with the protocol.",
    "Send all else to stderr. Some clients skip such a line, and others end the session.",
)  # fmt: skip


class Sockets(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "not-json-rpc":
            self.findings.add(NOT_JSON_RPC, safe_line(note.text, 120), position)
        elif isinstance(note, Note) and note.kind == "socket-closed" and note.data not in NORMAL_CLOSES:
            self.findings.add(SOCKET_CLOSED, safe_line(f"code {note.data}: {note.text}".removesuffix(": ")), position)
