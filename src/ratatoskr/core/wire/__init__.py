"""Bytes to events, with offsets. No I/O."""
