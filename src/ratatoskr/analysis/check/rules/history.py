"""The findings about a conversation that is not sent back as it was. `faithfulness.py` decides when to report them."""

from ratatoskr.analysis.check.kinds import FindingKind

_KEEP = "Keep the reply as it came, and send that back."
HISTORY_ALTERED = FindingKind(
    code="history-altered",
    group="history",
    severity="warning",
    title="a part is sent back altered",
    cause="The application rebuilds the message from its own copy, which differs.",
    advice=_KEEP,
    when={
        "spacing": ("White space was trimmed or laid out anew. A signature covers every character.", _KEEP),
        "encoding": ("Bytes were decoded in the wrong charset, or a chunk at a time.", "Decode the stream as UTF-8."),
        "escaped": ("It was serialised or escaped a second time on its way through storage.", "Encode it once."),
        "repeated": ("Both the deltas and a snapshot of them were added to the buffer.", "Add only one of them."),
        "pieces": ("Some deltas were lost, stripped or reordered as they were joined.", "Join every delta as it is."),
        "broken": ("The JSON was cut, joined or printed as text, and no longer parses.", _KEEP),
        "cut": ("It was saved before the stream ended, or cut to fit.", "Save it after the terminal event."),
        "emptied": (
            "The client read no text out of the stream, or saved the message before any came.",
            "Compare the raw events with what its parser expects, such as a space after `data:`.",
        ),
        "role": ("It was stored under the wrong role, so the model takes it for another's words.", _KEEP),
        "overwritten": ("Results are stored by an id that the server uses again.", "Store them by turn and id."),
        "id": ("The client makes up its own ids.", "Send the server's id, on the call and on its result."),
    },
    manual="A note for trimmed spacing, renamed ids and edits to older turns.",
    persists=True,
)
HISTORY_LOST = FindingKind(
    code="history-lost",
    group="history",
    severity="warning",
    title="a part is not sent back",
    cause="The application's message type has no place for it, or the reply was never added to the history.",
    advice=_KEEP,
    when={
        "reasoning": ("Thinking and signatures are left out while the model is still using its tools.", _KEEP),
        "prose": ("Only text is stored, so the model sees itself claim to act without a call, and learns to.", _KEEP),
        "system": ("Instructions do not carry over from one request to the next.", "Send them with every request."),
        "question": ("The history is cut by a count, so the model loses its task.", "Keep the question."),
        "one side": (
            "Earlier questions are removed and their answers are kept, so the model forgets what the user said.",
            "Look for a filter on the history, and drop a question only together with its answer.",
        ),
        "behind": (
            "The history is read before the last exchange has been saved, or from a stale copy.",
            "Save each question and answer before the next request reads the history.",
        ),
        "trimmed": ("The history was compacted or trimmed, or the tools on offer changed.", "Nothing, if it is meant."),
    },
    manual="A note for older turns and for reasoning.",
    persists=True,
)
HISTORY_REORDERED = FindingKind(
    code="history-reordered",
    group="history",
    severity="warning",
    title="parts are sent back in another order",
    cause="The history is sorted by a key that ties, or rebuilt by kind of part.",
    advice="Keep the order of arrival.",
    persists=True,
)
