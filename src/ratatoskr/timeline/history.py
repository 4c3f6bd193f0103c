"""Tell what is new in a request that resends the conversation so far."""

from ratatoskr.dialects.facts import Ask, Message
from ratatoskr.timeline.turn import Asked


class SentHistory:
    def __init__(self) -> None:
        self._sent: set[int] = set()  # a hash of each whole list of messages that was sent

    def take(self, ask: Ask) -> Asked:
        messages = ask.messages
        chain, known = 0, 0
        for count, message in enumerate(messages, 1):
            chain = hash((chain, message.role, message.text, message.result and message.result.key))
            if chain in self._sent:
                known = count
        is_first = not self._sent
        if messages:
            self._sent.add(chain)
        repeated = bool(messages) and known == len(messages)
        # A client that trims or rewrites its history shares no prefix; its last exchange is what is new.
        start = _after_last_reply(messages) if repeated or not (known or is_first) else known
        while known and start < len(messages) and messages[start].role == "assistant":
            start += 1  # the previous turn's reply, sent back
        prompt = next((message.text for message in reversed(messages) if message.role == "user"), None)
        return Asked(prompt, messages[start:], start, repeated, ask.stream)


def _after_last_reply(messages: list[Message]) -> int:
    replies = [index + 1 for index, message in enumerate(messages[:-1]) if message.role == "assistant"]
    return replies[-1] if replies else 0
