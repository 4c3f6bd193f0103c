"""Make a copy of a recording with its secrets overwritten in place, so that the bug in it still reproduces.

Theory of operation
-------------------
No byte of a reply moves. A secret is overwritten by a stand-in of the same length, so framing, chunk boundaries and
times stay as they were. `secrets.py` says what counts as a secret and makes the stand-ins.

The hard part is that a secret is seldom there as plain bytes. It may be escaped in a JSON string, inside a tool call's
arguments that are JSON themselves, and spread over ten deltas. So the search runs on views (`views.py`). A view is a
decoded or joined text that can write a character back to the bytes it came from, and views stack. `events.py` joins
the deltas of each message into one view, and `scrubbing.py` searches a view through every layer of JSON and escapes.

There are two passes (`records.py`), because one place may show that a value is secret after another place has held it
with no such sign. The first pass overwrites what it detects, and learns those values. The second overwrites the learnt
values everywhere else. Response bodies are kept in a temporary file meanwhile (`draft.py`), and are searched a window
of events at a time, so memory does not grow with the recording. Of a request, each pass takes only the messages that
are new, and copies the rest from the request that had them before.

Last, `copy.py` opens the copy as any reader would and searches it again. If a secret is still there, nothing is saved.
"""
