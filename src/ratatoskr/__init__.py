"""A record/replay-first workbench for debugging streaming LLM and agent APIs."""
