"""Decide whether two runs sent the same thing. `rerun`, `diff`, `serve` and the pytest fixture all ask here.

Theory of operation

Two requests are the same if they are equal, or if there is evidence for each value in which they are not. A value may
never differ just because it looks like a date or an id. The evidence is what is known of the two runs (`runs.py`): when
each ran, in which folders, and which ids it generated.

`comparer.py` walks two JSON values side by side, and then walks each pair of unequal texts. Wherever two texts part, it
asks each reason in turn whether it knows the two values there:

    masks.py    the recording has a mask, and the new text has one credential
    clock.py    each is its own run's current time
    places.py   each is its own run's working folder or home, or a new temporary folder
    ids.py      each is a fresh random id
    noise.py    this word was seen to vary between reruns of the unchanged command

If one does, the walk carries on after the values. If none does, that place is a difference, unless the user has named
it with `--ignore`. `report.py` puts the differences, and what was allowed, into lines for a person.
"""
