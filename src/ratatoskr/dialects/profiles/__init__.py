"""A profile describes a server in TOML: how to drive it, and how to read it."""
