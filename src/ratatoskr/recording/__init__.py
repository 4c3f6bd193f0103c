"""The `.sse.zst` file, as docs/format.md specifies it."""
