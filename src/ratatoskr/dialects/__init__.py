"""All that is known of each API: events to facts, facts to events, and requests."""
