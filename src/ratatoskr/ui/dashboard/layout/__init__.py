"""Turns text into lines on the screen, a piece at a time, and remembers where each character came from.

Theory of operation

A reply can be many megabytes long, and it grows while it is painted 30 times a second. So a paint lays out only the
lines that are on screen, and nothing here ever counts all the lines.

A `Line` (lines.py) is one row of the screen. It is made of `Fragment`s, each of which has a style and an offset in the
source text. The offset is how a click on a word finds the event that carried it.

A pane returns a `Document` (document.py), which has three levels. A group is, for example, a turn. A block is one part
of a group, such as the reply's text. A piece is a few lines of a block. Groups and pieces are made only when they are
asked for. So a place in a document is not a line number but an `Anchor`: (group, block, piece, line). The `Viewport`
keeps the anchor of its top line and walks forward until the screen is full. To stay at the end of a growing document,
it walks backward from the end. The scrollbar is an estimate, made from the numbers of groups and pieces.

`LongText` (long_text.py) makes a block of any text. It cuts the text into pieces of at most 16 lines or 2 KB. A piece
begins at a `Checkpoint`, which holds all that the piece must know about the text before it: whether it is inside a
code fence, inside a string or comment, or in the middle of a wrapped line. Each checkpoint is computed from the one
before. To keep that chain short, the text is first cut into chapters of about 32 KB. A quick search for fences finds
the first checkpoint of a chapter, so a jump to any place computes the checkpoints of at most two chapters.

The cursor can go back in time, and the text must then look as it did while it streamed. So each checkpoint records
how much text had to arrive before it could be placed, and a view of less text than that ignores it.

markdown.py and code.py style the lines of one piece. figures.py draws data that is not running text, and versions.py
draws two versions of a text.
"""
