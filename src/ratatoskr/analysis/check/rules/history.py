"""The findings about a conversation that is not sent back as it was. `faithfulness.py` decides when to report them."""

from ratatoskr.analysis.check.kinds import FindingKind

_KEEP = "Store each reply exactly as it came, and send that back."
HISTORY_ALTERED = FindingKind(
    code="history-altered",
    group="history",
    severity="warning",
    title="part of the conversation was changed",
    explanation="""
        A model remembers nothing, so each request sends the conversation back to it. In this request, something
        differs from what was really said. The model then works from a false history, and a server that signs its
        thinking refuses the request.

        It is a note for changes that are often deliberate: trimmed white space, renamed ids, and edits to older
        turns.
    """,
    example="""
        request
          user: Which port has the highest tide this week?
        reply
          assistant: It is Bodø.
        request
          user: Which port has the highest tide this week?
          assistant: It is Bod?.    <-- the model said "Bodø"
          user: When?
        reply
          assistant: At noon.
    """,
    cause="The application rebuilds the message from its own copy, and that copy differs from the original.",
    advice=_KEEP,
    when={
        "spacing": (
            "The application trimmed or reformatted white space. A signed thinking block must match to the character.",
            _KEEP,
        ),
        "encoding": (
            "The text was decoded with the wrong charset, or one chunk at a time.",
            "Decode the whole stream as UTF-8.",
        ),
        "escaped": (
            "The text was serialised or escaped a second time, probably when it was stored.",
            "Encode it only once.",
        ),
        "repeated": (
            "The application added both the deltas and the final full text to its buffer.",
            "Add only one of the two.",
        ),
        "pieces": (
            "Some deltas were lost, trimmed or reordered when they were joined.",
            "Join all the deltas in order, without changing them.",
        ),
        "broken": (
            "The JSON was cut, joined to other JSON, or printed as a language's own object, so it no longer parses.",
            _KEEP,
        ),
        "cut": (
            "The message was saved before the stream ended, or was shortened to fit a limit.",
            "Save the whole message, after the stream's final event.",
        ),
        "emptied": (
            "The client found no text in the stream, or saved the message before any text came.",
            "Compare the raw events with what the client's parser expects, such as a space after `data:`.",
        ),
        "role": ("The message was stored under the wrong role, so the model thinks that someone else said it.", _KEEP),
        "overwritten": (
            "The application stores results by call id, and the server reuses its ids.",
            "Store results by both turn and id.",
        ),
        "id": (
            "The client replaces the server's ids with its own.",
            "Send the server's id, on the call and on its result.",
        ),
    },
    persists=True,
)
HISTORY_LOST = FindingKind(
    code="history-lost",
    group="history",
    severity="warning",
    title="part of the conversation is missing from the request",
    explanation="""
        A model remembers nothing, so each request sends the conversation back to it. This request leaves out
        something that the previous request or its reply had. The model cannot see it any more, so it forgets
        instructions, repeats work or contradicts itself.

        It is a note for what is often dropped on purpose: older turns, and reasoning that the model no longer needs.
    """,
    example="""
        request
          system: Answer in French.
          user: When is high tide?
        reply
          assistant: À midi.
        request    <-- the system prompt is gone
          user: When is high tide?
          assistant: À midi.
          user: And the wind?
        reply
          assistant: It is calm.
    """,
    cause="The application's message type has no field for this part, or the reply was never added to the history.",
    advice=_KEEP,
    when={
        "reasoning": (
            "The application leaves out thinking or its signature, "
            "which the model needs while it is still using tools.",
            _KEEP,
        ),
        "prose": (
            "The application stores only text. "
            "The model sees answers with no tool calls behind them, and learns to skip the calls.",
            _KEEP,
        ),
        "system": (
            "The system prompt was not sent again, and the server does not remember it.",
            "Send the system prompt with every request.",
        ),
        "question": (
            "The history is trimmed to a fixed length, which dropped the user's question, "
            "so the model has lost its task.",
            "Always keep the user's question when you trim the history.",
        ),
        "one side": (
            "Earlier questions are removed and their answers are kept, so the model forgets what the user said.",
            "Look for a filter on the history, and drop a question only together with its answer.",
        ),
        "behind": (
            "The history is read before the last question and answer have been saved, or it is read from a stale copy.",
            "Save each question and answer before the next request reads the history.",
        ),
        "trimmed": (
            "The history was compacted or trimmed, or the list of tools changed.",
            "If you meant to do that, there is nothing to fix.",
        ),
    },
    persists=True,
)
HISTORY_REORDERED = FindingKind(
    code="history-reordered",
    group="history",
    severity="warning",
    title="the conversation is sent back in a different order",
    explanation="""
        The request holds the same messages as before, but not in the order in which they were said. The model may
        answer the wrong question, and strict servers refuse the request.

        It is a note if only tool calls, results, or the parts of one reply have moved.
    """,
    example="""
        request
          user: When is high tide at Gull Point on Saturday?
        reply
          assistant: At noon.
        request
          user: When is high tide at Gull Point on Saturday?
          user: And the wind?
          assistant: At noon.    <-- this came before the second question
        reply
          assistant: It is calm.
    """,
    cause=(
        "The history is sorted by a key that is not unique, such as a timestamp, or it is regrouped by type of message."
    ),
    advice="Keep messages in the order in which they arrived.",
    persists=True,
)
