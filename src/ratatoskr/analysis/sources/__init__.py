"""Search the project's files for the prompts and tools of a run. `timeline/sources.py` reads what was found."""
