"""Compare two recordings."""
