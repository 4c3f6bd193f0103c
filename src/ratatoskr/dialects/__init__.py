"""All that is known of each API is here: how to read its events and requests, and how to write its replies."""
