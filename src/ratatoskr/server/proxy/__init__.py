"""A reverse proxy that relays raw bytes, and only watches them to record."""
