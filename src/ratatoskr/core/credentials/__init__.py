"""The one detector of secrets."""
