"""A cursor over a timeline: its clock, following, search, and the controls of a live session."""
