"""Recordings for a coding agent, over MCP."""
