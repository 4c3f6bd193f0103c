"""Find the legal framing of a reply that breaks a client."""
