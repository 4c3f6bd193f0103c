"""Run a whole application again, against its recording."""
