"""Play recordings and scripts to a real client."""
