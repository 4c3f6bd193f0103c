"""Run it again: a whole application, or one turn."""
