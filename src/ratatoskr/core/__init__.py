"""What every other package builds on: records, wire formats, the detector of secrets, and small helpers."""
