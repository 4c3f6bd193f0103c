"""Find what is wrong with a recording, and say why."""
