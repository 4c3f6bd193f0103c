"""The panes. Each turns what the player holds at the cursor into a document."""
