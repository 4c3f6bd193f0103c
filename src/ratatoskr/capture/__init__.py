"""Record from the network."""
