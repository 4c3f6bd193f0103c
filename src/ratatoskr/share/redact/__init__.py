"""Make a copy with its secrets overwritten in place, so that no byte moves."""
