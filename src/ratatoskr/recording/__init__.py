"""The `.sse.zst` file, as docs/maintainers/format.md specifies it."""
