"""The dashboard. It draws what the player gives it, and nothing else."""
