"""The recordings that this user has."""
