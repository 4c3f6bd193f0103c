"""Take data out of recordings: exports, redacted copies, and the library that lists and searches them."""
