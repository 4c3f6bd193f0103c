"""TOML descriptions of servers: how to drive one, and how to read it."""
