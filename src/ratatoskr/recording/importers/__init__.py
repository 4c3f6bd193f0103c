"""Files that other tools saved, as records."""
