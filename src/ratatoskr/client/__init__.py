"""Talk to a server, and record what it says."""
