"""Text to screen lines, a piece at a time, keeping where each character came from."""
