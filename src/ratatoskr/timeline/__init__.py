"""Records to an append-only, indexed conversation, and its view at any position."""
