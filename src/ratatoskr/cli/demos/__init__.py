"""What `ratatoskr demo` runs: scripted servers, and an agent with a bug."""
